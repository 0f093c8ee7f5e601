//! The grids of the IQ formats, in the forms that registers are filled from.
//!
//! Entries are fetched by plain loads. A gather instruction is slower on AMD's cores, and on the
//! Intel ones whose microcode guards against Downfall. NEON has none.

use super::Simd;
use crate::format::grids::Codebook;

/// A grid whose entries are four weights.
#[repr(C, align(64))]
pub struct Quads<const N: usize> {
    pub bytes: [u32; N],
    /// The same as four nibbles that pick from `levels`, for a set that holds a grid in registers.
    /// Weights 0 and 1 are in the low nibbles.
    #[cfg(target_arch = "x86_64")]
    pub nibbles: [u16; N],
    #[cfg(target_arch = "x86_64")]
    pub levels: [i8; 16],
}

impl<const N: usize> Quads<N> {
    pub const fn new(grid: &Codebook<N, 4>) -> Self {
        let mut quads = Self {
            bytes: [0; N],
            #[cfg(target_arch = "x86_64")]
            nibbles: [0; N],
            #[cfg(target_arch = "x86_64")]
            levels: [0; 16],
        };
        let mut i = 0;
        while i < 4 * N {
            let (entry, weight) = (i / 4, i % 4);
            let field = grid.field(entry, weight);
            quads.bytes[entry] |= (grid.levels[field] as u32) << (8 * weight);
            #[cfg(target_arch = "x86_64")]
            {
                quads.nibbles[entry] |= (field as u16) << (weight % 2 * 8 + weight / 2 * 4);
                quads.levels[field] = grid.levels[field];
            }
            i += 1;
        }
        quads
    }
}

/// A grid whose entries are eight weights, each stored as `factor * level + offset`.
pub const fn octets<const N: usize>(grid: &Codebook<N, 8>, factor: i8, offset: i8) -> [u64; N] {
    let (mut octets, mut i) = ([0; N], 0);
    while i < 8 * N {
        let code = factor * grid.levels[grid.field(i / 8, i % 8)] + offset;
        octets[i / 8] |= (code as u8 as u64) << (i % 8 * 8);
        i += 1;
    }
    octets
}

/// A register of 16-bit indices into a grid of `N` entries, two in each lane.
///
/// They are read back from memory, lane by lane. That is fast only once the store is done, so a
/// format makes all of a block's indices before it looks up the first.
#[derive(Clone, Copy)]
pub struct Indices<S: Simd, const N: usize>(S::Int);

impl<S: Simd, const N: usize> Indices<S, N> {
    /// Counts the indices modulo `N`, so that no block can reach outside its grid.
    #[inline(always)]
    pub fn new(s: S, indices: S::Int) -> Self {
        const { assert!(N.is_power_of_two() && N < 1 << 15) };
        Self(s.and(indices, s.splat_int((N as i32 - 1) * 0x0001_0001)))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn register(&self) -> S::Int {
        self.0
    }

    /// The indices in the low and the high half of a lane.
    #[inline(always)]
    pub fn lane(&self, lane: usize) -> [Index<N>; 2] {
        let lanes: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&self.0));
        // SAFETY: this reads through a reference. It is volatile because a load is cheaper than the
        // compiler's extraction from the register.
        let both = unsafe { std::ptr::read_volatile(&lanes[lane]) } as usize;
        [Index(both & 0xffff), Index(both >> 16)]
    }
}

/// A number less than `N`.
#[derive(Clone, Copy)]
pub struct Index<const N: usize>(usize);

impl<const N: usize> Index<N> {
    #[inline(always)]
    pub fn get(self) -> usize {
        // SAFETY: only `Indices::lane` makes an `Index`, from what `Indices::new` has masked.
        unsafe { std::hint::assert_unchecked(self.0 < N) };
        self.0
    }
}
