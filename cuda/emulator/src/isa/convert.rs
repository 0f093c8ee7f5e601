//! `cvt`. The common forms have loops of their own, and the rest go through `f64` or `i128`.

use super::decoder::{Decoder, compute, integer_value, unknown_form, with_integer, with_type};
use super::narrow_float::format_of;
use super::rounding::{BRAIN, Format, HALF, Rounding, SINGLE, saturate, sticky_sum};
use crate::Result;
use crate::machine::{Action, Lane};
use crate::ptx::Type;

#[derive(Clone, Copy)]
struct Conversion {
    to: Type,
    from: Type,
    /// `.rn` and its kin, which round to the destination's precision.
    rounding: Option<Rounding>,
    /// `.rni` and its kin, which round to a whole number.
    to_whole: Option<Rounding>,
    flushes: bool,
    saturates: bool,
}

pub fn convert(d: &mut Decoder) -> Result<Action> {
    let conversion = Conversion {
        to: d.data_type()?,
        from: d.data_type()?,
        rounding: d.modifier(Rounding::named),
        to_whole: d.modifier(|name| Rounding::named(name.strip_suffix('i')?)),
        flushes: d.flag("ftz"),
        saturates: d.flag("sat"),
    };
    let Conversion { to, from, rounding, to_whole, flushes, saturates } = conversion;
    if [to, from].into_iter().any(|data_type| format_of(data_type) == Some(BRAIN)) {
        d.needs_target(if to == Type::F32 || from == Type::F32 { 80 } else { 90 })?;
    }
    if let (Type::F16x2 | Type::Bf16x2, Type::F32, Some(rounding), false) =
        (to, from, rounding, flushes || saturates)
    {
        d.needs_target(80)?;
        let format = if to == Type::F16x2 { HALF } else { BRAIN };
        let round = move |x: f32| format.round(x.into(), rounding);
        return d.map2(move |high, low| round(high) << 16 | round(low));
    }
    if !conversion.is_well_formed() {
        return unknown_form();
    }
    let wide = d.peek(0).and_then(|destination| d.operands.bits(destination)) == Some(64);
    if flushes || saturates || wide != (to.bits() == 64) {
        return any_form(d, conversion);
    }
    match (to, from, rounding) {
        _ if to.is_integer() && from.is_integer() && to.bits() > 8 => with_integer!(to, T => {
            with_type!(from, F => d.map1(|a: F| T::from_register(a.to_register()));
                Type::Unsigned(8) => u8, Type::Unsigned(16) => u16, Type::Unsigned(32) => u32,
                Type::Unsigned(64) => u64, Type::Signed(8) => i8, Type::Signed(16) => i16,
                Type::Signed(32) => i32, Type::Signed(64) => i64)
        }),
        (Type::F32, _, Some(Rounding::Nearest)) if from.is_integer() && from.bits() > 8 => {
            with_integer!(from, F => d.map1(|a: F| a as f32))
        }
        (Type::F32, Type::F16, _) => d.map1(|a: u16| HALF.widen(a.into())),
        (Type::F16, Type::F32, Some(Rounding::Nearest)) => {
            d.map1(|a: f32| HALF.round(a.into(), Rounding::Nearest) as u16)
        }
        (Type::Signed(32), Type::F32, _) if to_whole == Some(Rounding::Nearest) => {
            d.map1(|a: f32| a.round_ties_even() as i32)
        }
        _ => any_form(d, conversion),
    }
}

fn any_form(d: &mut Decoder, conversion: Conversion) -> Result<Action> {
    let destination = d.destination_place(conversion.to)?;
    let source = d.source_place(conversion.from)?;
    compute(move |registers, lanes| {
        destination.write(
            registers,
            lanes,
            &source.read(registers).map(|bits| conversion.apply(bits)),
        );
    })
}

/// The format of a float that is narrower than `f64`.
fn narrow_format(data_type: Type) -> Option<Format> {
    if data_type == Type::F32 { Some(SINGLE) } else { format_of(data_type) }
}

impl Conversion {
    /// A rounding is required exactly where something can be lost.
    fn is_well_formed(self) -> bool {
        let is_float = |ty| matches!(ty, Type::F16 | Type::Bf16 | Type::F32 | Type::F64);
        let (rounds, to_whole) = (self.rounding.is_some(), self.to_whole.is_some());
        match (self.to, self.from) {
            (to, from) if to.is_integer() && from.is_integer() => !rounds && !to_whole,
            (to, from) if to.is_integer() && is_float(from) => !rounds && to_whole,
            (to, from) if is_float(to) && from.is_integer() => rounds && !to_whole,
            (to, from) if is_float(to) && to == from => !rounds,
            (to, from) if is_float(to) && is_float(from) => {
                !to_whole && rounds == (to.bits() <= from.bits())
            }
            _ => false,
        }
    }

    fn apply(self, bits: u64) -> u64 {
        if !self.from.is_integer() {
            return self.convert_float(bits);
        }
        let value = integer_value(bits, self.from);
        if self.to.is_integer() {
            let value = if self.saturates { self.clamp(value) } else { value };
            return integer_value(value as u64, self.to) as u64;
        }
        let nearest = value as f64;
        let excess = value - nearest as i128;
        self.encode_float(match (self.to, self.rounding) {
            (Type::F64, Some(Rounding::Down)) if excess < 0 => nearest.next_down(),
            (Type::F64, Some(Rounding::Up)) if excess > 0 => nearest.next_up(),
            (Type::F64, Some(Rounding::TowardZero)) if excess * value.signum() < 0 => {
                f64::from_bits(nearest.to_bits() - 1)
            }
            (Type::F64, _) => nearest,
            _ => sticky_sum(nearest, excess as f64, Rounding::Nearest),
        })
    }

    fn convert_float(self, bits: u64) -> u64 {
        let x = match narrow_format(self.from) {
            Some(SINGLE) if self.flushes => SINGLE.widen(SINGLE.flush(bits as u32)).into(),
            Some(format) => format.widen(bits as u32).into(),
            None => f64::from_bits(bits),
        };
        let x = self.to_whole.map_or(x, |rounding| rounding.to_integer(x));
        match self.to.is_integer() {
            // A NaN becomes zero, unless either side has 64 bits.
            true if x.is_nan() && (self.to.bits() == 64 || self.from == Type::F64) => {
                integer_value(1 << (self.to.bits() - 1), self.to) as u64
            }
            true => self.clamp(x as i128) as u64,
            false => self.encode_float(x),
        }
    }

    fn encode_float(self, x: f64) -> u64 {
        let x = if self.saturates { saturate(x) } else { x };
        let Some(format) = narrow_format(self.to) else { return x.to_bits() };
        let bits = format.round(x, self.rounding.unwrap_or(Rounding::Nearest));
        u64::from(if self.flushes && format == SINGLE { format.flush(bits) } else { bits })
    }

    fn clamp(self, value: i128) -> i128 {
        let span = 1 << self.to.bits();
        let lowest = if self.to.is_signed() { -span / 2 } else { 0 };
        value.clamp(lowest, lowest + span - 1)
    }
}
