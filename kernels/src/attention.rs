//! The layout of the key-value cache, and the rule that merges attention's pieces.

use std::ops::Range;

use crate::scalar::math::softmax_weight;

/// Attention is cut at multiples of this many positions, so that its result does not depend on
/// how the positions were batched or shared out.
pub(crate) const PIECE: usize = 256;
/// Keys are stored as `[tile][dimension][position]`, with this many positions in a tile.
pub(crate) const KEY_TILE: usize = 16;

/// The half-precision keys, then the values, of one head. Position `p` lives in slot
/// `p % capacity`, so a sliding window needs only a ring.
#[derive(Clone, Copy, Debug)]
pub struct KvHead<'a> {
    keys: &'a [u16],
    values: &'a [u16],
    pub(crate) size: usize,
}

impl<'a> KvHead<'a> {
    /// The largest head size.
    pub const MAX_SIZE: usize = 256;
    /// A head's size must be a multiple of this.
    pub const SIZE_STEP: usize = 16;
    /// The most queries that one call of [`Kernels::attend`](crate::Kernels::attend) takes.
    pub const MAX_QUERIES: usize = 48;

    /// The length of a buffer that holds at least `positions` keys and values of `size`.
    pub fn buffer_len(size: usize, positions: usize) -> usize {
        2 * size * positions.next_multiple_of(PIECE)
    }

    /// Views a buffer that [`Kernels::remember`](crate::Kernels::remember) wrote.
    ///
    /// # Panics
    /// Panics if `size` is not allowed, or the length is not one that `buffer_len` gives.
    pub fn new(buffer: &'a [u16], size: usize) -> Self {
        assert!((1..=Self::MAX_SIZE).contains(&size) && size.is_multiple_of(Self::SIZE_STEP));
        assert!(!buffer.is_empty() && buffer.len().is_multiple_of(Self::buffer_len(size, 1)));
        let (keys, values) = buffer.split_at(buffer.len() / 2);
        Self { keys, values, size }
    }

    /// The keys and values of piece `index`.
    #[inline]
    pub(crate) fn piece(&self, index: usize) -> (&'a [u16], &'a [u16]) {
        let len = PIECE * self.size;
        let start = index * len % self.keys.len();
        (&self.keys[start..][..len], &self.values[start..][..len])
    }

    pub(crate) fn write(buffer: &mut [u16], position: usize, key: &[u16], value: &[u16]) {
        let size = key.len();
        let slot = position % (KvHead::new(buffer, size).keys.len() / size);
        let (keys, values) = buffer.split_at_mut(buffer.len() / 2);
        let tile = &mut keys[slot / KEY_TILE * KEY_TILE * size..];
        for (positions, &half) in tile.as_chunks_mut::<KEY_TILE>().0.iter_mut().zip(key) {
            positions[slot % KEY_TILE] = half;
        }
        values[slot * size..][..size].copy_from_slice(value);
    }
}

/// The pieces that `visible` touches.
pub(crate) fn pieces(visible: &Range<usize>) -> Range<usize> {
    visible.start / PIECE..visible.end.div_ceil(PIECE)
}

/// The part of `visible` inside piece `index`, counted from the piece's start. It may be empty.
#[inline]
pub(crate) fn within_piece(visible: &Range<usize>, index: usize) -> Range<usize> {
    let offset = |position: usize| position.saturating_sub(index * PIECE).min(PIECE);
    offset(visible.start)..offset(visible.end)
}

/// A softmax over some positions: the largest score, and the sum of the weights relative to it.
#[derive(Clone, Copy)]
pub(crate) struct Partial {
    pub max: f32,
    pub sum: f32,
}

impl Partial {
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };

    /// Takes in the next piece. `total` and `mixed` are the two sides' weighted sums of values.
    #[inline(always)]
    pub fn merge(&mut self, total: &mut [f32], piece: Self, mixed: &[f32]) {
        let max = self.max.max(piece.max);
        let (old, new) = (softmax_weight(self.max - max), softmax_weight(piece.max - max));
        *self = Self { max, sum: self.sum.mul_add(old, piece.sum * new) };
        for (total, mixed) in total.iter_mut().zip(mixed) {
            *total = total.mul_add(old, mixed * new);
        }
    }

    #[inline(always)]
    pub fn normalize(self, total: &mut [f32]) {
        let inverse = 1.0 / self.sum;
        for total in total {
            *total *= inverse;
        }
    }
}
