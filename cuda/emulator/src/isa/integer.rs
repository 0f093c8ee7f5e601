//! Integer arithmetic.

use super::decoder::{Decoder, compute, integer_value, unknown_form, with_integer, with_type};
use crate::Result;
use crate::machine::{Action, Lane};
use crate::ptx::Type;

pub fn arithmetic(d: &mut Decoder, data_type: Type) -> Result<Action> {
    let sets_carry = d.flag("cc");
    if sets_carry || matches!(d.opcode, "addc" | "subc" | "madc") {
        return with_carry(d, data_type, sets_carry);
    }
    match (d.opcode, data_type) {
        ("add", Type::Signed(32)) if d.flag("sat") => d.map2(i32::saturating_add),
        ("sub", Type::Signed(32)) if d.flag("sat") => d.map2(i32::saturating_sub),
        ("mul" | "mad", _) => multiply(d, data_type),
        ("mul24" | "mad24", Type::Signed(32) | Type::Unsigned(32)) => multiply_24(d, data_type),
        ("abs" | "neg", _) => with_type!(data_type, T => match d.opcode {
            "abs" => d.map1(T::wrapping_abs),
            _ => d.map1(T::wrapping_neg),
        }; Type::Signed(16) => i16, Type::Signed(32) => i32, Type::Signed(64) => i64),
        (opcode, _) => with_integer!(data_type, T => match opcode {
            "add" => d.map2(T::wrapping_add),
            "sub" => d.map2(T::wrapping_sub),
            "min" => d.map2(T::min),
            "max" => d.map2(T::max),
            // Dividing by zero does not fault on a GPU.
            "div" => d.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }),
            "rem" => d.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }),
            "sad" => d.map3(|a: T, b: T, c: T| a.max(b).wrapping_sub(a.min(b)).wrapping_add(c)),
            _ => unknown_form(),
        }),
    }
}

/// `mul`, or `mad`, which adds a third operand of the product's type.
fn product<T: Lane, P: Lane>(
    d: &mut Decoder,
    multiply: impl Fn(T, T) -> P + Send + Sync + 'static,
) -> Result<Action> {
    if d.opcode.starts_with("mul") {
        return d.map2(multiply);
    }
    d.map3(move |a, b, c: P| {
        P::from_register(multiply(a, b).to_register().wrapping_add(c.to_register()))
    })
}

fn multiply(d: &mut Decoder, data_type: Type) -> Result<Action> {
    match (d.required(&["lo", "hi", "wide"])?, data_type) {
        ("lo", _) => with_integer!(data_type, T => product(d, T::wrapping_mul)),
        ("hi", _) => with_integer!(data_type, T => product(d, |a: T, b: T| {
            (i128::from(a).wrapping_mul(b.into()) >> T::BITS) as T
        })),
        (_, Type::Unsigned(16)) => product(d, |a: u16, b: u16| u32::from(a) * u32::from(b)),
        (_, Type::Signed(16)) => product(d, |a: i16, b: i16| i32::from(a) * i32::from(b)),
        (_, Type::Unsigned(32)) => product(d, |a: u32, b: u32| u64::from(a) * u64::from(b)),
        (_, Type::Signed(32)) => product(d, |a: i32, b: i32| i64::from(a) * i64::from(b)),
        _ => unknown_form(),
    }
}

fn multiply_24(d: &mut Decoder, data_type: Type) -> Result<Action> {
    let shift = if d.required(&["lo", "hi"])? == "hi" { 16 } else { 0 };
    let factor = if data_type.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) };
    product(d, move |a: u32, b: u32| {
        ((integer_value(a.into(), factor) * integer_value(b.into(), factor)) >> shift) as u32
    })
}

/// The extended-precision forms, which pass a carry or a borrow to one another.
fn with_carry(d: &mut Decoder, data_type: Type, sets_carry: bool) -> Result<Action> {
    let bits = data_type.bits();
    let operation = d.opcode.trim_end_matches('c');
    if bits < 32 || !matches!(operation, "add" | "sub" | "mad") {
        return unknown_form();
    }
    let takes_carry = operation != d.opcode;
    let subtracts = operation == "sub";
    let destination = d.destination_place(data_type)?;
    let a = d.source_place(data_type)?;
    let factor = match operation {
        "mad" => Some((d.source_place(data_type)?, d.required(&["lo", "hi"])? == "hi")),
        _ => None,
    };
    let b = d.source_place(data_type)?;
    let carry = d.operands.carry;
    compute(move |registers, lanes| {
        let mut a = a.read(registers);
        if let Some((factor, high)) = factor {
            for (a, factor) in a.iter_mut().zip(factor.read(registers)) {
                let [x, y] = [*a, factor].map(|value| integer_value(value, data_type));
                *a = (x.wrapping_mul(y) >> if high { bits } else { 0 }) as u64;
            }
        }
        let (b, carried) = (b.read(registers), registers.read::<bool>(carry));
        let sums: [i128; 32] = std::array::from_fn(|lane| {
            let [a, b] = [a[lane], b[lane]].map(|value| integer_value(value, Type::Bits(bits)));
            let b = b + i128::from(takes_carry && carried[lane]);
            if subtracts { a - b } else { a + b }
        });
        destination.write(registers, lanes, &sums.map(|sum| sum as u64));
        if sets_carry {
            registers.write(carry, lanes, |lane| sums[lane] >> bits != 0);
        }
    })
}

/// Element `index` of a word of `BITS`-bit elements.
#[inline(always)]
pub fn element<const BITS: u32>(word: u32, index: u32, signed: bool) -> i32 {
    let at_top = word << (32 - BITS * (index + 1));
    if signed { at_top as i32 >> (32 - BITS) } else { (at_top >> (32 - BITS)) as i32 }
}

pub fn dot_product(d: &mut Decoder) -> Result<Action> {
    let a_signed = d.required(&["s32", "u32"])? == "s32";
    let b_signed = d.required(&["s32", "u32"])? == "s32";
    if d.opcode == "dp4a" {
        return d.map3(move |a: u32, b: u32, c: i32| {
            let term = |i| element::<8>(a, i, a_signed) * element::<8>(b, i, b_signed);
            c.wrapping_add(term(0) + term(1) + term(2) + term(3))
        });
    }
    let first = if d.required(&["lo", "hi"])? == "hi" { 2 } else { 0 };
    d.map3(move |a: u32, b: u32, c: i32| {
        let term = |i| element::<16>(a, i, a_signed) * element::<8>(b, first + i, b_signed);
        c.wrapping_add(term(0) + term(1))
    })
}
