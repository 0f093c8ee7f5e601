//! Comparisons and selections.

use std::num::FpCategory;

use super::decoder::{Decoder, Shareable, compute, unknown_form, with_integer, with_type};
use super::float::flush_if;
use super::narrow_float::format_of;
use super::rounding::{BRAIN, HALF};
use crate::Result;
use crate::machine::{Action, Lane, Predicate, Registers};
use crate::ptx::Type;

/// The outcomes for which a comparison holds.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn named(name: &str) -> Option<Self> {
        let unordered = name.ends_with('u') || name == "nan";
        let (less, equal, greater) = match name {
            "eq" | "equ" => (false, true, false),
            "ne" | "neu" => (true, false, true),
            "lt" | "ltu" | "lo" => (true, false, false),
            "le" | "leu" | "ls" => (true, true, false),
            "gt" | "gtu" | "hi" => (false, false, true),
            "ge" | "geu" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        (less & self.less)
            | (equal & self.equal)
            | (greater & self.greater)
            | (!(less | equal | greater) & self.unordered)
    }
}

pub fn set(d: &mut Decoder) -> Result<Action> {
    let Some(relation) = d.modifier(Relation::named) else { return unknown_form() };
    let result = if d.opcode == "set" { d.data_type()? } else { Type::Predicate };
    let compared = d.data_type()?;
    let flushes = d.flag("ftz");
    let Some(format) = format_of(compared) else {
        return match compared {
            Type::F32 => finish(d, result, move |a, b| {
                relation.holds(flush_if(flushes, a), flush_if(flushes, b))
            }),
            Type::F64 => finish(d, result, move |a: f64, b| relation.holds(a, b)),
            _ => {
                with_integer!(compared, T => finish(d, result, move |a: T, b| relation.holds(a, b)))
            }
        };
    };
    if format == BRAIN {
        d.needs_target(90)?;
    }
    let widen = move |bits: u32| format.widen(if flushes { format.flush(bits) } else { bits });
    let holds = move |a: u16, b: u16| relation.holds(widen(a.into()), widen(b.into()));
    if compared.bits() == 16 {
        return finish(d, result, holds);
    }
    let halves = move |a: u32, b: u32| [0, 16].map(|at| holds((a >> at) as u16, (b >> at) as u16));
    if result != Type::Predicate {
        let truth = truth(result)? & 0xffff;
        return d.map2(move |a, b| {
            let [low, high] = halves(a, b).map(|holds| u32::from(holds) * truth);
            low | high << 16
        });
    }
    let (low, Some(high)) = d.destination_pair(result)? else { return unknown_form() };
    let (a, b) = (d.source(compared)?, d.source(compared)?);
    compute(move |registers, lanes| {
        let (a, b) = (registers.read(a), registers.read(b));
        registers.write(low, lanes, |lane| halves(a[lane], b[lane])[0]);
        registers.write(high, lanes, |lane| halves(a[lane], b[lane])[1]);
    })
}

/// What a comparison that holds writes.
fn truth(result: Type) -> Result<u32> {
    Ok(match result {
        Type::Predicate => 1,
        Type::F32 => 1f32.to_bits(),
        Type::Signed(16 | 32) | Type::Unsigned(16 | 32) => u32::MAX,
        _ if format_of(result) == Some(HALF) => 0x3c00,
        _ => return unknown_form(),
    })
}

/// Combines the comparison with a predicate, if one is given, and writes it and its opposite.
fn finish<T: Lane>(
    d: &mut Decoder,
    result: Type,
    compare: impl Fn(T, T) -> bool + Shareable,
) -> Result<Action> {
    let truth = truth(result)?;
    let (destination, opposite) = d.destination_pair(result)?;
    let (a, b) = (d.source(T::TYPE)?, d.source(T::TYPE)?);
    let combination = combination(d)?;
    let plain = combination.is_none() && opposite.is_none();
    compute(move |registers, lanes| {
        let [outcomes, _] = {
            let (a, b) = (registers.reader(a), registers.reader(b));
            Registers::evaluate(|lane| u32::from(compare(a(lane), b(lane))) * truth)
        };
        if plain {
            return registers.set_row(destination, lanes, &outcomes);
        }
        let holds = (0..32).fold(0, |holds, lane| holds | u32::from(outcomes[lane] != 0) << lane);
        let [holds, fails] = [holds, !holds].map(|outcome| match combination {
            Some((combine, other)) => combine(outcome, registers.lanes_where(other)),
            None => outcome,
        });
        for (row, outcome) in [(Some(destination), holds), (opposite, fails)] {
            if let Some(row) = row {
                spread(registers, row, lanes, outcome, truth);
            }
        }
    })
}

fn spread(registers: &mut Registers, row: usize, lanes: u32, outcome: u32, truth: u32) {
    registers.write(row, lanes, |lane| (outcome >> lane & 1) * truth);
}

type Combine = fn(u32, u32) -> u32;

fn combination(d: &mut Decoder) -> Result<Option<(Combine, Predicate)>> {
    let combine: Combine = match d.one_of(&["and", "or", "xor"]) {
        Some("and") => |a, b| a & b,
        Some("or") => |a, b| a | b,
        Some(_) => |a, b| a ^ b,
        None => return Ok(None),
    };
    Ok(Some((combine, d.predicate()?)))
}

pub fn select(d: &mut Decoder) -> Result<Action> {
    let opcode = d.opcode;
    with_type!(d.data_type()?.bits(), T => match opcode {
        "selp" => d.map3(|a: T, b: T, first: bool| if first { a } else { b }),
        _ if d.required(&["s32", "f32"])? == "s32" => {
            d.map3(|a: T, b: T, c: i32| if c >= 0 { a } else { b })
        }
        _ => {
            let flushes = d.flag("ftz");
            d.map3(move |a: T, b: T, c: f32| if flush_if(flushes, c) >= 0.0 { a } else { b })
        }
    }; 16 => u16, 32 => u32, 64 => u64)
}

pub fn test(d: &mut Decoder) -> Result<Action> {
    use FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};
    let Some(accepted) = d.modifier(|name| match name {
        "finite" => Some(&[Zero, Subnormal, Normal][..]),
        "infinite" => Some(&[Infinite]),
        "number" => Some(&[Zero, Subnormal, Normal, Infinite]),
        "notanumber" => Some(&[Nan]),
        "normal" => Some(&[Zero, Normal]),
        "subnormal" => Some(&[Subnormal]),
        _ => None,
    }) else {
        return unknown_form();
    };
    with_type!(d.data_type()?, T => d.map1(move |a: T| accepted.contains(&a.classify()));
        Type::F32 => f32, Type::F64 => f64)
}
