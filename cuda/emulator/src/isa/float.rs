//! Arithmetic on `f32`, and on pairs of halves.

use super::decoder::{Decoder, unknown_form};
use super::halves::{from_f16, to_f16};
use crate::Result;
use crate::machine::Action;

/// Ignores a NaN, and puts -0 below +0.
#[inline(always)]
fn maximum(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}

/// `a + b`, rounded toward zero, which `log1pf` uses.
fn truncated_sum(a: f32, b: f32) -> f32 {
    let sum = a + b;
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    let rounded_away = match sum.is_finite() {
        true => error != 0.0 && (error < 0.0) != (sum < 0.0),
        false => a.is_finite() && b.is_finite(),
    };
    f32::from_bits(sum.to_bits() - u32::from(rounded_away))
}

/// `sub` and `mul`. An `f32` has over twice a half's digits, so rounding to it first changes no result.
pub fn pairs_of_halves(d: &mut Decoder) -> Result<Action> {
    #[inline(always)]
    fn on_both(a: u32, b: u32, operation: impl Fn(f32, f32) -> f32) -> u32 {
        let half = |word: u32, shift: u32| from_f16((word >> shift) as u16);
        let result = |shift| u32::from(to_f16(operation(half(a, shift), half(b, shift)))) << shift;
        result(0) | result(16)
    }
    d.required(&["rn"])?;
    match d.opcode {
        "sub" => d.map2(|a: u32, b: u32| on_both(a, b, |a, b| a - b)),
        _ => d.map2(|a: u32, b: u32| on_both(a, b, |a, b| a * b)),
    }
}

/// An operation that names no rounding is refused, since a GPU may fuse it with its neighbour.
pub fn arithmetic(d: &mut Decoder) -> Result<Action> {
    match (d.opcode, d.one_of(&["rn", "rz"])) {
        ("abs", None) => d.map1(f32::abs),
        ("neg", None) => d.map1(|a: f32| -a),
        ("max", None) => d.map2(maximum),
        ("add", Some("rn")) => d.map2(|a: f32, b: f32| a + b),
        ("add", Some("rz")) => d.map2(truncated_sum),
        ("sub", Some("rn")) => d.map2(|a: f32, b: f32| a - b),
        ("mul", Some("rn")) => d.map2(|a: f32, b: f32| a * b),
        ("div", Some("rn")) => d.map2(|a: f32, b: f32| a / b),
        ("fma", Some("rn")) => d.map3(f32::mul_add),
        ("sqrt", Some("rn")) => d.map1(f32::sqrt),
        ("rcp", Some("rn")) => d.map1(f32::recip),
        _ => unknown_form(),
    }
}
