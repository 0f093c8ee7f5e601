//! Quantized matrix products on a matrix unit, whose registers are *tiles* of 16 rows.
//!
//! A tile product has no place for a group's scale. So the scale is multiplied into the codes, and
//! each result is split into a low and a high byte. Two tile products then give a whole block's
//! integer sum exactly, and the floats follow as in every other set.

#[cfg(test)]
mod model;
mod panel;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use self::panel::{COLUMNS, Panel, R};
use super::dot::Dot;
use super::matmul::{accumulate, flush, inputs};
use super::unpack::Unpack;
use super::walk::{CACHE_LINE, Prefetcher, Walk};
use crate::encoding::Q8;
use crate::format::Block;
use crate::{Grid, Input, Matrix};

/// With fewer tokens, the dearer unpacking is expected to cost more than the tiles save.
pub const FEWEST_TOKENS: usize = 24;
const TILE_ROWS: usize = 16;
/// Two tiles of tokens meet two of weights at a time.
const TOKENS: usize = 2 * TILE_ROWS;
/// The tokens that share one unpacking.
const RUN_TOKENS: usize = 256;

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
    /// `C += A * B` for signed bytes. A row of `B` has one quad for each column of `C`.
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self);
    fn store<const T: usize>(&mut self, bytes: &mut [u8], stride: usize);
}

/// A tile's rows load at full speed only if none straddles a cache line.
#[repr(align(64))]
struct Aligned<T>(T);

/// The columns of one tile product.
const fn depth<B: Unpack>() -> usize {
    if B::SPAN < 64 { B::SPAN } else { 64 }
}

/// Some tokens' sums with two tiles of weights. With scales, those are the low and the high bytes
/// of register number `index`. Otherwise they are both registers of span number `index`.
#[derive(Clone, Copy)]
struct Step {
    first_token: usize,
    tokens: usize,
    index: usize,
}

struct Work<'a, S: Dot, T, B: Unpack> {
    s: S,
    tiles: T,
    panel: &'a mut Panel<S>,
    /// The panel's columns of one step's tokens, which may be scattered in the input.
    codes: &'a mut [[i8; COLUMNS]; TOKENS],
    /// By tile of weights, then token.
    sums: &'a mut [[S::Int; TOKENS]; 2],
    tokens: &'a [&'a [B::Input]],
    totals: &'a mut [[S::Float; R]],
}

/// Multiplies by the leading rows that fill whole panels, cuts those off `out`, and returns how many.
#[inline(always)]
pub fn matmul<S: Dot, T: Tiles, B: Unpack>(
    s: S,
    proof: T::Proof,
    matrix: Matrix<'_>,
    input: Input<'_>,
    out: &mut Grid<'_>,
) -> usize {
    const { assert!(B::SCALED == (B::SPAN == COLUMNS)) };
    let rows = out.width() - out.width() % (R * S::LANES);
    let (blocks, row_len): (&[B], _) = (cast_slice(matrix.bytes), matrix.columns / B::LEN);
    let walk = Walk::new::<S>(rows, matrix.row_bytes, R, false);
    let mut panel = Aligned(Panel::new(s));
    let (mut codes, mut sums) = (Aligned([[0; COLUMNS]; TOKENS]), Aligned(Zeroable::zeroed()));
    let mut tokens: [&[B::Input]; RUN_TOKENS] = [&[]; _];
    let mut totals = [[s.splat(0.0); R]; RUN_TOKENS];

    let run_len =
        input.tokens().div_ceil(input.tokens().div_ceil(RUN_TOKENS)).next_multiple_of(TOKENS);
    for (run, mut out) in out.take_columns(rows).runs(run_len).enumerate() {
        for index in 0..out.tokens() {
            tokens[index] = input.token(run * run_len + index);
        }
        let mut work = Work::<S, T, B> {
            s,
            tiles: T::configure(proof, const { Config::new(S::LANES, depth::<B>()) }),
            panel: &mut panel.0,
            codes: &mut codes.0,
            sums: &mut sums.0,
            tokens: &tokens[..out.tokens()],
            totals: &mut totals[..out.tokens()],
        };
        walk.start(s, blocks.as_ptr().cast(), R * matrix.row_bytes);
        for row in (0..rows).step_by(walk.tile) {
            let tile = &blocks[row * row_len..];
            let next = tile.as_ptr().wrapping_add(walk.tile * row_len);
            let ahead = &mut walk.prefetcher::<S>(next.cast(), CACHE_LINE);
            for first in (0..row_len).step_by(COLUMNS / B::LEN) {
                let count = (COLUMNS / B::LEN).min(row_len - first);
                work.panel.fill(s, &tile[first..], row_len, count);
                work.sweep(first * inputs::<B>(), count, ahead);
            }
            flush(s, &walk, work.totals, &mut out, row);
        }
    }
    rows
}

