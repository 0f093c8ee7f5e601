//! Quantized matrix products on a matrix unit, whose registers are *tiles* of 16 rows.
//!
//! A tile product has no place for a group's scale. So the scale is multiplied into the codes, and
//! each result is split into a low and a high byte. Two tile products then give a whole block's
//! integer sum exactly, and the floats follow as in every other set.

mod fold;
#[cfg(test)]
mod model;
mod panel;
mod sweep;

use bytemuck::{Zeroable, cast_slice};

pub use self::panel::Split;
use self::panel::{COLUMNS, Panel, R};
use self::sweep::Sweep;
use super::matmul::{even_part, inputs};
use super::unpack::Unpack;
use super::walk::{CACHE_LINE, Prefetcher};
use crate::format::Block;
use crate::{Grid, Input, Matrix};

const TILE_ROWS: usize = 16;
/// Two tiles of tokens meet two of weights at a time.
const TOKENS: usize = 2 * TILE_ROWS;
/// The tokens that share one unpacking.
const RUN_TOKENS: usize = 128;
/// A *slab* is the columns that all rows cover before any goes on. Its activations take half of the
/// second-level cache.
const SLAB_BYTES: usize = 1 << 20;

/// The shapes of the tiles, as `ldtilecfg` reads them.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Config {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Config {
    /// Tiles 0 to 3 hold sums, 4 and 5 hold `depth` codes of each token, and 6 and 7 their weights.
    const fn new(lanes: usize, depth: usize) -> Self {
        let mut config = Self { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        config.palette[0] = 1;
        let mut tile = 0;
        while tile < 8 {
            config.rows[tile] = if tile < 6 { TILE_ROWS } else { depth / 4 } as u8;
            config.row_bytes[tile] = if tile / 2 == 2 { depth } else { 4 * lanes } as u16;
            tile += 1;
        }
        config
    }

    /// The bytes from a tile's first row in memory to the end of its last.
    #[inline(always)]
    pub fn extent(&self, tile: usize, stride: usize) -> usize {
        (usize::from(self.rows[tile]) - 1) * stride + usize::from(self.row_bytes[tile])
    }
}

/// The instructions of a matrix unit. Loads and stores panic if their slice is too short.
pub trait Tiles {
    /// Shows that the unit exists.
    type Proof: Copy;

    fn configure(proof: Self::Proof, config: Config) -> Self;
    fn zero<const T: usize>(&mut self);
    fn load<const T: usize>(&mut self, bytes: &[u8], stride: usize);
    /// `C += A * B` for signed bytes, unless those of `B` are `unsigned`. A row of `B` has one quad
    /// for each column of `C`.
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, unsigned: bool);
    fn store<const T: usize>(&mut self, bytes: &mut [u8], stride: usize);

    /// Spoils tile 0. After some 1,000 idle cycles the unit dozes off, and then takes 700 to wake.
    #[inline(always)]
    fn keep_awake(&mut self) {
        self.multiply::<0, 4, 6>(false);
    }
}

/// A tile's rows load at full speed only if none straddles a cache line.
#[repr(align(64))]
struct Aligned<T>(T);

/// With fewer tokens, `vpdpbusd` is as fast. The shorter a span, the more of the work is in its floats.
pub const fn fewest_tokens<B: Unpack>() -> usize {
    match B::SPAN {
        COLUMNS => 16,
        32.. => 48,
        _ => 96,
    }
}

/// The columns of one tile product.
const fn depth<B: Unpack>() -> usize {
    if B::SPAN < 64 { B::SPAN } else { 64 }
}

/// Multiplies by the leading rows that fill whole panels, cuts those off `out`, and returns how many.
#[inline(always)]
pub fn matmul<S: Split, T: Tiles, B: Unpack>(
    s: S,
    proof: T::Proof,
    matrix: Matrix<'_>,
    input: Input<'_>,
    out: &mut Grid<'_>,
) -> usize {
    const { assert!(B::SCALED == (B::SPAN == COLUMNS)) };
    let rows = out.width() - out.width() % (R * S::LANES);
    if rows == 0 {
        return 0;
    }
    let (blocks, row_len): (&[B], _) = (cast_slice(matrix.bytes), matrix.columns / B::LEN);
    let mut unit = T::configure(proof, const { Config::new(S::LANES, depth::<B>()) });
    let mut panel = Aligned(Panel::new(s));
    let (mut gathered, mut sums) = (Aligned([[0; COLUMNS]; TOKENS]), Aligned(Zeroable::zeroed()));
    let mut tokens: [&[B::Input]; RUN_TOKENS] = [&[]; _];
    let mut totals = [[s.splat(0.0); RUN_TOKENS]; R];

    let (panel_len, run_len) = (COLUMNS / B::LEN, even_part(input.tokens(), RUN_TOKENS, TOKENS));
    for (run, mut out) in out.take_columns(rows).runs(run_len).enumerate() {
        let input = input.slice(run * run_len..run * run_len + out.tokens());
        for index in 0..out.tokens().next_multiple_of(TOKENS) {
            tokens[index] = input.token(index.min(out.tokens() - 1));
        }
        let panel_bytes = out.tokens() * panel_len * inputs::<B>() * size_of::<B::Input>();
        let slab_len = even_part(row_len, SLAB_BYTES / panel_bytes * panel_len, panel_len);
        for start in (0..row_len).step_by(slab_len) {
            let end = row_len.min(start + slab_len);
            let lines = S::LANES * ((end - start) * size_of::<B>()).div_ceil(CACHE_LINE);
            // Nothing precedes the first rows to hide their latency.
            for ahead in &mut prefetchers::<S, B>(blocks, start, row_len) {
                ahead.advance(s, lines);
            }
            for (strip, mut out) in out.reborrow().strips(R * S::LANES).enumerate() {
                let row = strip * R * S::LANES;
                let next = (row + R * S::LANES) * row_len + start;
                let ahead = &mut prefetchers::<S, B>(blocks, next, row_len);
                for first in (start..end).step_by(panel_len) {
                    let count = panel_len.min(end - first);
                    panel.0.fill(
                        s,
                        &blocks[row * row_len + first..],
                        row_len,
                        count,
                        ahead,
                        &mut unit,
                    );
                    let sweep = Sweep::<S, T, B> {
                        s,
                        unit: &mut unit,
                        panel: &panel.0,
                        blocks: first * inputs::<B>()..(first + count) * inputs::<B>(),
                        opens: first == start,
                        closes: first + count == end,
                        tokens: &tokens,
                        sums: &mut sums.0,
                        totals: &mut totals,
                        out: out.reborrow(),
                    };
                    sweep.run(input, &mut gathered.0, ahead);
                }
            }
        }
    }
    rows
}

/// For each register, fetches along its rows. The first row's start is block number `first`.
#[inline(always)]
fn prefetchers<S: Split, B>(blocks: &[B], first: usize, row_len: usize) -> [Prefetcher; R] {
    std::array::from_fn(|register| {
        let first = blocks.as_ptr().wrapping_add(first + register * S::LANES * row_len);
        Prefetcher::new(first.cast(), row_len * size_of::<B>(), CACHE_LINE)
    })
}
