//! Quantized matrix products.
//!
//! One token, or a few, are multiplied as the blocks are unpacked, in registers. More tokens share a
//! *panel*: 256 columns of a few registers of rows, unpacked once into the first-level cache.

use super::dot::{Dot, Group, Magnitudes};
use super::unpack::{Blocks, Factors, Sink, Unpack};
use super::walk::{CACHE_LINE, Prefetcher, Walk, lead, scatter};
use crate::encoding::Q8;
use crate::format::Block;
use crate::{Grid, Input, Matrix};

/// Registers of rows in a panel.
const R: usize = 2;
const PANEL_COLUMNS: usize = 256;
/// The tokens that share one unpacking. Their totals and one panel fit the first-level cache.
const PANEL_TOKENS: usize = 128;
/// With more tokens, scattering the outputs of long runs costs more than their reading saves.
const FEW_TOKENS: usize = 6;

#[inline(always)]
pub fn matmul<B: Unpack>(s: impl Dot, matrix: Matrix<'_>, input: Input<'_>, out: Grid<'_>) {
    run::<_, B>(s, bytemuck::cast_slice(matrix.bytes), matrix.columns / B::LEN, input, out);
}

#[inline(always)]
fn run<S: Dot, B: Unpack>(s: S, blocks: &[B], row_len: usize, input: Input<'_>, mut out: Grid<'_>) {
    macro_rules! if_direct {
        ($($count:literal)*) => {$(
            if const { $count <= direct_tokens::<S, B>() } && input.tokens() == $count {
                return s.enter(
                    #[inline(always)]
                    move || direct::<S, B, $count>(s, blocks, (input, 0), &mut out),
                );
            }
        )*};
    }
    if_direct!(2 3 4);
    let tiled_rows =
        if input.tokens() > 1 { out.width() - out.width() % (R * S::LANES) } else { 0 };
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
            direct::<_, B, 1>(s.alone(), rest, (input, token), &mut out);
        }
    }
}

/// `total + scale * (d * products + m * mins)`, as `scalar` rounds it.
#[inline(always)]
pub(super) fn accumulate<S: Dot, B: Unpack>(
    s: S,
    total: S::Float,
    products: S::Int,
    factors: &Factors<S>,
    mins: &[S::Int],
    x: &B::Input,
) -> S::Float {
    let mut block = s.mul(factors.d, s.to_float(products));
    if B::HAS_MIN {
        block = s.fma(factors.m, B::min_products(s, mins, x), block);
    }
    s.fma(block, s.splat(x.scale()), total)
}

/// The most tokens that are multiplied with no panel.
const fn direct_tokens<S: Dot, B: Unpack>() -> usize {
    match S::SHARES_UNPACKING {
        true if !B::SCALED => S::SMALL_DIRECT_TOKENS,
        true => B::DIRECT_TOKENS,
        false => 1,
    }
}

/// Cuts `len` into the fewest even parts no longer than `most`. Returns their length, in whole `units`.
pub(super) fn even_part(len: usize, most: usize, units: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(units)
}

/// The groups in a block of weights.
const fn groups<B: Unpack>() -> usize {
    B::LEN / 4 / B::QUADS
}

/// The groups that meet one block of activations.
const fn input_groups<B: Unpack>() -> usize {
    B::Input::LEN / 4 / B::QUADS
}

/// The blocks of activations that meet one block of weights.
pub(super) const fn inputs<B: Unpack>() -> usize {
    B::LEN / B::Input::LEN
}

/// The bytes that unpacking one group of one register consumes.
const fn group_bytes<S: Dot, B: Unpack>() -> usize {
    (S::LANES * size_of::<B>()).div_ceil(groups::<B>())
}

/// The prefetches that cover them. Those of a large block make whole turns of the lanes.
const fn group_steps<S: Dot, B: Unpack>() -> usize {
    let whole = if B::LEN == PANEL_COLUMNS { S::LANES.div_ceil(groups::<B>()) } else { 1 };
    group_bytes::<S, B>().div_ceil(CACHE_LINE).next_multiple_of(whole)
}

const fn steps_at_group<S: Dot, B: Unpack>() -> usize {
    if B::LOOPS { 0 } else { group_steps::<S, B>() }
}

const fn steps_at_span<S: Dot, B: Unpack>() -> usize {
    if B::LOOPS { groups::<B>() * group_steps::<S, B>() } else { 0 }
}

/// Multiplies each group by `T` tokens as it is unpacked.
struct Direct<'a, S: Dot, B: Unpack, const T: usize> {
    s: S,
    x: [&'a [B::Input]; T],
    products: [[S::Int; 1]; T],
    totals: [S::Float; T],
    ahead: &'a mut Prefetcher,
}

