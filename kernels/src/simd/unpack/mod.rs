//! Turning stock blocks into registers whose lanes are rows. This is all that a format costs.

mod grid;
mod large;
mod small;

use std::marker::PhantomData;

use super::dot::{Codes, Dot, Magnitudes};
use super::walk::Prefetcher;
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

    /// Fetches from `lead` bytes past each block. It shares the loads' addresses, which saves registers.
    #[inline(always)]
    pub fn prefetcher(&self, lead: usize, step: usize) -> Prefetcher {
        Prefetcher::new(self.first.wrapping_add(lead), self.stride, step)
    }

    /// The four quads at byte `offset` of each block.
    #[inline(always)]
    fn quads(&self, offset: usize) -> [S::Int; 4] {
        assert!(offset + 16 <= size_of::<B>());
        // SAFETY: `new` checked that every lane's block is inside the slice, and the assertion
        // above, which is decided at compile time, that these bytes are inside a block.
        unsafe { self.s.load_transposed(self.first.add(offset), self.stride) }
    }

    /// The `N` quads at byte `offset`, where `N` is a multiple of four.
    #[inline(always)]
    fn words<const N: usize>(&self, offset: usize) -> [S::Int; N] {
        let mut words = [self.s.splat_int(0); N];
        unroll!(four in [0, 1, 2, 3] {
            if four < N / 4 {
                words[4 * four..][..4].copy_from_slice(&self.quads(offset + 16 * four));
            }
        });
        words
    }
}

/// Takes the parts of a block: to multiply them at once, or to keep them in a panel.
pub trait Sink<S: Simd> {
    /// Takes one of the block's groups. Those of a span may come in any order.
    fn group<const Q: usize>(&mut self, index: usize, quads: [S::Int; Q], scales: Option<S::Int>);

    /// The same, for a format that stores its signs apart.
    #[inline(always)]
    fn magnitudes<const Q: usize>(
        &mut self,
        s: S,
        index: usize,
        group: Magnitudes<'_, S, Q>,
        scales: S::Int,
    ) {
        self.group(index, group.codes(s), Some(scales));
    }

    /// Ends a span, after its groups. Each of `mins` holds those of two sub-blocks, from
    /// [`Simd::byte_pair`].
    fn span(&mut self, index: usize, factors: Factors<S>, mins: &[S::Int]);
}

/// What turns a span's integer sums into floats. See [`Integers`](crate::format::Integers).
#[derive(Clone, Copy)]
pub struct Factors<S: Simd> {
    pub d: S::Float,
    pub m: S::Float,
}

impl<S: Simd> Factors<S> {
    /// From a word whose low half is `d` and whose high half is `m`.
    #[inline(always)]
    fn from_halves(s: S, halves: S::Int) -> Self {
        Self { d: s.widen_f16(halves), m: s.widen_f16(s.shift_right(halves, 16)) }
    }

    /// For a format that has no min.
    #[inline(always)]
    pub fn of(s: S, d: S::Float) -> Self {
        Self { d, m: s.splat(0.0) }
    }
}

pub trait Unpack: Quantized {
    const CODES: Codes;
    /// The quads in a group.
    const QUADS: usize;
    /// Whether its groups come with scales.
    const SCALED: bool;
    /// Whether its groups come from a loop, where working out an address to prefetch is dear.
    /// Otherwise they must be unrolled, which makes those addresses constants.
    const LOOPS: bool = false;
    /// Up to so many tokens, its unpacking and their sums fit the registers, and a panel is slower.
    const DIRECT_TOKENS: usize = 1;

    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>);

    /// The sum of each min times its activations. Only formats with a min are asked.
    #[inline(always)]
    fn min_products<S: Dot>(s: S, _mins: &[S::Int], _x: &Self::Input) -> S::Float {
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

/// The bits of `set` where `mask` has a one, and those of `clear` elsewhere.
#[inline(always)]
pub fn select<S: Simd>(s: S, mask: u32, set: S::Int, clear: S::Int) -> S::Int {
    s.or(s.and(set, s.splat_int(mask as i32)), s.and(clear, s.splat_int(!mask as i32)))
}

/// Replaces each nibble by its level, as a code of this kind.
#[inline(always)]
fn look_up_levels<S: Simd, const Q: usize>(
    s: S,
    kind: Codes,
    mut levels: [i8; 16],
    mut nibbles: [S::Int; Q],
) -> [S::Int; Q] {
    for level in &mut levels {
        *level = level.wrapping_add(kind.bias::<S>());
    }
    for quad in &mut nibbles {
        *quad = s.look_up(&levels, *quad);
    }
    nibbles
}
