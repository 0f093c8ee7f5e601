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
    /// Whether the slice has a block before that of every lane.
    follows: bool,
    borrow: PhantomData<&'a B>,
}

impl<'a, S: Simd, B> Blocks<'a, S, B> {
    /// Lane `r` gets block `first + r * stride` of `blocks`.
    #[inline(always)]
    pub fn new(s: S, blocks: &'a [B], first: usize, stride: usize) -> Self {
        assert!(first + (S::LANES - 1) * stride < blocks.len());
        let (stride, follows) = (stride * size_of::<B>(), first > 0);
        let first = blocks.as_ptr().wrapping_add(first).cast();
        Self { s, first, stride, follows, borrow: PhantomData }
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

    /// The 32 bytes at `offset`.
    #[inline(always)]
    fn columns(&self, offset: usize) -> Columns<'_, S, B> {
        assert!(offset + 32 <= size_of::<B>());
        // SAFETY: as in `quads`.
        let both = unsafe { self.s.load_transposed_wide(self.first.add(offset), self.stride) };
        Columns { blocks: self, offset, both }
    }

    /// All of a block that has 17 to 24 bytes.
    #[inline(always)]
    fn small(&self) -> Small<S> {
        let (s, len) = (self.s, size_of::<B>());
        assert!((17..=24).contains(&len));
        // One wide load takes the place of two or three narrow ones, if it starts in the block before.
        let excess = 32 - len;
        if self.follows
            // SAFETY: these 32 bytes end with each lane's block. The others are fewer than a block has,
            // so they lie in the one before, which `follows` shows to be in the slice.
            && let Some([front, packed]) = unsafe { s.load_transposed_wide(self.first.sub(excess), self.stride) }
        {
            let head = s.shift_right(front[excess / 4], excess % 4 * 8);
            return Small { head, high: front[3], packed };
        }
        let high = self.quads(len.saturating_sub(20))[0];
        Small { head: self.quads(0)[0], high, packed: self.quads(len - 16) }
    }

    /// The `N` quads at byte `offset`, where `N` is a multiple of four.
    #[inline(always)]
    fn words<const N: usize>(&self, offset: usize) -> [S::Int; N] {
        let mut words = [self.s.splat_int(0); N];
        let fours = words.as_chunks_mut().0;
        unroll!(eight in [0, 1] < (N / 8) {
            let columns = self.columns(offset + 32 * eight);
            (fours[2 * eight], fours[2 * eight + 1]) = (columns.get(0), columns.get(1));
        });
        if N % 8 == 4 {
            fours[N / 4 - 1] = self.quads(offset + 4 * N - 16);
        }
        words
    }
}

/// The parts of a small block. A part that the format lacks has no meaning.
struct Small<S: Simd> {
    /// Starts with the block's factors.
    head: S::Int,
    /// The word before `packed`.
    high: S::Int,
    /// The last 16 bytes.
    packed: [S::Int; 4],
}

/// Two columns of four quads, side by side in each block.
struct Columns<'a, S: Simd, B> {
    blocks: &'a Blocks<'a, S, B>,
    offset: usize,
    both: Option<[[S::Int; 4]; 2]>,
}

impl<S: Simd, B> Columns<'_, S, B> {
    /// A set that gains nothing from loading both at once loads a column only now, which saves registers.
    #[inline(always)]
    fn get(&self, column: usize) -> [S::Int; 4] {
        match &self.both {
            Some(both) => both[column],
            None => self.blocks.quads(self.offset + 16 * column),
        }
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
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] < Q {
        quads[quad] = s.byte_field(quads[quad], 4 * side, 4, 0);
    });
    quads
}

/// Shifts each lane so that bit `from` lands on bit `to`.
#[inline(always)]
fn moved<S: Simd>(s: S, lanes: S::Int, from: usize, to: usize) -> S::Int {
    s.shift_left(s.shift_right(lanes, from.saturating_sub(to)), to.saturating_sub(from))
}

/// Exchanges the bits under `mask` with those that lie `distance` above them.
#[inline(always)]
fn swap_bits<S: Simd>(s: S, word: S::Int, mask: u32, distance: usize) -> S::Int {
    let lowered = s.select(mask, s.shift_right(word, distance), word);
    s.select(mask << distance, s.shift_left(word, distance), lowered)
}

/// The codes that stand for these levels in the format `B`.
const fn coded<S: Simd, B: Unpack>(mut levels: [i8; 16]) -> [i8; 16] {
    let mut level = 0;
    while level < 16 {
        levels[level] = levels[level].wrapping_add(B::CODES.bias::<S>());
        level += 1;
    }
    levels
}

/// Replaces each nibble by its entry in the table.
#[inline(always)]
fn look_up_levels<S: Simd, const Q: usize>(
    s: S,
    table: &[i8; 16],
    mut nibbles: [S::Int; Q],
) -> [S::Int; Q] {
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] < Q {
        nibbles[quad] = s.look_up(table, nibbles[quad]);
    });
    nibbles
}
