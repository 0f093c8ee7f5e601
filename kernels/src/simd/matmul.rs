//! Quantized matrix products.
//!
//! One token is multiplied as the blocks are unpacked, in registers. Several tokens share a
//! *panel*: 256 columns of a few registers of rows, unpacked once into the first-level cache.

use super::dot::{Dot, Group};
use super::unpack::{Blocks, Factors, Sink, Unpack};
use crate::encoding::Q8;
use crate::{Grid, Input, Matrix};

const CACHE_LINE: usize = 64;
/// How far beyond the current rows prefetching starts, so that short rows also hide the latency.
const LEAD: usize = 1024;
/// Registers of rows in a panel.
const R: usize = 2;
const PANEL_COLUMNS: usize = 256;
/// The tokens that share one unpacking. Their totals and one panel fit the first-level cache.
const PANEL_TOKENS: usize = 128;

#[inline(always)]
pub fn matmul<B: Unpack>(s: impl Dot, matrix: Matrix<'_>, input: Input<'_>, out: Grid<'_>) {
    run::<_, B>(s, bytemuck::cast_slice(matrix.bytes), matrix.columns / B::Input::LEN, input, out);
}

#[inline(always)]
fn run<S: Dot, B: Unpack>(s: S, blocks: &[B], row_len: usize, input: Input<'_>, mut out: Grid<'_>) {
    let tiled_rows =
        if input.tokens() > 1 { out.width() - out.width() % (R * S::LANES) } else { 0 };
    // Later rows are fetched while earlier ones are multiplied, but nothing precedes the first.
    let first_rows = if tiled_rows > 0 { R * S::LANES } else { S::LANES };
    let first_bytes = (first_rows * row_len * size_of::<B>() + LEAD).min(size_of_val(blocks));
    Prefetcher { next: blocks.as_ptr().cast(), step: CACHE_LINE }
        .advance(s, first_bytes.div_ceil(CACHE_LINE));
    let (tiled, rest) = blocks.split_at(tiled_rows * row_len);
    let tiled_out = out.take_columns(tiled_rows);
    if !tiled.is_empty() {
        s.enter(
            #[inline(always)]
            move || many_tokens(s, tiled, row_len, input, tiled_out),
        );
    }
    if !rest.is_empty() {
        for token in 0..input.tokens() {
            one_token(s.alone(), rest, input.token(token), out.token(token));
        }
    }
}

/// `total + scale * (d * products + m * mins)`, as `scalar` rounds it.
#[inline(always)]
fn accumulate<S: Dot, B: Unpack>(
    s: S,
    total: S::Float,
    products: S::Int,
    factors: &Factors<S>,
    x: &B::Input,
) -> S::Float {
    let mut block = s.mul(factors.d, s.to_float(products));
    if B::HAS_MIN {
        block = s.fma(factors.m, B::min_products(s, factors, x), block);
    }
    s.fma(block, s.splat(x.scale()), total)
}

/// Walks the memory ahead of the rows in use. Those are read side by side, a pattern that the
/// hardware does not predict; but the next rows are simply the next bytes.
///
/// It takes small, even steps all through the arithmetic, because a burst stalls the core.
struct Prefetcher {
    next: *const u8,
    step: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn advance(&mut self, s: impl Dot, steps: usize) {
        for step in 0..steps {
            s.prefetch(self.next.wrapping_add(step * self.step));
        }
        self.next = self.next.wrapping_add(steps * self.step);
    }
}

const fn groups<B: Unpack>() -> usize {
    B::Input::LEN / 4 / B::QUADS
}

/// The bytes that unpacking one group of one register consumes.
const fn group_bytes<S: Dot, B: Unpack>() -> usize {
    (S::LANES * size_of::<B>()).div_ceil(groups::<B>())
}

/// The prefetches that cover them.
const fn group_steps<S: Dot, B: Unpack>() -> usize {
    group_bytes::<S, B>().div_ceil(CACHE_LINE)
}

/// Multiplies each group by one token as it is unpacked.
struct Direct<'a, S: Dot, B: Unpack> {
    s: S,
    x: &'a B::Input,
    products: [[S::Int; 1]; 1],
    ahead: &'a mut Prefetcher,
}

