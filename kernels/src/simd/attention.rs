//! Attention for tiles of queries.
//!
//! Lanes are positions while scoring and dimensions while mixing, so each sum is one chain in one
//! lane, as in `scalar`. A position that a query cannot see gets the weight 0 and changes nothing.

use std::ops::Range;

use super::Simd;
use super::vector::exponentiate;
use crate::attention::{
    Cache, KEY_TILE, Keys, PIECE, Partial, Q8_BLOCK, Queries, pieces, within_piece,
};
use crate::scalar::math::SUM_LANES;
use crate::{CacheType, KvHead};

/// The most queries in a tile.
const TILE: usize = 6;

/// One piece of the cache, and the space to work on it.
struct Piece<'a, const Q8: bool> {
    index: usize,
    keys: &'a [u16],
    /// A row of `size` for each position, which ends with its value.
    values: &'a [u16],
    /// The next piece's keys, to fetch while this one's values are mixed.
    next_keys: &'a [u16],
    size: usize,
    value_size: usize,
    scale: f32,
    weights: &'a mut [[f32; PIECE]; TILE],
    mixed: &'a mut [[f32; KvHead::MAX_SIZE]; TILE],
}

#[inline(always)]
pub fn attend<S: Simd>(
    s: S,
    cache: Cache<'_>,
    queries: Queries<'_>,
    softmaxes: &mut [Partial],
    out: &mut [f32],
) {
    attend_as::<S, false>(s, cache, queries, softmaxes, out);
}

#[inline(always)]
pub fn attend_q8<S: Simd>(
    s: S,
    cache: Cache<'_>,
    queries: Queries<'_>,
    softmaxes: &mut [Partial],
    out: &mut [f32],
) {
    attend_as::<S, true>(s, cache, queries, softmaxes, out);
}

/// This is plain code, which is only fast where fused multiply-adds are enabled.
#[inline(always)]
pub fn merge<S: Simd>(
    _: S,
    softmax: &mut Partial,
    total: &mut [f32],
    piece: Partial,
    mixed: &[f32],
) {
    softmax.merge(total, piece, mixed);
}

#[inline(always)]
fn attend_as<S: Simd, const Q8: bool>(
    s: S,
    mut cache: Cache<'_>,
    Queries { values: queries, visible, scale }: Queries<'_>,
    softmaxes: &mut [Partial],
    out: &mut [f32],
) {
    let Cache { size, value_size, rows, .. } = cache;
    let (weights, mixed) = (&mut [[0.0; _]; _], &mut [[0.0; _]; _]);
    let positions = span(visible);
    for index in pieces(&positions) {
        let (own, next) = (cache.piece(index), cache.piece(index + 1));
        let values = &rows[own.clone()];
        let (keys, next_keys) = match &mut cache.keys {
            Keys::Tiles(tiles) => (&tiles[own], &tiles[next]),
            Keys::InRows { tiles } => {
                transpose(s, values, widen(&within_piece(&positions, index), KEY_TILE), tiles);
                (&**tiles, &rows[next])
            }
        };
        let mut piece =
            Piece::<Q8> { index, keys, values, next_keys, size, value_size, scale, weights, mixed };
        let mut first = 0;
        // Each shape keeps 8 or 12 sums in 16 registers, and twice as many in 32.
        macro_rules! tiles_of {
            ($count:literal, $narrow:literal, $wide:literal) => {
                while let Some(visible) = visible[first..].first_chunk::<$count>() {
                    let (queries, out) = (&queries[first * size..], &mut out[first * value_size..]);
                    let softmaxes = &mut softmaxes[first..];
                    if S::REGISTERS >= 32 {
                        piece.tile::<S, $count, $wide>(s, queries, visible, softmaxes, out);
                    } else {
                        piece.tile::<S, $count, $narrow>(s, queries, visible, softmaxes, out);
                    }
                    first += $count;
                }
            };
        }
        tiles_of!(6, 2, 4);
        tiles_of!(4, 2, 4);
        tiles_of!(2, 4, 4);
        tiles_of!(1, 4, 4);
    }
}

/// Turns some `positions` of one piece's `rows` into tiles of keys.
#[inline(always)]
fn transpose<S: Simd>(s: S, rows: &[u16], positions: Range<usize>, tiles: &mut [u16]) {
    let size = rows.len() / PIECE;
    for first in positions.step_by(S::LANES) {
        let rows = &rows[first * size..][..S::LANES * size];
        let tile = &mut tiles[first / KEY_TILE * KEY_TILE * size + first % KEY_TILE..];
        for eighth in 0..size / 8 {
            // SAFETY: `rows` has `size` halves for each lane, and these eight are among them.
            let pairs = unsafe { s.load_transposed(rows[8 * eighth..].as_ptr().cast(), 2 * size) };
            for pair in 0..4 {
                let out = &mut tile[(8 * eighth + 2 * pair) * KEY_TILE..];
                s.store_f16(out, s.widen_f16(pairs[pair]));
                s.store_f16(&mut out[KEY_TILE..], s.widen_f16(s.shift_right(pairs[pair], 16)));
            }
        }
    }
}

