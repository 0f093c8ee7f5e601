//! The sets of x86-64. Vector operations and inner loops have files of their own.

mod amx;
mod avx2;
mod avx2_dot;
mod avx512;
mod look_up;
mod vnni_dot;

pub use amx::{Amx, Unit};
pub use avx2::{Avx2, AvxVnni};
pub use avx512::Avx512;

use crate::set::Set;
use crate::simd::{self, Simd, Unpack, tiles};
use crate::{Grid, Input, Matrix};

/// Does what of a quantized product only AVX-VNNI or AMX can, and returns any rows that are left.
#[inline]
pub(crate) fn matmul<'a, 'b, B: Unpack>(
    set: Set,
    matrix: Matrix<'a>,
    input: Input<'_>,
    mut out: Grid<'b>,
) -> Option<(Matrix<'a>, Grid<'b>)> {
    let done = match set {
        Set::AvxVnni(_, isa) => {
            isa.enter(
                #[inline(always)]
                move || simd::matmul::matmul::<B>(isa, matrix, input, out),
            );
            return None;
        }
        Set::Amx(isa, amx) if input.tokens() >= tiles::fewest_tokens::<B>() => isa.enter(
            #[inline(always)]
            || tiles::matmul::<_, Unit, B>(isa, amx, matrix, input, &mut out),
        ),
        _ => return Some((matrix, out)),
    };
    Some((matrix.slice(done..matrix.rows()), out))
}
