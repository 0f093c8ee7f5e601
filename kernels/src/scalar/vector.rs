//! Operations on one vector. The SIMD sets call these for what is left after their last register.

use half::f16;

use super::math::{
    SUM_LANES, clamped_swiglu, exp, fold_lanes, gelu, sigmoid, silu, softmax_weight,
};
use crate::attention::Partial;
use crate::{Activation, Rope};

pub fn sum_of_squares(values: &[f32]) -> f32 {
    finish_squares([0.0; SUM_LANES], values)
}

#[inline(always)]
pub fn finish_squares(mut lanes: [f32; SUM_LANES], values: &[f32]) -> f32 {
    for (i, value) in values.iter().enumerate() {
        lanes[i % SUM_LANES] = value.mul_add(*value, lanes[i % SUM_LANES]);
    }
    fold_lanes(lanes)
}

#[inline(always)]
pub fn scale_by(values: &mut [f32], scale: f32, weights: &[f32]) {
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = *value * scale * weight;
    }
}

#[inline(always)]
pub fn add_scaled(total: &mut [f32], scale: f32, values: &[f32]) {
    for (total, value) in total.iter_mut().zip(values) {
        *total = value.mul_add(scale, *total);
    }
}

#[inline(always)]
pub fn gate(activation: Activation, gates: &[f32], values: &mut [f32]) {
    for (value, &gate) in values.iter_mut().zip(gates) {
        *value = match activation {
            Activation::Silu => *value * silu(gate),
            Activation::Sigmoid => *value * sigmoid(gate),
            Activation::Gelu => *value * gelu(gate),
            Activation::ClampedSwiglu => clamped_swiglu(gate, *value),
            Activation::Relu if gate <= 0.0 => 0.0,
            Activation::Relu => *value * gate,
        };
    }
}

/// `tanh(x)` is `2 * sigmoid(2 * x) - 1`.
#[inline(always)]
pub fn soft_cap(values: &mut [f32], cap: f32) {
    for value in values {
        *value = sigmoid(*value * (2.0 / cap)).mul_add(2.0 * cap, -cap);
    }
}

#[inline(always)]
pub fn exponentials(values: &mut [f32]) {
    for value in values {
        *value = exp(*value);
    }
}

/// Replaces scores by their softmax weights, which are not yet divided by their sum.
pub fn exponentiate(scores: &mut [f32]) -> Partial {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    finish_weights([0.0; SUM_LANES], scores, max)
}

#[inline(always)]
pub fn finish_weights(mut lanes: [f32; SUM_LANES], scores: &mut [f32], max: f32) -> Partial {
    for (i, score) in scores.iter_mut().enumerate() {
        *score = softmax_weight(*score - max);
        lanes[i % SUM_LANES] += *score;
    }
    Partial { max, sum: fold_lanes(lanes) }
}

pub fn rotate(rope: Rope<'_>, head: &mut [f32]) {
    rotate_from(0, rope, head);
}

#[inline(always)]
pub fn rotate_from(first_pair: usize, rope: Rope<'_>, head: &mut [f32]) {
    let pairs = head.len() / 2;
    for pair in first_pair..pairs {
        let (i, j) = rope.pairing.dimensions(pair, pairs);
        let (x, y) = (head[i], head[j]);
        head[i] = x.mul_add(rope.cosines[i], y * rope.sines[i]);
        head[j] = y.mul_add(rope.cosines[j], x * rope.sines[j]);
    }
}

/// Saturates, because an infinity in the cache would turn a masked position into NaN.
#[inline(always)]
pub fn to_halves(values: &[f32], halves: &mut [u16]) {
    let limit = f16::MAX.to_f32_const();
    for (half, value) in halves.iter_mut().zip(values) {
        *half = f16::from_f32(value.clamp(-limit, limit)).to_bits();
    }
}

#[inline(always)]
pub fn stream(bytes: &[u8]) -> u32 {
    bytes.as_chunks().0.iter().fold(0, |all, word| all | u32::from_le_bytes(*word))
}
