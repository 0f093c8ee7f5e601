//! Quantized weights times quantized activations.
//!
//! Within a block the sums are exact integers, so their order is free. Each output then has one
//! float accumulator, which takes the blocks in ascending order.

use crate::encoding::Q8;
use crate::format::{Integers, Quantized};
use crate::{Grid, Input, Matrix};

pub fn matmul<B: Quantized>(matrix: Matrix<'_>, input: Input<'_>, mut out: Grid<'_>) {
    for token in 0..out.tokens() {
        out.token(token).fill(0.0);
    }
    for row in 0..matrix.rows() {
        for (index, block) in bytemuck::cast_slice::<_, B>(matrix.row(row)).iter().enumerate() {
            let weights = block.integers();
            for token in 0..out.tokens() {
                let x: &B::Input = &input.token(token)[index];
                let total = &mut out.token(token)[row];
                *total = block_product::<B>(&weights, x.codes()).mul_add(x.scale(), *total);
            }
        }
    }
}

fn block_product<B: Quantized>(weights: &Integers, x: &[i8]) -> f32 {
    let (mut products, mut mins) = (0, 0);
    for (group, (x, codes)) in x.chunks_exact(16).zip(weights.codes.chunks_exact(16)).enumerate() {
        let dot: i32 = x.iter().zip(codes).map(|(&x, &code)| i32::from(x) * i32::from(code)).sum();
        products += i32::from(weights.scales[group]) * dot;
        mins += i32::from(weights.mins[group]) * x.iter().map(|&x| i32::from(x)).sum::<i32>();
    }
    let scaled = weights.d * products as f32;
    if B::HAS_MIN { weights.m.mul_add(mins as f32, scaled) } else { scaled }
}
