//! Logic, shifts and the instructions that pick bits apart.

use super::decoder::{Decoder, with_integer, with_type};
use crate::Result;
use crate::machine::Action;
use crate::ptx::Type;

pub fn logic(d: &mut Decoder) -> Result<Action> {
    with_type!(d.data_type()?, T => match d.opcode {
        "and" => d.map2(|a: T, b: T| a & b),
        "or" => d.map2(|a: T, b: T| a | b),
        "xor" => d.map2(|a: T, b: T| a ^ b),
        _ => d.map1(|a: T| !a),
    }; Type::Predicate => bool, Type::Bits(16) => u16, Type::Bits(32) => u32, Type::Bits(64) => u64)
}

/// A shift by the width or more is clamped, not wrapped.
pub fn shift(d: &mut Decoder) -> Result<Action> {
    with_integer!(d.data_type()?, T => match d.opcode {
        "shl" => d.map2(T::unbounded_shl),
        _ => d.map2(T::unbounded_shr),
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

pub fn insert_field(d: &mut Decoder) -> Result<Action> {
    with_type!(d.data_type()?, T => d.map4(|field: T, into: T, start: u32, length: u32| {
        let mask = (!T::unbounded_shl(!0, length & 0xff)).unbounded_shl(start & 0xff);
        into & !mask | field.unbounded_shl(start & 0xff) & mask
    }); Type::Bits(32) => u32, Type::Bits(64) => u64)
}

pub fn count_ones(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    d.map1(u32::count_ones)
}
