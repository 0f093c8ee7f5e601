//! Loads and stores. Cache hints are ignored, but for that of the read-only cache.

use super::decoder::{Decoder, compute, effect, unknown_form};
use super::operands::{Address, Place};
use crate::Result;
use crate::machine::{Access, Action, LANES, Row};
use crate::ptx::{Space, Type};

/// What one access moves, as up to four words for each lane.
type Words = [Row; 4];

macro_rules! with_size {
    ($size:expr, $function:ident($($argument:expr),*)) => {
        match $size {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            8 => $function::<8>($($argument),*),
            16 => $function::<16>($($argument),*),
            _ => unknown_form(),
        }
    };
}

pub fn load(d: &mut Decoder) -> Result<Action> {
    let (space, element, count) = form(d)?;
    let hint = if space == Space::Global { d.one_of(&["nc", "cg", "cs"]) } else { None };
    let access = if hint == Some("nc") { Access::ReadNonCoherent } else { Access::Read };
    let destinations = d.destinations(count, element)?;
    let address = d.address(space)?;
    with_size!(element.bytes() * count, gather(space, access, address, element, destinations))
}

pub fn store(d: &mut Decoder) -> Result<Action> {
    let (space, element, count) = form(d)?;
    if space == Space::Param {
        return unknown_form();
    }
    let address = d.address(space)?;
    let sources = d.sources(count, element)?;
    with_size!(element.bytes() * count, scatter(space, address, element, sources))
}

fn form(d: &mut Decoder) -> Result<(Space, Type, usize)> {
    let count = match d.one_of(&["v2", "v4"]) {
        Some("v2") => 2,
        Some(_) => 4,
        None => 1,
    };
    match d.data_type()? {
        Type::Predicate | Type::F16 | Type::Bf16 => unknown_form(),
        element => Ok((d.space()?, element, count)),
    }
}

fn gather<const SIZE: usize>(
    space: Space,
    access: Access,
    address: Address,
    element: Type,
    destinations: Vec<Place>,
) -> Result<Action> {
    let (bits, signed) = (element.bits() as usize, element.is_signed());
    effect(move |registers, spaces, lanes| {
        let mut words: Words = [[0; LANES]; 4];
        let addresses = address.read(registers);
        spaces.access::<SIZE>(space, access, &addresses, lanes, |lane, bytes| {
            for (row, bytes) in words.iter_mut().zip(bytes.chunks(4)) {
                let mut word = [0; 4];
                word[..bytes.len()].copy_from_slice(bytes);
                row[lane] = u32::from_le_bytes(word);
            }
        })?;
        for (index, destination) in destinations.iter().enumerate() {
            let (word, shift) = (index * bits / 32, index * bits % 32);
            let mut low = words[word];
            if bits < 32 {
                for value in &mut low {
                    let at_top = *value << (32 - bits - shift);
                    *value = match signed {
                        true => (at_top as i32 >> (32 - bits)) as u32,
                        false => at_top >> (32 - bits),
                    };
                }
            }
            registers.set_row(destination.row, lanes, &low);
            if bits == 64 {
                registers.set_row(destination.row + 1, lanes, &words[word + 1]);
            } else if destination.wide {
                let extension = |lane: usize| if signed { low[lane] as i32 >> 31 } else { 0 };
                registers.write(destination.row + 1, lanes, extension);
            }
        }
        Ok(())
    })
}

fn scatter<const SIZE: usize>(
    space: Space,
    address: Address,
    element: Type,
    sources: Vec<usize>,
) -> Result<Action> {
    // A 64-bit element is two rows of 32.
    let height = element.bytes().div_ceil(4);
    let rows: Vec<usize> = sources.into_iter().flat_map(|row| row..row + height).collect();
    let bits = element.bits().min(32) as usize;
    effect(move |registers, spaces, lanes| {
        let mut words: Words = [[0; LANES]; 4];
        for (index, &row) in rows.iter().enumerate() {
            for (word, value) in words[index * bits / 32].iter_mut().zip(registers.row(row)) {
                *word |= (value & u32::MAX >> (32 - bits)) << (index * bits % 32);
            }
        }
        let addresses = address.read(registers);
        spaces.access::<SIZE>(space, Access::Write, &addresses, lanes, |lane, bytes| {
            for (row, bytes) in words.iter().zip(bytes.chunks_mut(4)) {
                bytes.copy_from_slice(&row[lane].to_le_bytes()[..bytes.len()]);
            }
        })
    })
}

/// A prefetch of a bad address does not fault.
pub fn prefetch(d: &mut Decoder) -> Result<Action> {
    d.all(&["global", "L2"])?;
    d.address(Space::Global)?;
    compute(|_, _| {})
}
