//! Turning the matrix unit's integer sums into floats, a few tokens at a time.

use std::ops::Range;

use super::panel::{COLUMNS, Panel, R};
use super::{RUN_TOKENS, TOKENS};
use crate::encoding::Q8;
use crate::simd::dot::Dot;
use crate::simd::matmul::accumulate;
use crate::simd::unpack::{Factors, Unpack};

/// Some tokens' sums with two tiles of weights. With scales, those are the low and the high bytes
/// of register number `index`. Otherwise they are both registers of span number `index`.
#[derive(Clone, Copy, Default)]
pub struct Step {
    pub first_token: usize,
    pub tokens: usize,
    pub index: usize,
}

impl Step {
    /// Its span in the panel, and its registers.
    #[inline(always)]
    pub fn place<B: Unpack>(self) -> (usize, Range<usize>) {
        let register = self.index % R;
        if B::SCALED { (0, register..register + 1) } else { (self.index, 0..R) }
    }
}

/// A step's sums, by tile of weights and then by token.
pub type Sums<I> = [[I; TOKENS]; 2];
/// By register, and then by token.
pub type Totals<F> = [[F; RUN_TOKENS]; R];

/// What one step needs to add its sums to the totals, gathered so that a token takes few instructions.
pub struct Fold<'a, S: Dot, B: Unpack> {
    s: S,
    count: usize,
    block: usize,
    factors: [Factors<S>; R],
    mins: [S::Int; COLUMNS / 32],
    tokens: &'a [&'a [B::Input]; TOKENS],
    totals: [&'a mut [S::Float; TOKENS]; R],
}

impl<'a, S: Dot, B: Unpack> Fold<'a, S, B> {
    /// The `panel` starts at the tokens' `first_block`.
    #[inline(always)]
    pub fn new(
        s: S,
        step: Step,
        (panel, first_block): (&Panel<S>, usize),
        tokens: &'a [&'a [B::Input]; RUN_TOKENS],
        totals: &'a mut Totals<S::Float>,
    ) -> Self {
        let ((span, registers), tile) = (step.place::<B>(), step.first_token / TOKENS);
        let ([a, b], r) = (totals, registers.start);
        let (own, other) = if r == 0 { (a, b) } else { (b, a) };
        Self {
            s,
            count: step.tokens,
            block: first_block + span * B::SPAN / B::Input::LEN,
            factors: [panel.factors[span][r], panel.factors[span][1]],
            mins: panel.mins[r],
            tokens: &tokens.as_chunks().0[tile],
            totals: [&mut own.as_chunks_mut().0[tile], &mut other.as_chunks_mut().0[tile]],
        }
    }

    /// Folds the step's tokens from `first` to `first + N`. If it has only some of them, the
    /// totals of the others get values that nothing reads.
    #[inline(always)]
    pub fn tokens<const N: usize>(&mut self, sums: &Sums<S::Int>, first: usize) {
        let s = self.s;
        if first >= self.count {
            return;
        }
        for token in first..first + N {
            let x = &self.tokens[token][self.block];
            for r in 0..if B::SCALED { 1 } else { R } {
                let products = match B::SCALED {
                    true => s.add_int(sums[0][token], s.shift_left(sums[1][token], 8)),
                    false => sums[r][token],
                };
                let total = &mut self.totals[r][token];
                *total = accumulate::<S, B>(s, *total, products, &self.factors[r], &self.mins, x);
            }
        }
    }

    /// Folds the share of the tokens that goes with a step's tile product number `product`.
    #[inline(always)]
    pub fn share(&mut self, sums: &Sums<S::Int>, product: usize) {
        match B::SCALED {
            true => self.tokens::<2>(sums, 2 * product),
            false => self.tokens::<8>(sums, 8 * product),
        }
    }
}
