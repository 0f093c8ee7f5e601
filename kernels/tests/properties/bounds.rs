//! No kernel reads outside its matrix, not even bytes that it would throw away.

use fastrand::Rng;
use nibmul_kernels::{Format, Matrix};

use crate::matmul::Problem;
use crate::problems::same_everywhere;

/// A multiple of every system's page size.
const GUARD: usize = 1 << 16;

/// At least `len` bytes between two stretches of memory that fault when they are read. They are never freed.
fn guarded(len: usize) -> &'static mut [u8] {
    let len = len.next_multiple_of(GUARD);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: the mapping is new, and the slice is the part of it that was made accessible.
    unsafe {
        let all = libc::mmap(std::ptr::null_mut(), len + 2 * GUARD, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(all, libc::MAP_FAILED);
        let inner = all.byte_add(GUARD);
        assert_eq!(libc::mprotect(inner, len, libc::PROT_READ | libc::PROT_WRITE), 0);
        std::slice::from_raw_parts_mut(inner.cast(), len)
    }
}

/// The shapes reach whole registers of rows, single rows, a panel, and a matrix unit's tiles.
#[test]
fn a_matrix_may_lie_against_unreadable_memory() {
    const COLUMNS: usize = 256;
    let (rng, room) = (&mut Rng::with_seed(1), guarded(Format::F32.bytes(32 * COLUMNS)));
    for &format in Format::ALL {
        for (rows, tokens) in [(32, 1), (3, 1), (32, 3), (32, 8), (32, 96)] {
            let problem = Problem::with_columns(rng, format, [rows, COLUMNS], tokens);
            let bytes = problem.weights();
            for start in [0, room.len() - bytes.len()] {
                let place = &mut room[start..][..bytes.len()];
                place.copy_from_slice(bytes);
                let matrix = Matrix::new(format, COLUMNS, place);
                same_everywhere(|kernels| problem.product_with(matrix, kernels, None));
            }
        }
    }
}
