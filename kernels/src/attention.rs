//! The layout of the key-value cache, and the rule that merges attention's pieces.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::scalar::math::softmax_weight;

/// Attention is cut at multiples of this many positions, so that its result does not depend on
/// how the positions were batched or shared out.
pub(crate) const PIECE: usize = 256;
/// Keys are stored as `[tile][dimension][position]`, with this many positions in a tile.
pub(crate) const KEY_TILE: usize = 16;

/// The dimensions that share a scale in an 8-bit cache. A head's last block may be half as long.
pub(crate) const Q8_BLOCK: usize = 32;

/// How a [`KvHead`] stores its keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Half precision.
    #[default]
    F16,
    /// Bytes, with a half-precision scale for every 32. In a row of values, and in a tile of keys,
    /// the scales follow the codes.
    Q8_0,
}

impl CacheType {
    /// The length of a buffer that holds at least `positions` keys and values of `size`.
    pub fn buffer_len(self, size: usize, positions: usize) -> usize {
        2 * self.row_len(size) * positions.next_multiple_of(PIECE)
    }

    /// The 16-bit words of one key or value.
    #[inline(always)]
    pub(crate) fn row_len(self, size: usize) -> usize {
        match self {
            Self::F16 => size,
            Self::Q8_0 => size / 2 + size.div_ceil(Q8_BLOCK),
        }
    }

    /// Those of them that hold bytes.
    fn code_words(self, size: usize) -> usize {
        if self == Self::F16 { 0 } else { size / 2 }
    }
}

/// The keys, then the values, of one head. Position `p` lives in slot `p % capacity`, so a sliding
/// window needs only a ring.
#[derive(Clone, Copy, Debug)]
pub struct KvHead<'a> {
    keys: &'a [u16],
    values: &'a [u16],
    size: usize,
    kind: CacheType,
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

    /// Attention is cut at multiples of this many positions.
    pub const PIECE: usize = PIECE;

    /// The length of a half-precision buffer that holds at least `positions` keys and values of `size`.
    pub fn buffer_len(size: usize, positions: usize) -> usize {
        CacheType::F16.buffer_len(size, positions)
    }

    /// Views a buffer that [`Kernels::remember`](crate::Kernels::remember) wrote.
    ///
    /// # Panics
    /// Panics if `size` is not allowed, or the length is not one that `buffer_len` gives.
    pub fn new(buffer: &'a [u16], size: usize) -> Self {
        Self::of_type(CacheType::F16, buffer, size)
    }

    /// The same for [`Kernels::append_kv`](crate::Kernels::append_kv).
    pub fn of_type(kind: CacheType, buffer: &'a [u16], size: usize) -> Self {
        assert!((1..=Self::MAX_SIZE).contains(&size) && size.is_multiple_of(Self::SIZE_STEP));
        assert!(!buffer.is_empty() && buffer.len().is_multiple_of(kind.buffer_len(size, 1)));
        let (keys, values) = buffer.split_at(buffer.len() / 2);
        Self { keys, values, size, kind }
    }

    /// For sparse attention, copies these blocks of positions to the start of another head's
    /// `buffer`, one after another. Block `b` starts at position `b * BLOCK`.
    ///
    /// # Panics
    /// Panics if a block is outside this head, or if they do not fit in the buffer.
    pub fn gather(&self, blocks: &[u32], buffer: &mut [u16]) {
        const PER_TILE: usize = KEY_TILE / KvHead::BLOCK;
        fn copy_column<T: Copy>(target: &mut [T], source: &[T], [to, from]: [usize; 2]) {
            let (target, source) =
                (target.as_chunks_mut::<KEY_TILE>().0, source.as_chunks::<KEY_TILE>().0);
            for (target, source) in target.iter_mut().zip(source) {
                target.as_chunks_mut::<{ KvHead::BLOCK }>().0[to % PER_TILE] =
                    source.as_chunks().0[from % PER_TILE];
            }
        }
        let (row_len, code_words) = (self.kind.row_len(self.size), self.kind.code_words(self.size));
        let (len, tile_len) = (Self::BLOCK * row_len, KEY_TILE * row_len);
        let (keys, values) = buffer.split_at_mut(buffer.len() / 2);
        for (to, from) in blocks.iter().map(|&block| block as usize).enumerate() {
            values[to * len..][..len].copy_from_slice(&self.values[from * len..][..len]);
            let source =
                self.keys[from / PER_TILE * tile_len..][..tile_len].split_at(KEY_TILE * code_words);
            let target =
                keys[to / PER_TILE * tile_len..][..tile_len].split_at_mut(KEY_TILE * code_words);
            copy_column::<u8>(cast_slice_mut(target.0), cast_slice(source.0), [to, from]);
            copy_column(target.1, source.1, [to, from]);
        }
    }

    pub(crate) fn cache(self) -> Cache<'a> {
        let Self { keys, values, size, kind } = self;
        Cache { keys: Keys::Tiles(keys), rows: values, size, value_size: size, kind }
    }

    /// The key and the value each start a slice, as a row of values has them.
    pub(crate) fn write(
        buffer: &mut [u16],
        (kind, size): (CacheType, usize),
        position: usize,
        [key, value]: [&[u16]; 2],
    ) {
        fn write_column<T: Copy>(tile: &mut [T], column: &[T], slot: usize) {
            for (positions, &item) in tile.as_chunks_mut::<KEY_TILE>().0.iter_mut().zip(column) {
                positions[slot % KEY_TILE] = item;
            }
        }
        let (row_len, code_words) = (kind.row_len(size), kind.code_words(size));
        let slot = position % (KvHead::of_type(kind, buffer, size).keys.len() / row_len);
        let (keys, values) = buffer.split_at_mut(buffer.len() / 2);
        let tile = &mut keys[slot / KEY_TILE * KEY_TILE * row_len..];
        let (codes, halves) = tile.split_at_mut(KEY_TILE * code_words);
        write_column::<u8>(cast_slice_mut(codes), cast_slice(&key[..code_words]), slot);
        write_column(halves, &key[code_words..row_len], slot);
        values[slot * row_len..][..row_len].copy_from_slice(&value[..row_len]);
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
        let keys = Keys::InRows { tiles: &mut scratch[..PIECE * size] };
        Cache { keys, rows, size, value_size, kind: CacheType::F16 }
    }
}

/// Either kind of head, as the kernels read it.
pub(crate) struct Cache<'a> {
    pub keys: Keys<'a>,
    /// A row of `size` for each position. Its last `value_size` numbers are the value.
    pub rows: &'a [u16],
    pub size: usize,
    pub value_size: usize,
    pub kind: CacheType,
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
        let len = PIECE * self.kind.row_len(self.size);
        let start = index * len % self.rows.len();
        start..start + len
    }
}

/// The queries of one call, laid end to end, and what their softmaxes are over.
#[derive(Clone, Copy)]
pub(crate) struct Queries<'a> {
    pub values: &'a [f32],
    pub visible: &'a [Range<usize>],
    pub scale: f32,
}

/// The pieces that `visible` touches.
pub(crate) fn pieces(visible: &Range<usize>) -> Range<usize> {
    if visible.is_empty() { 0..0 } else { visible.start / PIECE..visible.end.div_ceil(PIECE) }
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

    /// A softmax that has seen no position, but may have a sink.
    pub fn start(sink: Option<f32>) -> Self {
        sink.map_or(Self::EMPTY, |max| Self { max, sum: 1.0 })
    }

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
