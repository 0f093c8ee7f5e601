//! Eight floats that the compiler keeps in vector registers.
//!
//! Each lane belongs to another sub-block, so no sum crosses lanes, and the order of arithmetic
//! does not depend on the registers' width.

use std::ops::{Add, Div, Mul, Sub};

pub const LANES: usize = 8;
/// The largest half-precision number, which is what blocks keep their factors in.
pub const LARGEST: f32 = 65504.0;

#[derive(Clone, Copy)]
pub struct Lanes(pub [f32; LANES]);

/// The lanes that `$value` gives for each index `$i`. A closure might not be inlined.
macro_rules! lanes {
    ($i:ident => $value:expr) => {{
        let mut result = [0.0; $crate::quantize::lanes::LANES];
        for ($i, lane) in result.iter_mut().enumerate() {
            *lane = $value;
        }
        $crate::quantize::lanes::Lanes(result)
    }};
}
pub(super) use lanes;

macro_rules! operators {
    ($($name:ident $method:ident $op:tt),*) => {$(
        impl<T: Into<Lanes>> $name<T> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                let other = other.into();
                lanes!(i => self.0[i] $op other.0[i])
            }
        }
    )*};
}
operators!(Add add +, Sub sub -, Mul mul *, Div div /);

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    /// `then` where `self < other`, and `otherwise` elsewhere, which includes NaN.
    #[inline(always)]
    pub fn if_below(self, other: impl Into<Self>, then: Self, otherwise: Self) -> Self {
        let other = other.into();
        lanes!(i => if self.0[i] < other.0[i] { then.0[i] } else { otherwise.0[i] })
    }

    #[inline(always)]
    pub fn min(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.if_below(other, self, other)
    }

    #[inline(always)]
    pub fn max(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        other.if_below(self, self, other)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        lanes!(i => self.0[i].abs())
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    pub fn round_within(self, low: f32, high: f32) -> Self {
        // A float of this size has no fraction, so the addition rounds. SSE2 has no instruction.
        const SHIFT: f32 = 1.5 * (1 << 23) as f32;
        self.max(low).min(high) + SHIFT - SHIFT
    }

    /// `1 / self`, or zero where that could overflow.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        self.abs().if_below(1e-30, Self::ZERO, Self::from(1.0) / self)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.into_iter().fold(0.0, |largest, lane| if lane > largest { lane } else { largest })
    }
}
