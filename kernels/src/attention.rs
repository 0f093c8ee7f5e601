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
    size: usize,
}

impl<'a> KvHead<'a> {
    /// The largest head size.
    pub const MAX_SIZE: usize = 512;
    /// A head's size must be a multiple of this.
    pub const SIZE_STEP: usize = 16;
    /// The most queries that one call of [`Kernels::attend`](crate::Kernels::attend) takes.
    pub const MAX_QUERIES: usize = 48;
    /// The positions in each block that [`KvHead::gather`] copies.
    pub const BLOCK: usize = 4;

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

    /// For sparse attention, copies these blocks of positions to the start of another head's
    /// `buffer`, one after another. Block `b` starts at position `b * BLOCK`.
    ///
    /// # Panics
    /// Panics if a block is outside this head, or if they do not fit in the buffer.
    pub fn gather(&self, blocks: &[u32], buffer: &mut [u16]) {
        const PER_TILE: usize = KEY_TILE / KvHead::BLOCK;
        let (size, len) = (self.size, Self::BLOCK * self.size);
        let (keys, values) = buffer.split_at_mut(buffer.len() / 2);
        for (to, from) in blocks.iter().map(|&block| block as usize).enumerate() {
            values[to * len..][..len].copy_from_slice(&self.values[from * len..][..len]);
            let source = &self.keys.as_chunks::<KEY_TILE>().0[from / PER_TILE * size..][..size];
            let target = &mut keys.as_chunks_mut::<KEY_TILE>().0[to / PER_TILE * size..][..size];
            for (target, source) in target.iter_mut().zip(source) {
                target.as_chunks_mut::<{ KvHead::BLOCK }>().0[to % PER_TILE] =
                    source.as_chunks().0[from % PER_TILE];
            }
        }
    }

    pub(crate) fn cache(self) -> Cache<'a> {
        let Self { keys, values, size } = self;
        Cache { keys: Keys::Tiles(keys), rows: values, size, value_size: size }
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

/// The compressed cache of multi-head latent attention (MLA): one half-precision key for each
/// position, whose last dimensions are also its value.
#[derive(Clone, Copy, Debug)]
pub struct LatentHead<'a> {
    rows: &'a [u16],
    size: usize,
    value_size: usize,
}

impl<'a> LatentHead<'a> {
    /// The largest key. Its value may be as large as [`KvHead::MAX_SIZE`].
    pub const MAX_SIZE: usize = 576;

    /// The length of a buffer that holds at least `positions` keys of `size`.
    pub fn buffer_len(size: usize, positions: usize) -> usize {
        size * positions.next_multiple_of(PIECE)
    }

    /// Views a buffer that [`Kernels::append_latent`](crate::Kernels::append_latent) wrote.
    ///
    /// # Panics
    /// Panics if a size is not allowed, or the length is not one that `buffer_len` gives.
    pub fn new(buffer: &'a [u16], size: usize, value_size: usize) -> Self {
        assert!(size <= Self::MAX_SIZE && (1..=size.min(KvHead::MAX_SIZE)).contains(&value_size));
        assert!([size, value_size].iter().all(|size| size.is_multiple_of(KvHead::SIZE_STEP)));
        assert!(!buffer.is_empty() && buffer.len().is_multiple_of(Self::buffer_len(size, 1)));
        Self { rows: buffer, size, value_size }
    }

    pub(crate) fn cache(self, scratch: &'a mut [u16]) -> Cache<'a> {
        let Self { rows, size, value_size } = self;
        Cache { keys: Keys::InRows { tiles: &mut scratch[..PIECE * size] }, rows, size, value_size }
    }
}

/// Either kind of head, as the kernels read it.
pub(crate) struct Cache<'a> {
    pub keys: Keys<'a>,
    /// A row of `size` for each position. Its last `value_size` halves are the value.
    pub rows: &'a [u16],
    pub size: usize,
    pub value_size: usize,
}

pub(crate) enum Keys<'a> {
    Tiles(&'a [u16]),
    /// The whole rows are the keys. There is room to turn one piece of them into tiles.
    InRows {
        tiles: &'a mut [u16],
    },
}

impl Cache<'_> {
    /// Where piece `index` is, in the rows and in the tiles alike.
    #[inline]
    pub fn piece(&self, index: usize) -> Range<usize> {
        let start = index * PIECE * self.size % self.rows.len();
        start..start + PIECE * self.size
    }
}

/// The queries of one call, laid end to end, and what their softmaxes are over.
#[derive(Clone, Copy)]
pub(crate) struct Queries<'a> {
    pub values: &'a [f32],
    pub visible: &'a [Range<usize>],
    pub scale: f32,
    /// Either empty, or one for each query.
    pub sinks: &'a [f32],
}

impl Queries<'_> {
    /// A query's softmax before it has seen any position.
    #[inline(always)]
    pub fn start(&self, query: usize) -> Partial {
        match self.sinks.get(query) {
            Some(&sink) => Partial { max: sink, sum: 1.0 },
            None => Partial::EMPTY,
        }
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