impl<S: Dot, B: Unpack, const T: usize> Sink<S> for Direct<'_, S, B, T> {
    #[inline(always)]
    fn group<const Q: usize>(
        &mut self,
        index: usize,
        mut quads: [S::Int; Q],
        scales: Option<S::Int>,
    ) {
        let s = self.s;
        if B::LEN == PANEL_COLUMNS {
            self.ahead.advance(s, steps_at_group::<S, B>());
        }
        s.prepare_codes(B::CODES, &mut quads);
        #[allow(clippy::manual_map, reason = "a closure might not be inlined")]
        let scales = match scales {
            Some(scales) => Some([s.prepare_scales(scales)]),
            None => None,
        };
        let mut x = [&self.x[0][0]; T];
        for token in 0..T {
            x[token] = &self.x[token][index / input_groups::<B>()];
        }
        let index = index % input_groups::<B>();
        let group = Group { kind: B::CODES, index, quads: quads.as_chunks().0, scales };
        s.dot(&mut self.products, group, x);
    }

    #[inline(always)]
    fn magnitudes<const Q: usize>(
        &mut self,
        s: S,
        index: usize,
        group: Magnitudes<'_, S, Q>,
        scales: S::Int,
    ) {
        // Such a block meets one block of activations, and prefetches at the end of its span.
        assert!(inputs::<B>() == 1 && B::LOOPS && T == 1);
        match s.dot_magnitudes(self.products[0][0], index, group, scales, &self.x[0][0]) {
            Some(sum) => self.products[0][0] = sum,
            None => self.group(index, group.codes(s), Some(scales)),
        }
    }

    #[inline(always)]
    fn span(&mut self, index: usize, factors: Factors<S>, mins: &[S::Int]) {
        self.ahead.advance(self.s, steps_at_span::<S, B>());
        for token in 0..T {
            let products = std::mem::replace(&mut self.products[token][0], self.s.splat_int(0));
            let (x, total) =
                (&self.x[token][index * B::SPAN / B::Input::LEN], &mut self.totals[token]);
            *total = accumulate::<S, B>(self.s, *total, products, &factors, mins, x);
        }
    }
}

/// Multiplies `T` tokens of the input, from the `first` on, with no panel.
#[inline(always)]
fn direct<S: Dot, B: Unpack, const T: usize>(
    s: S,
    blocks: &[B],
    (input, first): (Input<'_>, usize),
    out: &mut Grid<'_>,
) {
    let mut tokens: [&[B::Input]; T] = [&[]; T];
    for token in 0..T {
        tokens[token] = input.token(first + token);
    }
    let row_len = tokens[0].len() / inputs::<B>();
    let row_bytes = row_len * size_of::<B>();
    let step = group_bytes::<S, B>().div_ceil(group_steps::<S, B>());
    let mut done = 0;
    while done < out.width() {
        // A last few rows have runs of 0: they go one at a time, each filling every lane.
        let walk = Walk::new::<S>(out.width() - done, row_bytes, 1, true);
        let run = walk.lane;
        walk.start(s, blocks[done * row_len..].as_ptr().cast(), lead::<S>());
        for row in done..done + run.max(1) {
            let tile = &blocks[row * row_len..];
            let next = tile.as_ptr().cast::<u8>().wrapping_add(lead::<S>());
            let ahead = &mut walk.prefetcher::<S>(next, step).near();
            let mut totals = [s.splat(0.0); T];
            for index in 0..row_len {
                let rows = Blocks::new(s, blocks, row * row_len + index, run * row_len);
                // Such a block takes whole turns of the lanes, at offsets that the compiler knows.
                if B::LEN == PANEL_COLUMNS && !B::LOOPS {
                    *ahead = rows.prefetcher(lead::<S>(), step).near();
                }
                // A small block takes a whole turn or none, so that each instruction keeps its lane.
                if B::LEN < PANEL_COLUMNS && (index % 2 == 0 || 2 * size_of::<B>() > CACHE_LINE) {
                    rows.prefetcher(lead::<S>(), 0).near().advance(s, S::LANES);
                }
                let mut x = tokens;
                for token in 0..T {
                    x[token] = &tokens[token][index * inputs::<B>()..][..inputs::<B>()];
                }
                let mut sink =
                    Direct::<S, B, T> { s, x, products: [[s.splat_int(0)]; T], totals, ahead };
                B::unpack(s, rows, &mut sink);
                totals = sink.totals;
                ahead.rebase::<S>();
            }
            for token in 0..T {
                scatter(s, &mut out.token(first + token)[row..], run, totals[token]);
            }
        }
        done += (S::LANES * run).max(1);
    }
}

/// Unpacked blocks, one large or several small, of `R` registers of rows.
struct Panel<S: Dot> {
    quads: [[S::Int; R]; PANEL_COLUMNS / 4],
    scales: [[S::Int; R]; PANEL_COLUMNS / 16],
    factors: [[Factors<S>; R]; PANEL_COLUMNS / 16],
    mins: [[S::Int; PANEL_COLUMNS / 32]; R],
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
        self.ahead.advance(self.s, steps_at_group::<S, B>());
        self.s.prepare_codes(B::CODES, &mut quads);
        let first = self.block * B::LEN / 4 + index * Q;
        for quad in 0..Q {
            self.panel.quads[first + quad][self.register] = quads[quad];
        }
        if let Some(scales) = scales {
            self.panel.scales[index][self.register] = self.s.prepare_scales(scales);
        }
    }

    #[inline(always)]
    fn span(&mut self, index: usize, factors: Factors<S>, mins: &[S::Int]) {
        self.ahead.advance(self.s, steps_at_span::<S, B>());
        self.panel.factors[self.block * B::SPANS + index][self.register] = factors;
        self.panel.mins[self.register][..mins.len()].copy_from_slice(mins);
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
        factors: [[Factors::of(s, s.splat(0.0)); R]; _],
        mins: [[zero; _]; R],
    };
    let panel_blocks = PANEL_COLUMNS / B::LEN;
    let mut tokens: [&[B::Input]; PANEL_TOKENS] = [&[]; _];
    let mut totals = [[s.splat(0.0); R]; PANEL_TOKENS];
    let run_len = even_part(input.tokens(), PANEL_TOKENS, 1);
    for (run, mut out) in out.runs(run_len).enumerate() {
        let (tokens, totals) = (&mut tokens[..out.tokens()], &mut totals[..out.tokens()]);
        for (index, token) in tokens.iter_mut().enumerate() {
            *token = input.token(run * run_len + index);
        }
        // A group takes steps as it is unpacked, and one more for each tile of tokens.
        let steps = R * group_steps::<S, B>() + tokens.len() / S::TOKENS;
        let step = (R * group_bytes::<S, B>()).div_ceil(steps);
        let (row_bytes, mut done) = (row_len * size_of::<B>(), 0);
        while done < out.width() {
            let walk = Walk::new::<S>(out.width() - done, row_bytes, R, tokens.len() <= FEW_TOKENS);
            walk.start(s, blocks[done * row_len..].as_ptr().cast(), R * row_bytes);
            for row in (done..).step_by(walk.tile).take(walk.tiles) {
                let tile = &blocks[row * row_len..];
                let ahead = &mut walk
                    .prefetcher::<S>(tile.as_ptr().wrapping_add(walk.tile * row_len).cast(), step);
                for first in (0..row_len).step_by(panel_blocks) {
                    let count =
                        if panel_blocks == 1 { 1 } else { panel_blocks.min(row_len - first) };
                    fill(s, &mut panel, &walk, tile, row_len, (first, count), ahead);
                    let blocks = first * inputs::<B>()..(first + count) * inputs::<B>();
                    sweep::<S, B>(s, &panel, blocks, tokens, totals, ahead);
                }
                flush(s, &walk, totals, &mut out, row);
            }
            done += walk.tiles * R * S::LANES;
        }
    }
}

