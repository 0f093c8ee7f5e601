//! Running tokens over one panel, with the matrix unit and the vector unit busy at once.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::fold::{Fold, Step, Sums, Totals};
use super::panel::{COLUMNS, Panel, R};
use super::{RUN_TOKENS, TILE_ROWS, TOKENS, Tiles, depth};
use crate::encoding::Q8;
use crate::simd::dot::Dot;
use crate::simd::matmul::inputs;
use crate::simd::unpack::Unpack;
use crate::simd::unroll;
use crate::simd::walk::{CACHE_LINE, Prefetcher};
use crate::{Grid, Input};

/// The codes that one step's tokens have in the panel's columns.
#[derive(Clone, Copy)]
struct Codes<'a> {
    bytes: &'a [u8],
    stride: usize,
}

pub struct Sweep<'a, S: Dot, T, B: Unpack> {
    pub s: S,
    pub unit: &'a mut T,
    pub panel: &'a Panel<S>,
    /// The blocks of each token that the panel meets.
    pub blocks: Range<usize>,
    /// Whether this is a slab's first panel, and its last. Between slabs, the totals wait in `out`.
    pub opens: bool,
    pub closes: bool,
    /// The last token is repeated to fill its step.
    pub tokens: &'a [&'a [B::Input]; RUN_TOKENS],
    pub sums: &'a mut Sums<S::Int>,
    pub totals: &'a mut Totals<S::Float>,
    pub out: Grid<'a>,
}

