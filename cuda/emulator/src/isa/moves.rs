//! `mov`, which also packs and unpacks, and `cvta`.

use super::decoder::{Decoder, compute, unknown_form, with_type};
use crate::Result;
use crate::machine::{Action, LANES};
use crate::ptx::{Operand, Type};

pub fn mov(d: &mut Decoder) -> Result<Action> {
    let data_type = d.data_type()?;
    match (d.peek(0), d.peek(1)) {
        (Some(Operand::Vector(parts)), _) if parts.len() > 1 => unpack(d, data_type, parts.len()),
        (_, Some(Operand::Vector(parts))) => pack(d, data_type, parts.len()),
        // This reads a literal at its own precision, and keeps a NaN's bits.
        _ if data_type == Type::F32 => d.map1(f32::to_bits),
        _ => with_type!(data_type.bits(), T => d.map1(|a: T| a);
            1 => bool, 16 => u16, 32 => u32, 64 => u64),
    }
}

fn part_of(whole: Type, parts: usize) -> Result<Type> {
    match (whole, parts) {
        (Type::Bits(16), 1 | 2) | (Type::Bits(32 | 64), 1 | 2 | 4) => {
            Ok(Type::Bits(whole.bits() / parts as u32))
        }
        _ => unknown_form(),
    }
}

fn pack(d: &mut Decoder, whole: Type, count: usize) -> Result<Action> {
    let part = part_of(whole, count)?;
    let destination = d.destination_place(whole)?;
    if part.bits() == 64 {
        return unknown_form();
    }
    let sources = d.sources(count, part)?;
    let mask = u32::MAX >> (32 - part.bits());
    compute(move |registers, lanes| {
        let mut packed = [0; LANES];
        for (index, &source) in (0..).zip(&sources) {
            for (packed, word) in packed.iter_mut().zip(registers.row(source)) {
                *packed |= u64::from(word & mask) << (index * part.bits());
            }
        }
        destination.write(registers, lanes, &packed);
    })
}

fn unpack(d: &mut Decoder, whole: Type, count: usize) -> Result<Action> {
    let part = part_of(whole, count)?;
    let destinations = d.destinations(count, part)?;
    let source = d.source_place(whole)?;
    compute(move |registers, lanes| {
        let packed = source.read(registers);
        for (index, destination) in (0..).zip(&destinations) {
            let shift = index * part.bits();
            registers.write(destination.row, lanes, |lane| (packed[lane] >> shift) as u32);
        }
    })
}

/// A global address is the same as its generic one.
pub fn to_global_address(d: &mut Decoder) -> Result<Action> {
    d.all(&["to", "global", "u64"])?;
    d.map1(|address: u64| address)
}