impl<S: Dot, B: Unpack> Sink<S> for Direct<'_, S, B> {
    #[inline(always)]
    fn group<const Q: usize>(
        &mut self,
        index: usize,
        mut quads: [S::Int; Q],
        scales: Option<S::Int>,
    ) {
        let s = self.s;
        self.ahead.advance(s, group_steps::<S, B>());
        s.prepare_codes(B::CODES, &mut quads);
        #[allow(clippy::manual_map, reason = "a closure might not be inlined")]
        let scales = match scales {
            Some(scales) => Some([s.prepare_scales(scales)]),
            None => None,
        };
        let group = Group { kind: B::CODES, index, quads: quads.as_chunks().0, scales };
        s.dot(&mut self.products, group, [self.x]);
    }
}

#[inline(always)]
fn one_token<S: Dot, B: Unpack>(s: S, blocks: &[B], x: &[B::Input], out: &mut [f32]) {
    let mut row = 0;
    while row < out.len() {
        // A last few rows go one at a time, each filling every lane.
        let (rows, stride) = if out.len() - row >= S::LANES { (S::LANES, x.len()) } else { (1, 0) };
        let tile = &blocks[row * x.len()..];
        let next = tile.as_ptr().wrapping_add(S::LANES * x.len()).cast::<u8>().wrapping_add(LEAD);
        let step = group_bytes::<S, B>().div_ceil(group_steps::<S, B>());
        let mut ahead = Prefetcher { next, step };
        let mut total = s.splat(0.0);
        for (index, x) in x.iter().enumerate() {
            let mut sink = Direct::<S, B> { s, x, products: [[s.splat_int(0)]], ahead: &mut ahead };
            let factors = B::unpack(s, Blocks::new(s, &tile[index..], stride), &mut sink);
            total = accumulate::<S, B>(s, total, sink.products[0][0], &factors, x);
        }
        if rows == 1 {
            let mut lanes = [0.0; 16];
            s.store(&mut lanes, total);
            out[row] = lanes[0];
        } else {
            s.store(&mut out[row..], total);
        }
        row += rows;
    }
}

/// Unpacked blocks, one large or eight small, of `R` registers of rows.
struct Panel<S: Dot> {
    quads: [[S::Int; R]; PANEL_COLUMNS / 4],
    scales: [[S::Int; R]; PANEL_COLUMNS / 16],
    factors: [[Factors<S>; R]; PANEL_COLUMNS / 32],
}

/// Keeps the groups of one block and one register in a panel.
struct Keep<'a, S: Dot, B> {
    s: S,
    panel: &'a mut Panel<S>,
    block: usize,
    register: usize,
    ahead: &'a mut Prefetcher,
    format: std::marker::PhantomData<B>,
}

impl<S: Dot, B: Unpack> Sink<S> for Keep<'_, S, B> {
    #[inline(always)]
    fn group<const Q: usize>(
        &mut self,
        index: usize,
        mut quads: [S::Int; Q],
        scales: Option<S::Int>,
    ) {
        self.ahead.advance(self.s, group_steps::<S, B>());
        self.s.prepare_codes(B::CODES, &mut quads);
        let first = self.block * B::Input::LEN / 4 + index * Q;
        for quad in 0..Q {
            self.panel.quads[first + quad][self.register] = quads[quad];
        }
        if let Some(scales) = scales {
            self.panel.scales[index][self.register] = self.s.prepare_scales(scales);
        }
    }
}