/// Unpacks `count` blocks of each row of a tile, from the `first` on.
#[inline(always)]
fn fill<S: Dot, B: Unpack>(
    s: S,
    panel: &mut Panel<S>,
    walk: &Walk,
    tile: &[B],
    row_len: usize,
    (first, count): (usize, usize),
    ahead: &mut Prefetcher,
) {
    for block in 0..count {
        for register in 0..R {
            let first = first + register * walk.register * row_len + block;
            let format = std::marker::PhantomData::<B>;
            let mut sink = Keep { s, panel, block, register, ahead, format };
            B::unpack(s, Blocks::new(s, tile, first, walk.lane * row_len), &mut sink);
        }
    }
}

/// Moves the totals of the tile that starts at `row` to `out`, leaving zeros.
#[inline(always)]
fn flush<S: Dot>(s: S, walk: &Walk, totals: &mut [[S::Float; R]], out: &mut Grid<'_>, row: usize) {
    for (token, totals) in totals.iter_mut().enumerate() {
        let out = &mut out.token(token)[row..];
        for register in 0..R {
            let total = std::mem::replace(&mut totals[register], s.splat(0.0));
            match walk.lane {
                1 => s.store(&mut out[register * S::LANES..], total),
                lane => scatter(s, &mut out[register..], lane, total),
            }
        }
    }
}

/// Runs these blocks of every token over a panel, in the widest register tiles that fit.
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
        let (spans, span_groups) = (B::Input::LEN / B::SPAN, B::SPAN / 4 / B::QUADS);
        for span in 0..spans {
            let mut products = [[s.splat_int(0); R]; T];
            for index in span * span_groups..(span + 1) * span_groups {
                ahead.advance(s, 1);
                let quads = &quads[index * B::QUADS..][..B::QUADS];
                let scales = if B::SCALED { Some(panel.scales[index]) } else { None };
                s.dot(&mut products, Group { kind: B::CODES, index, quads, scales }, x);
            }
            s.finish(&mut products);
            let factors = &panel.factors[(block - blocks.start) * spans + span];
            for token in 0..T {
                for r in 0..R {
                    let (total, products) = (&mut totals[token][r], products[token][r]);
                    let mins = &panel.mins[r];
                    *total = accumulate::<S, B>(s, *total, products, &factors[r], mins, x[token]);
                }
            }
        }
    }
}
