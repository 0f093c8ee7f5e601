//! Functions of one number, built from operations that every CPU rounds alike.

/// A sum of floats runs in this many lanes, element `i` in lane `i % 16`, whatever the hardware.
pub const SUM_LANES: usize = 16;

/// Adds the lanes by folding them in half four times.
#[inline(always)]
pub fn fold_lanes(mut lanes: [f32; SUM_LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// Keeps `2^n` a normal number.
pub const EXP_LIMIT: f32 = 87.0;
/// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// Two floats whose sum is much closer to ln 2 than either.
pub const LN_2: [f32; 2] = [std::f32::consts::LN_2, -1.904_654_2e-9];
/// The Taylor series of `exp`, highest power first.
pub const EXP_SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
/// Below this a softmax weight is 0. Its product with a half-precision value then never
/// underflows, so a masked position cannot even change the sign of a zero.
pub const SOFTMAX_FLOOR: f32 = -60.0;

/// `e^x` within four parts in ten million, with `x` clamped to ±87. The same on every CPU.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-EXP_LIMIT, EXP_LIMIT);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let rest = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let mut series = EXP_SERIES[0];
    for &coefficient in &EXP_SERIES[1..] {
        series = series.mul_add(rest, coefficient);
    }
    series * f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()))
}

/// `1 / (1 + e^-x)`. The same on every CPU.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(0.0 - x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(0.0 - x))
}

/// `(1 + tanh(z)) / 2` is `sigmoid(2 * z)`, so GELU is `x` times the sigmoid of a cubic. These are
/// that cubic's coefficients of `x^3` and of `x`.
pub const GELU_CUBIC: [f32; 2] = [0.071_354_814, 1.595_769_2];

#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    x / (1.0 + exp(0.0 - x * (x * x).mul_add(GELU_CUBIC[0], GELU_CUBIC[1])))
}

/// The limit and the slope of [`Activation::ClampedSwiglu`](crate::Activation::ClampedSwiglu).
pub const SWIGLU_LIMIT: f32 = 7.0;
pub const SWIGLU_SLOPE: f32 = 1.702;

#[inline(always)]
pub fn clamped_swiglu(gate: f32, value: f32) -> f32 {
    // Unlike `min`, `clamp` keeps a NaN.
    let gate = gate.clamp(f32::NEG_INFINITY, SWIGLU_LIMIT);
    let value = value.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1.0;
    value * (gate / (1.0 + exp(0.0 - gate * SWIGLU_SLOPE)))
}

/// The weight of a score that is `-x` below the largest.
#[inline(always)]
pub fn softmax_weight(x: f32) -> f32 {
    if x <= SOFTMAX_FLOOR { 0.0 } else { exp(x) }
}