#[inline(always)]
fn many_tokens<S: Dot, B: Unpack>(
    s: S,
    blocks: &[B],
    row_len: usize,
    input: Input<'_>,
    out: Grid<'_>,
) {
    let zero = s.splat_int(0);
    let mut panel = Panel::<S> {
        quads: [[zero; R]; _],
        scales: [[zero; R]; _],
        factors: [[Factors::new(s, zero); R]; _],
    };
    let panel_blocks = PANEL_COLUMNS / B::Input::LEN;
    let mut tokens: [&[B::Input]; PANEL_TOKENS] = [&[]; _];
    let mut totals = [[s.splat(0.0); R]; PANEL_TOKENS];
    let run_len = input.tokens().div_ceil(input.tokens().div_ceil(PANEL_TOKENS));
    for (run, mut out) in out.runs(run_len).enumerate() {
        let (tokens, totals) = (&mut tokens[..out.tokens()], &mut totals[..out.tokens()]);
        for (index, token) in tokens.iter_mut().enumerate() {
            *token = input.token(run * run_len + index);
        }
        // A group takes steps as it is unpacked, and one more for each tile of tokens.
        let steps = R * group_steps::<S, B>() + tokens.len() / S::TOKENS;
        let step = (R * group_bytes::<S, B>()).div_ceil(steps);
        for (tile_index, tile) in blocks.chunks_exact(R * S::LANES * row_len).enumerate() {
            for first in (0..row_len).step_by(panel_blocks) {
                let next = tile.as_ptr_range().end.wrapping_add(R * S::LANES * first).cast();
                let ahead = &mut Prefetcher { next, step };
                let count = if panel_blocks == 1 { 1 } else { panel_blocks.min(row_len - first) };
                for block in 0..count {
                    for register in 0..R {
                        let rows = &tile[register * S::LANES * row_len + first + block..];
                        let format = std::marker::PhantomData::<B>;
                        let mut sink =
                            Keep { s, panel: &mut panel, block, register, ahead, format };
                        let factors = B::unpack(s, Blocks::new(s, rows, row_len), &mut sink);
                        panel.factors[block][register] = factors;
                    }
                }
                sweep::<S, B>(s, &panel, first..first + count, tokens, totals, ahead);
            }
            for (token, totals) in totals.iter_mut().enumerate() {
                let out = &mut out.token(token)[tile_index * R * S::LANES..];
                for register in 0..R {
                    s.store(&mut out[register * S::LANES..], totals[register]);
                    totals[register] = s.splat(0.0);
                }
            }
        }
    }
}

/// Runs every token over a panel, in the widest register tiles that fit.
#[inline(always)]
fn sweep<S: Dot, B: Unpack>(
    s: S,
    panel: &Panel<S>,
    blocks: std::ops::Range<usize>,
    mut tokens: &[&[B::Input]],
    mut totals: &mut [[S::Float; R]],
    ahead: &mut Prefetcher,
) {
    macro_rules! tiles_of {
        ($count:literal) => {
            while let Some((tile, rest)) = tokens.split_first_chunk::<$count>() {
                let (tile_totals, other_totals) = totals.split_first_chunk_mut().unwrap();
                register_tile::<S, B, $count>(s, panel, blocks.clone(), tile, tile_totals, ahead);
                (tokens, totals) = (rest, other_totals);
            }
        };
    }
    if S::TOKENS == 6 {
        tiles_of!(6);
    }
    tiles_of!(4);
    tiles_of!(2);
    tiles_of!(1);
}

#[inline(always)]
fn register_tile<S: Dot, B: Unpack, const T: usize>(
    s: S,
    panel: &Panel<S>,
    blocks: std::ops::Range<usize>,
    tokens: &[&[B::Input]; T],
    totals: &mut [[S::Float; R]; T],
    ahead: &mut Prefetcher,
) {
    let quads_per_block = B::Input::LEN / 4;
    for (block, quads) in blocks.clone().zip(panel.quads.chunks_exact(quads_per_block)) {
        let mut x = [&tokens[0][block]; T];
        for token in 0..T {
            x[token] = &tokens[token][block];
        }
        let mut products = [[s.splat_int(0); R]; T];
        for index in 0..groups::<B>() {
            ahead.advance(s, 1);
            let quads = &quads[index * B::QUADS..][..B::QUADS];
            let scales = if B::SCALED { Some(panel.scales[index]) } else { None };
            s.dot(&mut products, Group { kind: B::CODES, index, quads, scales }, x);
        }
        s.finish(&mut products);
        let factors = &panel.factors[block - blocks.start];
        for token in 0..T {
            for r in 0..R {
                let total = &mut totals[token][r];
                *total = accumulate::<S, B>(s, *total, products[token][r], &factors[r], x[token]);
            }
        }
    }
}
