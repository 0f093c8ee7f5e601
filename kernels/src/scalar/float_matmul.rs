//! Float weights times float activations.

use super::math::{SUM_LANES, fold_lanes};
use crate::format::Block;
use crate::{Grid, Input, Matrix};

pub fn matmul<B: Block>(matrix: Matrix<'_>, input: Input<'_>, mut out: Grid<'_>) {
    for token in 0..out.tokens() {
        for (row, out) in out.token(token).iter_mut().enumerate() {
            let weights: &[B] = bytemuck::cast_slice(matrix.row(row));
            *out = finish_dot([0.0; SUM_LANES], weights, input.token(token));
        }
    }
}

/// Adds these products to the lanes, and folds them.
#[inline(always)]
pub fn finish_dot<B: Block>(mut lanes: [f32; SUM_LANES], weights: &[B], x: &[f32]) -> f32 {
    for (i, (block, x)) in weights.iter().zip(x).enumerate() {
        let mut weight = [0.0];
        block.dequantize(&mut weight);
        lanes[i % SUM_LANES] = weight[0].mul_add(*x, lanes[i % SUM_LANES]);
    }
    fold_lanes(lanes)
}
