//! Rounds an `f64` to a narrower format, once, in any of the four directions. The `half` crate
//! rounds only to the nearest.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "rn" => Some(Self::Nearest),
            "rz" => Some(Self::TowardZero),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::Nearest => x.round_ties_even(),
            Self::TowardZero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
}

pub const HALF: Format = Format { exponent_bits: 5, fraction_bits: 10 };
pub const BRAIN: Format = Format { exponent_bits: 8, fraction_bits: 7 };
pub const SINGLE: Format = Format { exponent_bits: 8, fraction_bits: 23 };

impl Format {
    #[inline(always)]
    pub fn round(self, x: f64, rounding: Rounding) -> u32 {
        let sign_bit = 1u32 << (self.exponent_bits + self.fraction_bits);
        let infinity = sign_bit - (1 << self.fraction_bits);
        let lowest = 2 - (1 << (self.exponent_bits - 1));
        let exponent = ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(lowest, 2 - lowest);
        let per_unit = f64::from_bits(((1023 + self.fraction_bits as i32 - exponent) as u64) << 52);
        let units = rounding.to_integer(x * per_unit).abs().min(f64::from(2 << self.fraction_bits));
        // The leading one of `units` adds to the exponent, as does a carry out of the fraction.
        let magnitude =
            (((exponent - lowest) as u32) << self.fraction_bits).saturating_add(units as u32);
        let overflows_to_infinity = match rounding {
            Rounding::Nearest => true,
            Rounding::TowardZero => false,
            Rounding::Down => x < 0.0,
            Rounding::Up => x > 0.0,
        };
        let largest = infinity - u32::from(!overflows_to_infinity && x.is_finite());
        let sign = if x.is_sign_negative() { sign_bit } else { 0 };
        if x.is_nan() { sign_bit - 1 } else { sign | magnitude.min(largest) }
    }

    #[inline(always)]
    pub fn widen(self, bits: u32) -> f32 {
        if self != HALF {
            return f32::from_bits(bits << (23 - self.fraction_bits));
        }
        // Both cases are computed, so that a loop over lanes has no branch.
        let unsigned = bits & 0x7fff;
        let subnormal = (unsigned as i32 as f32 / (1 << 24) as f32).to_bits();
        let rebias = if unsigned < 0x7c00 { 127 - 15 } else { 255 - 31 };
        let magnitude =
            if unsigned < 0x400 { subnormal } else { (unsigned << 13) + (rebias << 23) };
        f32::from_bits(magnitude | (bits & 0x8000) << 16)
    }

    /// Turns a subnormal into a zero of the same sign.
    #[inline(always)]
    pub fn flush(self, bits: u32) -> u32 {
        let sign_bit = 1 << (self.exponent_bits + self.fraction_bits);
        if bits & (sign_bit - (1 << self.fraction_bits)) == 0 { bits & sign_bit } else { bits }
    }
}

/// `a + b`, made odd if it is inexact, so that rounding it again gives the exact sum's result.
#[inline(always)]
pub fn sticky_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    // An exact zero is negative when rounding down.
    let sum = if rounding == Rounding::Down { -(-a - b) } else { a + b };
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    if error == 0.0 || !sum.is_finite() {
        return sum;
    }
    let rounded_away = (error < 0.0) != (sum < 0.0);
    f64::from_bits((sum.to_bits() - u64::from(rounded_away)) | 1)
}

/// `.sat`: clamps to [0, 1], and turns a NaN into zero.
#[inline(always)]
pub fn saturate(x: f64) -> f64 {
    if x > 0.0 { x.min(1.0) } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    #[test]
    fn halves_match_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (HALF.widen(bits.into()), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
        let ties = (0..=u32::MAX).step_by(1 << 12).filter(|bits| bits >> 16 & 0x1f == 0);
        let singles = (0..=u32::MAX).step_by(40_009).chain(ties).map(f32::from_bits);
        for x in singles.filter(|x| !x.is_nan()) {
            let round = |format: Format| format.round(x.into(), Rounding::Nearest);
            assert_eq!(round(HALF), f16::from_f32(x).to_bits().into(), "{x:e}");
            assert_eq!(round(BRAIN), bf16::from_f32(x).to_bits().into(), "{x:e}");
            assert_eq!(round(SINGLE), x.to_bits(), "{x:e}");
        }
    }

    #[test]
    fn directed_roundings_bracket_the_value() {
        for x in
            [1e-60, 1e-40, 0.1, 1.0 + 1e-12, 3e38, 1e39, 1e300].into_iter().flat_map(|x| [x, -x])
        {
            let round = |rounding| f32::from_bits(SINGLE.round(x, rounding));
            let (down, up) = (round(Rounding::Down), round(Rounding::Up));
            assert!(f64::from(down) < x && x < f64::from(up) && down.next_up() == up, "{x:e}");
            assert_eq!(round(Rounding::TowardZero), if x > 0.0 { down } else { up }, "{x:e}");
            assert_eq!(round(Rounding::Nearest), x as f32, "{x:e}");
        }
    }
}
