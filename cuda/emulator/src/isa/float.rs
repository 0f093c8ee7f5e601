//! Arithmetic on `f32` and `f64`. The `.approx` forms give the correctly rounded result.

use super::decoder::{Decoder, Shareable, unknown_form};
use super::rounding::{Rounding, SINGLE, saturate, sticky_sum};
use crate::Result;
use crate::machine::Action;

#[inline(always)]
pub fn flush_if(flushes: bool, x: f32) -> f32 {
    if flushes { f32::from_bits(SINGLE.flush(x.to_bits())) } else { x }
}

/// Ignores a NaN, and puts -0 below +0.
#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    -minimum(-a, -b)
}

/// The modifiers `.ftz` and `.sat`.
#[derive(Clone, Copy)]
struct Range {
    flushes: bool,
    saturates: bool,
}

impl Range {
    #[inline(always)]
    fn input(self, x: f32) -> f32 {
        flush_if(self.flushes, x)
    }

    #[inline(always)]
    fn output(self, x: f32) -> f32 {
        flush_if(self.flushes, if self.saturates { saturate(x.into()) as f32 } else { x })
    }

    fn map1(self, d: &mut Decoder, f: impl Fn(f32) -> f32 + Shareable) -> Result<Action> {
        d.map1(move |a| self.output(f(self.input(a))))
    }

    fn map2(self, d: &mut Decoder, f: impl Fn(f32, f32) -> f32 + Shareable) -> Result<Action> {
        if !self.flushes && !self.saturates {
            return d.map2(f);
        }
        d.map2(move |a, b| self.output(f(self.input(a), self.input(b))))
    }

    fn map3(self, d: &mut Decoder, f: impl Fn(f32, f32, f32) -> f32 + Shareable) -> Result<Action> {
        if !self.flushes && !self.saturates {
            return d.map3(f);
        }
        d.map3(move |a, b, c| self.output(f(self.input(a), self.input(b), self.input(c))))
    }
}

pub fn single(d: &mut Decoder) -> Result<Action> {
    let basic = matches!(d.opcode, "add" | "sub" | "mul" | "fma" | "mad");
    let range = Range { flushes: d.flag("ftz"), saturates: basic && d.flag("sat") };
    let opcode = d.opcode;
    match opcode {
        "abs" => range.map1(d, f32::abs),
        "neg" => range.map1(d, |a| -a),
        "copysign" => d.map2(|sign: f32, a: f32| a.copysign(sign).to_bits()),
        "min" | "max" if d.flag("NaN") => {
            d.needs_target(80)?;
            let choose = if d.opcode == "min" { minimum } else { maximum };
            range
                .map2(d, move |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { choose(a, b) })
        }
        "min" => range.map2(d, minimum),
        "max" => range.map2(d, maximum),
        "div" if d.flag("full") => range.map2(d, |a, b| a / b),
        // The reciprocal that this multiplies by is flushed, so a huge divisor gives zero.
        "div" if d.flag("approx") => range.map2(d, |a, b| match b.abs() > 2f32.powi(126) {
            true => a * 0f32.copysign(b),
            false => a / b,
        }),
        _ if d.flag("approx") => {
            let function = approximated(d.opcode)?;
            range.map1(d, move |a| function(a.into()) as f32)
        }
        _ => match (opcode, d.modifier(Rounding::named)) {
            ("add", None | Some(Rounding::Nearest)) => range.map2(d, |a, b| a + b),
            ("sub", None | Some(Rounding::Nearest)) => range.map2(d, |a, b| a - b),
            ("mul", None | Some(Rounding::Nearest)) => range.map2(d, |a, b| a * b),
            ("div", Some(Rounding::Nearest)) => range.map2(d, |a, b| a / b),
            ("fma" | "mad", Some(Rounding::Nearest)) => range.map3(d, f32::mul_add),
            (_, Some(rounding)) => through_double(d, range, rounding),
            (_, None) => unknown_form(),
        },
    }
}

fn approximated(opcode: &str) -> Result<fn(f64) -> f64> {
    Ok(match opcode {
        "sqrt" => f64::sqrt,
        "rsqrt" => |x| x.sqrt().recip(),
        "rcp" => f64::recip,
        "ex2" => f64::exp2,
        "lg2" => f64::log2,
        "sin" => f64::sin,
        "cos" => f64::cos,
        "tanh" => f64::tanh,
        _ => return unknown_form(),
    })
}

/// An `f64` holds the product of two `f32`s exactly, and their quotient closely enough.
fn through_double(d: &mut Decoder, range: Range, rounding: Rounding) -> Result<Action> {
    let round = move |x: f64| f32::from_bits(SINGLE.round(x, rounding));
    let sum = move |a: f64, b: f32| round(sticky_sum(a, b.into(), rounding));
    match d.opcode {
        "add" => range.map2(d, move |a, b| sum(a.into(), b)),
        "sub" => range.map2(d, move |a, b| sum(a.into(), -b)),
        "mul" => range.map2(d, move |a, b| round(f64::from(a) * f64::from(b))),
        "div" => range.map2(d, move |a, b| round(f64::from(a) / f64::from(b))),
        "fma" | "mad" => range.map3(d, move |a, b, c| sum(f64::from(a) * f64::from(b), c)),
        "sqrt" => range.map1(d, move |a| round(f64::from(a).sqrt())),
        "rcp" => range.map1(d, move |a| round(f64::from(a).recip())),
        _ => unknown_form(),
    }
}

pub fn double(d: &mut Decoder) -> Result<Action> {
    let smaller = |a: f64, b: f64| match a == b {
        true => f64::from_bits(a.to_bits() | b.to_bits()),
        false => a.min(b),
    };
    match (d.opcode, d.flag("rn")) {
        ("add", _) => d.map2(|a: f64, b: f64| a + b),
        ("sub", _) => d.map2(|a: f64, b: f64| a - b),
        ("mul", _) => d.map2(|a: f64, b: f64| a * b),
        ("div", true) => d.map2(|a: f64, b: f64| a / b),
        ("fma" | "mad", true) => d.map3(f64::mul_add),
        ("sqrt", true) => d.map1(f64::sqrt),
        ("rcp", true) => d.map1(f64::recip),
        ("abs", false) => d.map1(f64::abs),
        ("neg", false) => d.map1(|a: f64| -a),
        ("copysign", false) => d.map2(|sign: f64, a: f64| a.copysign(sign)),
        ("min", false) => d.map2(smaller),
        ("max", false) => d.map2(move |a: f64, b: f64| -smaller(-a, -b)),
        ("rcp" | "rsqrt", false) if d.flag("approx") => {
            let function = approximated(d.opcode)?;
            // With `.ftz` these read and give only the high word.
            let kept = if d.flag("ftz") { u64::MAX << 32 } else { u64::MAX };
            d.map1(move |a: u64| function(f64::from_bits(a & kept)).to_bits() & kept)
        }
        _ => unknown_form(),
    }
}
