//! Functions of one register, and the sixteen-lane sum.

use super::Simd;
use crate::scalar::math::{
    EXP_LIMIT, EXP_SERIES, GELU_CUBIC, LN_2, ROUNDER, SOFTMAX_FLOOR, SUM_LANES, SWIGLU_LIMIT,
    SWIGLU_SLOPE,
};

#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Float) -> S::Float {
    exp_in_range(s, s.min(s.splat(EXP_LIMIT), s.max(s.splat(-EXP_LIMIT), x)))
}

#[inline(always)]
fn exp_in_range<S: Simd>(s: S, x: S::Float) -> S::Float {
    let rounded = s.fma(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = s.sub(rounded, s.splat(ROUNDER));
    let rest = s.fma(n, s.splat(-LN_2[1]), s.fma(n, s.splat(-LN_2[0]), x));
    let mut series = s.splat(EXP_SERIES[0]);
    for &coefficient in &EXP_SERIES[1..] {
        series = s.fma(series, rest, s.splat(coefficient));
    }
    let power = s.add_int(s.shift_left(s.to_bits(rounded), 23), s.to_bits(s.splat(1.0)));
    s.mul(series, s.with_bits(power))
}

/// `numerator / (1 + e^-x)`: the sigmoid if that is 1, and SiLU if it is `x`.
#[inline(always)]
pub fn logistic<S: Simd>(s: S, numerator: S::Float, x: S::Float) -> S::Float {
    s.div(numerator, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::Float) -> S::Float {
    let slope = s.fma(s.mul(x, x), s.splat(GELU_CUBIC[0]), s.splat(GELU_CUBIC[1]));
    logistic(s, x, s.mul(x, slope))
}

#[inline(always)]
pub fn clamped_swiglu<S: Simd>(s: S, gate: S::Float, value: S::Float) -> S::Float {
    let gate = s.min(s.splat(SWIGLU_LIMIT), gate);
    let value = s.min(s.splat(SWIGLU_LIMIT), s.max(s.splat(-SWIGLU_LIMIT), value));
    s.mul(s.add(value, s.splat(1.0)), logistic(s, gate, s.mul(gate, s.splat(SWIGLU_SLOPE))))
}

/// `x` is never positive, and what lies below the floor is discarded, so it needs no clamp.
#[inline(always)]
pub fn softmax_weight<S: Simd>(s: S, x: S::Float) -> S::Float {
    s.zero_if_at_most(x, s.splat(SOFTMAX_FLOOR), exp_in_range(s, x))
}

/// The sixteen lanes of a float sum, in as many registers as that takes.
#[derive(Clone, Copy)]
pub struct Sum<S: Simd>(pub [S::Float; 4]);

impl<S: Simd> Sum<S> {
    pub const REGISTERS: usize = SUM_LANES / S::LANES;

    #[inline(always)]
    pub fn zero(s: S) -> Self {
        Self([s.splat(0.0); 4])
    }

    #[inline(always)]
    pub fn lanes(self, s: S) -> [f32; SUM_LANES] {
        let mut lanes = [0.0; SUM_LANES];
        for register in 0..Self::REGISTERS {
            s.store(&mut lanes[register * S::LANES..], self.0[register]);
        }
        lanes
    }
}