impl<S: Dot, T: Tiles, B: Unpack> Work<'_, S, T, B> {
    /// Runs every token, from its block number `first` on, over a panel of `count` blocks of weights.
    #[inline(always)]
    fn sweep(&mut self, first: usize, count: usize, ahead: &mut Prefetcher) {
        let steps = if B::SCALED { R } else { count * B::SPANS };
        let lines = (R * S::LANES * count * size_of::<B>()).div_ceil(CACHE_LINE);
        let lines_per_step = lines.div_ceil(steps * self.tokens.len().div_ceil(TOKENS));
        let mut last = Step { first_token: 0, tokens: 0, index: 0 };
        for first_token in (0..self.tokens.len()).step_by(TOKENS) {
            let tokens = TOKENS.min(self.tokens.len() - first_token);
            for token in 0..tokens {
                let blocks = &self.tokens[first_token + token][first..][..count * inputs::<B>()];
                for (codes, block) in self.codes[token].chunks_exact_mut(B::Input::LEN).zip(blocks)
                {
                    codes.copy_from_slice(block.codes());
                }
            }
            // The vector unit folds one step's sums while the matrix unit works on the next.
            for index in 0..steps {
                let step = Step { first_token, tokens, index };
                self.multiply(step);
                ahead.advance(self.s, lines_per_step);
                self.fold(last, first);
                self.store(step);
                last = step;
            }
        }
        self.fold(last, first);
    }

    #[inline(always)]
    fn multiply(&mut self, step: Step) {
        let (tiles, planes) = (&mut self.tiles, &self.panel.planes);
        let (weights, start) = match B::SCALED {
            true => ([&planes[step.index][0], &planes[step.index][1]], 0),
            false => ([&planes[0][0], &planes[1][0]], step.index * B::SPAN),
        };
        let codes: &[u8] = cast_slice(self.codes.as_flattened());
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        for column in (start..start + B::SPAN).step_by(depth::<B>()) {
            tiles.load::<4>(&codes[column..], COLUMNS);
            tiles.load::<6>(cast_slice(&weights[0][column / 4..]), size_of::<S::Int>());
            tiles.multiply::<0, 4, 6>();
            tiles.load::<7>(cast_slice(&weights[1][column / 4..]), size_of::<S::Int>());
            tiles.multiply::<1, 4, 7>();
            if step.tokens > TILE_ROWS {
                tiles.load::<5>(&codes[TILE_ROWS * COLUMNS + column..], COLUMNS);
                tiles.multiply::<2, 5, 6>();
                tiles.multiply::<3, 5, 7>();
            }
        }
    }

    #[inline(always)]
    fn store(&mut self, step: Step) {
        let ([first, second], stride) = (&mut *self.sums, size_of::<S::Int>());
        self.tiles.store::<0>(cast_slice_mut(first), stride);
        self.tiles.store::<1>(cast_slice_mut(second), stride);
        if step.tokens > TILE_ROWS {
            self.tiles.store::<2>(cast_slice_mut(&mut first[TILE_ROWS..]), stride);
            self.tiles.store::<3>(cast_slice_mut(&mut second[TILE_ROWS..]), stride);
        }
    }

    /// Adds a step's stored sums to the totals. The panel starts at the tokens' block number `first`.
    #[inline(always)]
    fn fold(&mut self, Step { first_token, tokens, index }: Step, first: usize) {
        let (s, panel) = (self.s, &*self.panel);
        let (span, registers) = if B::SCALED { (0, index..index + 1) } else { (index, 0..R) };
        for r in registers {
            let (factors, mins) = (panel.factors[span][r], panel.mins[r]);
            for token in 0..tokens.min(TOKENS) {
                let x = &self.tokens[first_token + token][first + span * B::SPAN / B::Input::LEN];
                let products = match B::SCALED {
                    true => s.add_int(self.sums[0][token], s.shift_left(self.sums[1][token], 8)),
                    false => self.sums[r][token],
                };
                let total = &mut self.totals[first_token + token][r];
                *total = accumulate::<S, B>(s, *total, products, &factors, &mins, x);
            }
        }
    }
}