impl<S: Dot, T: Tiles, B: Unpack> Sweep<'_, S, T, B> {
    #[inline(always)]
    pub fn run(
        mut self,
        input: Input<'_>,
        gathered: &mut [[i8; COLUMNS]; TOKENS],
        ahead: &mut [Prefetcher; R],
    ) {
        let (steps, count) = (self.steps(), self.out.tokens());
        let bytes = R * S::LANES * self.blocks.len() / inputs::<B>() * size_of::<B>();
        let lines = (bytes / 2).div_ceil(CACHE_LINE * steps * count.div_ceil(TOKENS));
        let mut last = Step::default();
        for first_token in (0..count).step_by(TOKENS) {
            let tokens = TOKENS.min(count - first_token);
            let codes = self.codes(input, first_token, tokens, gathered);
            for index in 0..steps {
                let step = Step { first_token, tokens, index };
                self.multiply(step, codes, last);
                ahead[index % R].advance(self.s, lines);
                self.close(last);
                self.open(step);
                last = step;
            }
        }
        Self::store_second(self.unit, self.sums, last);
        let place = (self.panel, self.blocks.start);
        let mut fold = Fold::<S, B>::new(self.s, last, place, self.tokens, self.totals);
        for first in (0..TOKENS).step_by(2) {
            fold.tokens::<2>(self.sums, first);
        }
        self.close(last);
    }

    #[inline(always)]
    fn steps(&self) -> usize {
        if B::SCALED { R } else { self.blocks.len() * (B::Input::LEN / B::SPAN) }
    }

    /// Whole tiles of large, evenly spaced blocks are read in place. Any others are `gathered` first.
    #[inline(always)]
    fn codes<'c>(
        &self,
        input: Input<'c>,
        first_token: usize,
        tokens: usize,
        gathered: &'c mut [[i8; COLUMNS]; TOKENS],
    ) -> Codes<'c> {
        if B::SCALED
            && tokens.is_multiple_of(TILE_ROWS)
            && let Some((bytes, stride)) = input.evenly_spaced(first_token)
        {
            let first = self.blocks.start * size_of::<B::Input>();
            return Codes { bytes: &bytes[first..], stride };
        }
        for (codes, token) in gathered.iter_mut().zip(&self.tokens[first_token..][..tokens]) {
            let blocks = &token[self.blocks.clone()];
            for (codes, block) in codes.chunks_exact_mut(B::Input::LEN).zip(blocks) {
                codes.copy_from_slice(block.codes());
            }
        }
        Codes { bytes: cast_slice(gathered.as_flattened()), stride: COLUMNS }
    }

    /// The matrix unit works on one step while the vector unit folds the `last` one. They overlap
    /// only if their instructions alternate closely.
    ///
    /// Tiles cannot be renamed, so one half of the sums is stored while the other is multiplied.
    #[inline(always)]
    fn multiply(&mut self, step: Step, codes: Codes<'_>, last: Step) {
        let mut outputs = self.outputs_ahead(step);
        let (unit, sums, planes) = (&mut *self.unit, &mut *self.sums, &self.panel.planes);
        let place = (self.panel, self.blocks.start);
        let mut fold = Fold::<S, B>::new(self.s, last, place, self.tokens, self.totals);
        let (weights, start) = match B::SCALED {
            true => ([&planes[step.index % R][0], &planes[step.index % R][1]], 0),
            false => ([&planes[0][0], &planes[1][0]], step.index * B::SPAN),
        };
        let (is_wide, parts, line) =
            (step.tokens > TILE_ROWS, B::SPAN / depth::<B>(), size_of::<S::Int>());
        let second = if is_wide { &codes.bytes[TILE_ROWS * codes.stride..] } else { codes.bytes };
        // With equal lengths, one check of the bounds serves both tiles.
        let first = &codes.bytes[..second.len()];
        unit.zero::<0>();
        unit.zero::<1>();
        unroll!(part in [0, 1, 2, 3] {
            if part < parts {
                let column = start + part * depth::<B>();
                unit.load::<4>(&first[column..], codes.stride);
                unit.load::<6>(cast_slice(&weights[0][column / 4..]), line);
                unit.multiply::<0, 4, 6>(B::SCALED);
                if part == 0 {
                    Self::store_second(unit, sums, last);
                    unit.zero::<2>();
                    unit.zero::<3>();
                }
                fold.share(sums, 4 * part);
                unit.load::<7>(cast_slice(&weights[1][column / 4..]), line);
                unit.multiply::<1, 4, 7>(false);
                fold.share(sums, 4 * part + 1);
                if is_wide {
                    unit.load::<5>(&second[column..], codes.stride);
                    unit.multiply::<2, 5, 6>(B::SCALED);
                }
                if part + 1 == parts {
                    unit.store::<0>(cast_slice_mut(&mut sums[0]), line);
                }
                fold.share(sums, 4 * part + 2);
                if is_wide {
                    unit.multiply::<3, 5, 7>(false);
                }
                if part + 1 == parts {
                    unit.store::<1>(cast_slice_mut(&mut sums[1]), line);
                }
                fold.share(sums, 4 * part + 3);
                if let Some(outputs) = &mut outputs {
                    outputs.advance_in_turn(self.s, if B::SCALED { TOKENS / 4 } else { TOKENS / 2 });
                }
            }
        });
    }

    /// Stores the sums of a step's second tile of tokens, if it has one.
    #[inline(always)]
    fn store_second(unit: &mut T, [first, second]: &mut Sums<S::Int>, step: Step) {
        if step.tokens > TILE_ROWS {
            unit.store::<2>(cast_slice_mut(&mut first[TILE_ROWS..]), size_of::<S::Int>());
            unit.store::<3>(cast_slice_mut(&mut second[TILE_ROWS..]), size_of::<S::Int>());
        }
    }

    /// The outputs that will soon be closed or opened, if any will. They are seldom in a cache.
    #[inline(always)]
    fn outputs_ahead(&mut self, step: Step) -> Option<Prefetcher> {
        if !(self.closes || self.opens && self.blocks.start > 0) {
            return None;
        }
        let (half, register) = (step.index / R, step.index % R);
        let token = step.first_token + if self.closes { 0 } else { TOKENS } + half * TILE_ROWS;
        let stride = size_of::<f32>() * self.out.stride();
        let first = self.out.token(0)[register * S::LANES..].as_ptr().cast::<u8>();
        let first = first.wrapping_add(token * stride);
        (half < 2 && token < self.out.tokens())
            .then(|| Prefetcher::new(first, stride, S::LANES * stride))
    }

    /// Before a slab's first span, takes up the totals of the slabs before.
    #[inline(always)]
    fn open(&mut self, step: Step) {
        let (s, (span, registers)) = (self.s, step.place::<B>());
        if self.opens && span == 0 {
            for token in step.first_token..step.first_token + step.tokens {
                for r in registers.clone() {
                    self.totals[r][token] = match self.blocks.start {
                        0 => s.splat(0.0),
                        _ => s.load(&self.out.token(token)[r * S::LANES..]),
                    };
                }
            }
        }
    }

    /// After a slab's last span, writes the totals out.
    #[inline(always)]
    fn close(&mut self, step: Step) {
        let (s, (_, registers)) = (self.s, step.place::<B>());
        if self.closes && (B::SCALED || step.index + 1 == self.steps()) {
            for token in step.first_token..step.first_token + step.tokens {
                for r in registers.clone() {
                    s.store(&mut self.out.token(token)[r * S::LANES..], self.totals[r][token]);
                }
            }
        }
    }
}
