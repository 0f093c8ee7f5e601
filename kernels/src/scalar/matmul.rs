//! Quantized weights times quantized activations.
//!
//! Within a span the sums are exact integers, so their order is free. Each output then has one
//! float accumulator, which takes the spans in ascending order.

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
            for span in 0..B::SPANS {
                let column = (index * B::SPANS + span) * B::SPAN;
                for token in 0..out.tokens() {
                    let x: &B::Input = &input.token(token)[column / B::Input::LEN];
                    let codes = &x.codes()[column % B::Input::LEN..][..B::SPAN];
                    let total = &mut out.token(token)[row];
                    *total = span_product::<B>(&weights, span, codes).mul_add(x.scale(), *total);
                }
            }
        }
    }
}

fn span_product<B: Quantized>(weights: &Integers, span: usize, x: &[i8]) -> f32 {
    let (mut products, mut mins) = (0, 0);
    for (group, x) in (span * B::SPAN / 16..).zip(x.chunks_exact(16)) {
        let codes = &weights.codes[16 * group..][..16];
        let dot: i32 = x.iter().zip(codes).map(|(&x, &code)| i32::from(x) * i32::from(code)).sum();
        products += i32::from(weights.scales[group]) * dot;
        mins += i32::from(weights.mins[group]) * x.iter().map(|&x| i32::from(x)).sum::<i32>();
    }
    let scaled = weights.d[span] * products as f32;
    if B::HAS_MIN { weights.m.mul_add(mins as f32, scaled) } else { scaled }
}
