//! Turning stock blocks into registers whose lanes are rows. This is all that a format costs.

mod large;
mod small;

use std::marker::PhantomData;

use super::dot::{Codes, Dot};
use super::{Simd, unroll};
use crate::format::Quantized;

/// The same block of `LANES` rows.
pub struct Blocks<'a, S, B> {
    s: S,
    first: *const u8,
    stride: usize,
    borrow: PhantomData<&'a B>,
}

impl<'a, S: Simd, B> Blocks<'a, S, B> {
    /// Lane `r` gets block `r * stride` of `blocks`.
    #[inline(always)]
    pub fn new(s: S, blocks: &'a [B], stride: usize) -> Self {
        assert!((S::LANES - 1) * stride < blocks.len());
        let stride = stride * size_of::<B>();
        Self { s, first: blocks.as_ptr().cast(), stride, borrow: PhantomData }
    }

    /// The four quads at byte `offset` of each block.
    #[inline(always)]
    fn quads(&self, offset: usize) -> [S::Int; 4] {
        assert!(offset + 16 <= size_of::<B>());
        // SAFETY: `new` checked that every lane's block is inside the slice, and the assertion
        // above, which is decided at compile time, that these bytes are inside a block.
        unsafe { self.s.load_transposed(self.first.add(offset), self.stride) }
    }

    /// The eight quads at byte `offset`.
    #[inline(always)]
    fn wide_quads(&self, offset: usize) -> [S::Int; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.quads(offset), self.quads(offset + 16));
        [a, b, c, d, e, f, g, h]
    }
}

/// Takes a block's groups, in any order: to multiply them at once, or to keep them in a panel.
pub trait Sink<S: Simd> {
    fn group<const Q: usize>(&mut self, index: usize, quads: [S::Int; Q], scales: Option<S::Int>);
}

/// What turns a block's integer sums into floats. See [`Integers`](crate::format::Integers).
#[derive(Clone, Copy)]
pub struct Factors<S: Simd> {
    pub d: S::Float,
    pub m: S::Float,
    /// The mins of sub-blocks `2i` and `2i + 1`, from [`Simd::byte_pair`].
    pub mins: [S::Int; 4],
}

impl<S: Simd> Factors<S> {
    /// From a word whose low half is `d` and whose high half is `m`.
    #[inline(always)]
    pub fn new(s: S, halves: S::Int) -> Self {
        let (d, m) = (s.widen_f16(halves), s.widen_f16(s.shift_right(halves, 16)));
        Self { d, m, mins: [s.splat_int(0); 4] }
    }
}

pub trait Unpack: Quantized {
    const CODES: Codes;
    /// The quads in a group.
    const QUADS: usize;
    /// Whether its groups come with scales.
    const SCALED: bool;

    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) -> Factors<S>;

    /// The sum of each min times its activations. Only formats with a min are asked.
    #[inline(always)]
    fn min_products<S: Dot>(s: S, _factors: &Factors<S>, _x: &Self::Input) -> S::Float {
        s.splat(0.0)
    }
}

/// The low (0) or high (1) nibbles.
#[inline(always)]
pub fn nibbles<S: Simd, const Q: usize>(s: S, mut quads: [S::Int; Q], side: usize) -> [S::Int; Q] {
    for quad in &mut quads {
        *quad = s.byte_field(*quad, 4 * side, 4, 0);
    }
    quads
}
