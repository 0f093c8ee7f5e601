//! Unpacking blocks into tiles of bytes. Sixteen registers of quads are already such a tile.

use std::marker::PhantomData;

use super::Tiles;
use crate::format::Block;
use crate::simd::Simd;
use crate::simd::dot::{Codes, Dot};
use crate::simd::unpack::{Blocks, Factors, Sink, Unpack};
use crate::simd::walk::{CACHE_LINE, Prefetcher};

/// The registers of rows in a panel, and its columns.
pub const R: usize = 2;
pub const COLUMNS: usize = 256;

/// A vector set that can prepare a matrix unit's weights.
pub trait Split: Dot {
    /// Takes `bias` from each byte.
    fn levels(self, codes: Self::Int, bias: u8) -> Self::Int;
    /// The low bytes, unsigned, and the high bytes of each `scale * (code - bias)`. Codes are
    /// unsigned, and a lane's scale must fit a signed byte.
    fn split(self, codes: Self::Int, bias: u8, scales: Self::Int) -> [Self::Int; 2];
}

#[repr(C)]
pub struct Panel<S: Simd> {
    /// For each register, the low bytes of its weights and, if they have scales, the high ones.
    pub planes: [[[S::Int; COLUMNS / 4]; 2]; R],
    pub factors: [[Factors<S>; R]; COLUMNS / 16],
    pub mins: [[S::Int; COLUMNS / 32]; R],
}

impl<S: Split> Panel<S> {
    #[inline(always)]
    pub fn new(s: S) -> Self {
        let (zero, factors) = (s.splat_int(0), Factors::of(s, s.splat(0.0)));
        Self { planes: [[[zero; _]; 2]; R], factors: [[factors; R]; _], mins: [[zero; _]; R] }
    }

    /// Unpacks the first `count` blocks of each of the first rows of `blocks`.
    #[inline(always)]
    pub fn fill<B: Unpack>(
        &mut self,
        s: S,
        blocks: &[B],
        row_len: usize,
        count: usize,
        ahead: &mut [Prefetcher; R],
        unit: &mut impl Tiles,
    ) {
        for block in 0..count {
            for register in 0..R {
                let first = register * S::LANES * row_len + block;
                let ahead = &mut ahead[register];
                let mut sink =
                    Keep { s, panel: self, block, register, ahead, unit, format: PhantomData::<B> };
                B::unpack(s, Blocks::new(s, blocks, first, row_len), &mut sink);
            }
        }
    }
}

/// Keeps the groups of one block and one register.
struct Keep<'a, S: Simd, T, B> {
    s: S,
    panel: &'a mut Panel<S>,
    block: usize,
    register: usize,
    ahead: &'a mut Prefetcher,
    unit: &'a mut T,
    format: PhantomData<B>,
}

impl<S: Split, T: Tiles, B: Unpack> Sink<S> for Keep<'_, S, T, B> {
    #[inline(always)]
    fn group<const Q: usize>(&mut self, index: usize, quads: [S::Int; Q], scales: Option<S::Int>) {
        let (s, first) = (self.s, self.block * B::LEN / 4 + index * Q);
        let [low, high] = &mut self.panel.planes[self.register];
        // Half of the next rows are fetched while these are unpacked, and half while they are multiplied.
        self.ahead.advance(s, (S::LANES * size_of::<B>() * 2 * Q).div_ceil(B::LEN * CACHE_LINE));
        if first.is_multiple_of(16) {
            self.unit.keep_awake();
        }
        let bias = B::CODES.bias::<S>() as u8;
        for quad in 0..Q {
            let at = first + quad;
            match (scales, B::CODES) {
                (None, _) => low[at] = s.levels(quads[quad], bias),
                (Some(scales), Codes::Signed { .. }) => {
                    // Flipping the top bit of a signed byte adds 128 to it.
                    let flip = s.splat_int(i32::from_le_bytes([128 ^ bias; 4]));
                    [low[at], high[at]] = s.split(s.xor(quads[quad], flip), 128, scales);
                }
                (Some(scales), _) => [low[at], high[at]] = s.split(quads[quad], bias, scales),
            }
        }
    }

    #[inline(always)]
    fn span(&mut self, index: usize, factors: Factors<S>, mins: &[S::Int]) {
        self.panel.factors[self.block * B::SPANS + index][self.register] = factors;
        self.panel.mins[self.register][..mins.len()].copy_from_slice(mins);
    }
}
