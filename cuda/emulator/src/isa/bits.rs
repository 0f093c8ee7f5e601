//! Logic, shifts and the instructions that pick bits apart.

use super::decoder::{Decoder, unknown_form, with_integer, with_type};
use crate::Result;
use crate::machine::Action;
use crate::ptx::{Operand, Type};

pub fn logic(d: &mut Decoder) -> Result<Action> {
    with_type!(d.data_type()?, T => match d.opcode {
        "and" => d.map2(|a: T, b: T| a & b),
        "or" => d.map2(|a: T, b: T| a | b),
        "xor" => d.map2(|a: T, b: T| a ^ b),
        "not" => d.map1(|a: T| !a),
        _ => d.map1(|a: T| T::from(a == T::default())),
    }; Type::Predicate => bool, Type::Bits(16) => u16, Type::Bits(32) => u32, Type::Bits(64) => u64)
}

/// A shift by the width or more is clamped, not wrapped.
pub fn shift(d: &mut Decoder) -> Result<Action> {
    with_integer!(d.data_type()?, T => match d.opcode {
        "shl" => d.map2(T::unbounded_shl),
        _ => d.map2(T::unbounded_shr),
    })
}

pub fn funnel_shift(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    let left = d.required(&["l", "r"])? == "l";
    let clamps = d.required(&["clamp", "wrap"])? == "clamp";
    d.map3(move |low: u32, high: u32, count: u32| {
        let count = if clamps { count.min(32) } else { count % 32 };
        let dropped = if left { 32 - count } else { count };
        low.unbounded_shr(dropped) | high.unbounded_shl(32 - dropped)
    })
}

pub fn lookup(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    let Some(&Operand::Integer(table)) = d.peek(4) else { return unknown_form() };
    let outputs: [u32; 8] = std::array::from_fn(|row| (table as u32 >> row & 1).wrapping_neg());
    let choose = |by: u32, zero: u32, one: u32| zero & !by | one & by;
    d.map4(move |a: u32, b: u32, c: u32, _table: u32| {
        let by_c = |row: usize| choose(c, outputs[row], outputs[row + 1]);
        choose(a, choose(b, by_c(0), by_c(2)), choose(b, by_c(4), by_c(6)))
    })
}

pub fn permute(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    d.map3(|a: u32, b: u32, selectors: u32| {
        let pick = |index: u32| {
            let selector = selectors >> (4 * index);
            let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3)) & 0xff;
            (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * index)
        };
        pick(0) | pick(1) | pick(2) | pick(3)
    })
}

pub fn field(d: &mut Decoder) -> Result<Action> {
    let data_type = d.data_type()?;
    if data_type.bits() < 32 {
        return unknown_form();
    }
    with_integer!(data_type, T => {
        let ones = |count: u32| !T::unbounded_shl(!0, count & 0xff);
        match d.opcode {
            "bfe" => d.map3(move |a: T, start: u32, length: u32| {
                // Raising the field to the top and lowering it again extends its sign.
                let unused = T::BITS.saturating_sub(length & 0xff);
                a.unbounded_shr(start & 0xff).unbounded_shl(unused).unbounded_shr(unused)
            }),
            _ => d.map4(move |field: T, into: T, start: u32, length: u32| {
                let mask = ones(length).unbounded_shl(start & 0xff);
                into & !mask | field.unbounded_shl(start & 0xff) & mask
            }),
        }
    })
}

pub fn scan(d: &mut Decoder) -> Result<Action> {
    let data_type = d.data_type()?;
    let signed = data_type.is_signed();
    with_type!(data_type.bits(), T => match d.opcode {
        "popc" => d.map1(T::count_ones),
        "clz" => d.map1(T::leading_zeros),
        "brev" => d.map1(T::reverse_bits),
        _ => {
            let as_shift = d.flag("shiftamt");
            d.map1(move |a: T| match if signed && a.leading_zeros() == 0 { !a } else { a } {
                0 => u32::MAX,
                a if as_shift => a.leading_zeros(),
                a => a.ilog2(),
            })
        }
    }; 32 => u32, 64 => u64)
}