/// The smallest range that holds every range that is not empty.
#[inline(always)]
fn span(ranges: &[Range<usize>]) -> Range<usize> {
    let (mut start, mut end) = (usize::MAX, 0);
    for range in ranges {
        if !range.is_empty() {
            (start, end) = (start.min(range.start), end.max(range.end));
        }
    }
    start.min(end)..end
}

/// Widens a range to multiples of `step`.
#[inline(always)]
fn widen(range: &Range<usize>, step: usize) -> Range<usize> {
    range.start - range.start % step..range.end.next_multiple_of(step)
}

impl<const Q8: bool> Piece<'_, Q8> {
    /// Merges this piece into `Q` queries' results, `W` registers of lanes at a time.
    #[inline(always)]
    fn tile<S: Simd, const Q: usize, const W: usize>(
        &mut self,
        s: S,
        queries: &[f32],
        visible: &[Range<usize>; Q],
        softmaxes: &mut [Partial],
        out: &mut [f32],
    ) {
        let mut seen = [const { 0..0 }; Q];
        for q in 0..Q {
            seen[q] = within_piece(&visible[q], self.index);
        }
        let positions = span(&seen);
        for first in widen(&positions, W * S::LANES).step_by(W * S::LANES) {
            if const { Q8 } {
                self.score_codes::<S, Q, W>(s, queries, first)
            } else {
                self.score::<S, Q, W>(s, queries, first)
            }
        }
        let mut partials = [Partial::EMPTY; Q];
        for q in 0..Q {
            let (weights, seen) = (&mut self.weights[q], &seen[q]);
            if seen.is_empty() {
                weights.fill(0.0);
                continue;
            }
            let summed = widen(seen, SUM_LANES);
            weights[positions.start.min(summed.start)..summed.start].fill(0.0);
            weights[summed.start..seen.start].fill(f32::NEG_INFINITY);
            weights[seen.end..summed.end].fill(f32::NEG_INFINITY);
            weights[summed.end..positions.end.max(summed.end)].fill(0.0);
            partials[q] = exponentiate(s, &mut weights[summed]);
        }
        let wide = self.value_size - self.value_size % (W * S::LANES);
        for first in (0..wide).step_by(W * S::LANES) {
            self.mix::<S, Q, W>(s, positions.clone(), first);
        }
        for first in (wide..self.value_size).step_by(S::LANES) {
            self.mix::<S, Q, 1>(s, positions.clone(), first);
        }
        for q in 0..Q {
            if !seen[q].is_empty() {
                let out = &mut out[q * self.value_size..][..self.value_size];
                softmaxes[q].merge(out, partials[q], &self.mixed[q]);
            }
        }
    }

    /// Scores `W` registers of positions from `first`.
    #[inline(always)]
    fn score<S: Simd, const Q: usize, const W: usize>(
        &mut self,
        s: S,
        queries: &[f32],
        first: usize,
    ) {
        let size = self.size;
        let mut rows = [&[][..]; Q];
        for q in 0..Q {
            rows[q] = &queries[q * size..][..size];
        }
        let mut tiles = [&[][..]; W];
        for w in 0..W {
            let tile = first / KEY_TILE + w * S::LANES / KEY_TILE;
            tiles[w] = &self.keys.as_chunks::<KEY_TILE>().0[tile * size..][..size];
        }
        let values = self.values[first * size..].as_ptr();
        let mut sums = [[s.splat(0.0); W]; Q];
        for dimension in 0..size {
            fetch::<S, W>(s, values.wrapping_add(dimension * W * S::LANES));
            let mut keys = [s.splat(0.0); W];
            for w in 0..W {
                let halves = &tiles[w][dimension][w * S::LANES % KEY_TILE..];
                keys[w] = s.load_f16(bytemuck::cast_slice(halves));
            }
            for q in 0..Q {
                for w in 0..W {
                    sums[q][w] = s.fma(s.splat(rows[q][dimension]), keys[w], sums[q][w]);
                }
            }
        }
        self.store_scores(s, sums, first);
    }

    /// The same for an 8-bit cache.
    #[inline(always)]
    fn score_codes<S: Simd, const Q: usize, const W: usize>(
        &mut self,
        s: S,
        queries: &[f32],
        first: usize,
    ) {
        // A head's size is a multiple of this, and no step crosses from one block to the next.
        const STEP: usize = KvHead::SIZE_STEP;
        let (size, row_len) = (self.size, CacheType::Q8_0.row_len(self.size));
        let values = self.values[first * row_len..].as_ptr();
        let mut sums = [[s.splat(0.0); W]; Q];
        for start in (0..size).step_by(STEP) {
            let mut rows = [&[0.0; STEP]; Q];
            for q in 0..Q {
                rows[q] = queries[q * size + start..].first_chunk().unwrap();
            }
            let (mut codes, mut scales) = ([&[0; STEP * KEY_TILE]; W], [s.splat(0.0); W]);
            for w in 0..W {
                let tile =
                    &self.keys[(first / KEY_TILE + w * S::LANES / KEY_TILE) * KEY_TILE * row_len..];
                let halves =
                    &tile[(size / 2 + start / Q8_BLOCK) * KEY_TILE + w * S::LANES % KEY_TILE..];
                scales[w] = s.load_f16(bytemuck::cast_slice(halves));
                codes[w] =
                    bytemuck::cast_slice::<_, u8>(tile)[start * KEY_TILE..].first_chunk().unwrap();
            }
            let ahead = values.wrapping_add(q8_words(start * W * S::LANES));
            for line in 0..q8_words(STEP * W * S::LANES).div_ceil(32) {
                s.prefetch(ahead.wrapping_add(32 * line).cast());
            }
            for dimension in 0..STEP {
                let mut keys = [s.splat(0.0); W];
                for w in 0..W {
                    let bytes = &codes[w][dimension * KEY_TILE + w * S::LANES % KEY_TILE..];
                    keys[w] = s.mul(s.load_i8(bytes), scales[w]);
                }
                for q in 0..Q {
                    for w in 0..W {
                        sums[q][w] = s.fma(s.splat(rows[q][dimension]), keys[w], sums[q][w]);
                    }
                }
            }
        }
        self.store_scores(s, sums, first);
    }

    #[inline(always)]
    fn store_scores<S: Simd, const Q: usize, const W: usize>(
        &mut self,
        s: S,
        sums: [[S::Float; W]; Q],
        first: usize,
    ) {
        for q in 0..Q {
            let scores = &mut self.weights[q][first..][..W * S::LANES];
            for w in 0..W {
                s.store(&mut scores[w * S::LANES..], s.mul(s.splat(self.scale), sums[q][w]));
            }
        }
    }

    /// Sums `W` registers of the values' dimensions from `first`, by weight.
    #[inline(always)]
    fn mix<S: Simd, const Q: usize, const W: usize>(
        &mut self,
        s: S,
        positions: Range<usize>,
        first: usize,
    ) {
        let (size, start) = (self.size, self.size - self.value_size + first);
        assert!(positions.end <= PIECE && start <= size && W * S::LANES <= size - start);
        let (row_len, passed) = match Q8 {
            true => (CacheType::Q8_0.row_len(size), q8_words(first * PIECE)),
            false => (size, first * PIECE),
        };
        let next_keys = self.next_keys[passed..].as_ptr();
        let rows = self.values[positions.start * row_len..].chunks_exact(row_len);
        let mut sums = [[s.splat(0.0); W]; Q];
        for (position, row) in positions.zip(rows) {
            let mut values = [s.splat(0.0); W];
            if Q8 {
                s.prefetch(next_keys.wrapping_add(position * q8_words(W * S::LANES)).cast());
                let codes = &bytemuck::cast_slice::<_, u8>(row)[start..][..W * S::LANES];
                let scales =
                    &row[size / 2 + start / Q8_BLOCK..][..(W * S::LANES).div_ceil(Q8_BLOCK)];
                for w in 0..W {
                    let scale =
                        s.load_f16(bytemuck::cast_slice(&[scales[w * S::LANES / Q8_BLOCK]; 16]));
                    values[w] = s.mul(s.load_i8(&codes[w * S::LANES..]), scale);
                }
            } else {
                fetch::<S, W>(s, next_keys.wrapping_add(position * W * S::LANES));
                let row = &row[start..][..W * S::LANES];
                for w in 0..W {
                    values[w] = s.load_f16(bytemuck::cast_slice(&row[w * S::LANES..]));
                }
            }
            for q in 0..Q {
                for w in 0..W {
                    sums[q][w] = s.fma(s.splat(self.weights[q][position]), values[w], sums[q][w]);
                }
            }
        }
        for q in 0..Q {
            let mixed = &mut self.mixed[q][first..][..W * S::LANES];
            for w in 0..W {
                s.store(&mut mixed[w * S::LANES..], sums[q][w]);
            }
        }
    }
}

/// The 16-bit words that so many numbers of an 8-bit cache take, with their scales.
const fn q8_words(numbers: usize) -> usize {
    numbers * (Q8_BLOCK + 2) / (2 * Q8_BLOCK)
}

/// Fetches as many halves as one step of a loop consumes, so that the next pass finds them cached.
#[inline(always)]
fn fetch<S: Simd, const W: usize>(s: S, halves: *const u16) {
    for line in 0..(W * S::LANES).div_ceil(32) {
        s.prefetch(halves.wrapping_add(32 * line).cast());
    }
}
