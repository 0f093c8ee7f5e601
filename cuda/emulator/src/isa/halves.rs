//! The floats of 16 bits. Each function computes all its cases, so that a loop over lanes has no branch.

/// The NaN that a GPU's conversions give.
const NAN: u16 = 0x7fff;

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let unsigned = u32::from(bits & 0x7fff);
    let subnormal = (unsigned as i32 as f32 / (1 << 24) as f32).to_bits();
    let rebias = if unsigned < 0x7c00 { 127 - 15 } else { 255 - 31 };
    let magnitude = if unsigned < 0x400 { subnormal } else { (unsigned << 13) + (rebias << 23) };
    f32::from_bits(magnitude | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Drops the `count` lowest bits, and rounds to the nearest with ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

#[inline(always)]
pub fn to_f16(x: f32) -> u16 {
    let subnormal = (x.abs() * (1 << 24) as f32).round_ties_even() as u32;
    let normal = round_off(x.abs().to_bits().wrapping_sub((127 - 15) << 23), 13).min(0x7c00);
    let magnitude = if x.abs() < 1.0 / (1 << 14) as f32 { subnormal } else { normal };
    if x.is_nan() { NAN } else { (magnitude | x.to_bits() >> 16 & 0x8000) as u16 }
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    if x.is_nan() { NAN } else { round_off(x.to_bits(), 16) as u16 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    #[test]
    fn halves_match_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (from_f16(bits), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
        let ties = (0..=u32::MAX).step_by(1 << 12);
        let singles = (0..=u32::MAX).step_by(40_009).chain(ties).map(f32::from_bits);
        for x in singles.filter(|x| !x.is_nan()) {
            assert_eq!(to_f16(x), f16::from_f32(x).to_bits(), "{x:e}");
            assert_eq!(to_bf16(x), bf16::from_f32(x).to_bits(), "{x:e}");
        }
    }
}
