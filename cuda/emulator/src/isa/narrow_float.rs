//! Arithmetic on `f16` and `bf16`, alone and in pairs.

use super::decoder::{Decoder, Shareable, compute, unknown_form};
use super::float::{maximum, minimum};
use super::rounding::{BRAIN, Format, HALF, Rounding, saturate, sticky_sum};
use crate::Result;
use crate::machine::Action;
use crate::ptx::Type;

/// The format of a 16-bit type's elements.
pub fn format_of(data_type: Type) -> Option<Format> {
    match data_type {
        Type::F16 | Type::F16x2 => Some(HALF),
        Type::Bf16 | Type::Bf16x2 => Some(BRAIN),
        _ => None,
    }
}

pub fn arithmetic(d: &mut Decoder, data_type: Type) -> Result<Action> {
    let Some(format) = format_of(data_type) else { return unknown_form() };
    let basic = matches!(d.opcode, "add" | "sub" | "mul");
    if format == BRAIN {
        d.needs_target(if basic || matches!(d.opcode, "ex2" | "tanh") { 90 } else { 80 })?;
    }
    let rounded = (basic || d.opcode == "fma") && d.flag("rn");
    let elements = Elements {
        format,
        paired: data_type.bits() == 32,
        flushes: d.flag("ftz"),
        saturates: d.flag("sat"),
    };
    let sum = |a, b| sticky_sum(a, b, Rounding::Nearest);
    let opcode = d.opcode;
    match opcode {
        "add" => elements.map(d, move |[a, b]| sum(a, b)),
        "sub" => elements.map(d, move |[a, b]| sum(a, -b)),
        "mul" => elements.map(d, |[a, b]| a * b),
        "fma" if rounded => elements.map(d, move |[a, b, c]| sum(a * b, c)),
        "abs" => elements.map(d, |[a]| a.abs()),
        "neg" => elements.map(d, |[a]| -a),
        "min" | "max" => {
            d.needs_target(80)?;
            let choose = if d.opcode == "min" { minimum } else { maximum };
            elements.map(d, move |[a, b]| choose(a as f32, b as f32).into())
        }
        "ex2" if d.flag("approx") => elements.map(d, |[a]| a.exp2()),
        "tanh" if d.flag("approx") => elements.map(d, |[a]| a.tanh()),
        _ => unknown_form(),
    }
}

#[derive(Clone, Copy)]
struct Elements {
    format: Format,
    paired: bool,
    flushes: bool,
    saturates: bool,
}

impl Elements {
    fn map<const N: usize>(
        self,
        d: &mut Decoder,
        function: impl Fn([f64; N]) -> f64 + Shareable,
    ) -> Result<Action> {
        let held = Type::Bits(if self.paired { 32 } else { 16 });
        let destination = d.destination(held)?;
        let mut sources = [0; N];
        for source in &mut sources {
            *source = d.source(held)?;
        }
        let flush = move |bits| if self.flushes { self.format.flush(bits) } else { bits };
        compute(move |registers, lanes| {
            let mut results = [0; 32];
            for shift in (0..held.bits()).step_by(16) {
                let widen = |word: u32| f64::from(self.format.widen(flush(word >> shift & 0xffff)));
                let inputs = sources.map(|row| registers.row(row).map(widen));
                for (lane, result) in results.iter_mut().enumerate() {
                    let x = function(std::array::from_fn(|input| inputs[input][lane]));
                    let x = if self.saturates { saturate(x) } else { x };
                    *result |= flush(self.format.round(x, Rounding::Nearest)) << shift;
                }
            }
            registers.set_row(destination, lanes, &results);
        })
    }
}
