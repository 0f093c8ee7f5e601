//! Instructions that pass values between the lanes of a warp.

use super::decoder::{Decoder, compute};
use crate::Result;
use crate::machine::{Action, LANES, POISON_WORD, each_lane};
use crate::ptx::Type;

const WORD: Type = Type::Bits(32);

/// Reads the member mask, which is the last operand.
pub fn members(d: &mut Decoder) -> Result<usize> {
    d.required(&["sync"])?;
    let row = d.source(WORD)?;
    d.members = Some(row);
    Ok(row)
}

pub fn shuffle(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    // Each mode gives the lane to read from this one, the operand and the segment's mask.
    match d.required(&["up", "down", "bfly", "idx"])? {
        "up" => shuffle_by(d, true, |lane, b, _| lane - b),
        "down" => shuffle_by(d, false, |lane, b, _| lane + b),
        "bfly" => shuffle_by(d, false, |lane, b, _| lane ^ b),
        _ => shuffle_by(d, false, |lane, b, segment| lane & segment | b & !segment),
    }
}

fn shuffle_by(
    d: &mut Decoder,
    bounded_below: bool,
    wanted: impl Fn(i32, i32, i32) -> i32 + Send + Sync + 'static,
) -> Result<Action> {
    let (destination, in_range) = d.destination_pair(WORD)?;
    let (a, b, c) = (d.source(WORD)?, d.source(WORD)?, d.source(WORD)?);
    let members = members(d)?;
    compute(move |registers, lanes| {
        let [a, b, c, members] = [a, b, c, members].map(|row| registers.row(row));
        let [mut values, mut found] = [[0; LANES]; 2];
        for lane in 0..LANES {
            let (own, clamp, segment) =
                (lane as i32, c[lane] as i32 & 31, c[lane] as i32 >> 8 & 31);
            let bound = own & segment | clamp & !segment;
            let source = wanted(own, b[lane] as i32 & 31, segment);
            let inside = if bounded_below { source >= bound } else { source <= bound };
            let source = if inside { source } else { own } as usize % LANES;
            // What a lane outside the mask gives is undefined.
            values[lane] = if members[lane] >> source & 1 != 0 { a[source] } else { POISON_WORD };
            found[lane] = inside.into();
        }
        registers.set_row(destination, lanes, &values);
        if let Some(in_range) = in_range {
            registers.set_row(in_range, lanes, &found);
        }
    })
}

pub fn vote(d: &mut Decoder) -> Result<Action> {
    let mode = d.required(&["ballot", "all", "any", "uni"])?;
    let result = if mode == "ballot" { WORD } else { Type::Predicate };
    d.required(&[if mode == "ballot" { "b32" } else { "pred" }])?;
    let outcome: fn(u32, u32) -> u32 = match mode {
        "ballot" => |votes, _| votes,
        "all" => |votes, members| (votes == members).into(),
        "any" => |votes, _| (votes != 0).into(),
        _ => |votes, members| (votes == 0 || votes == members).into(),
    };
    let (destination, vote) = (d.destination(result)?, d.predicate()?);
    let members = members(d)?;
    compute(move |registers, lanes| {
        let (votes, members) = (registers.lanes_where(vote), *registers.row(members));
        registers.write(destination, lanes, |lane| outcome(votes & members[lane], members[lane]));
    })
}

pub fn reduce(d: &mut Decoder) -> Result<Action> {
    d.needs_target(80)?;
    let operation = d.required(&["add", "min", "max", "and", "or", "xor"])?;
    let is_logic = matches!(operation, "and" | "or" | "xor");
    let signed = d.required(if is_logic { &["b32"] } else { &["s32", "u32"] })? == "s32";
    let combine: fn(u32, u32) -> u32 = match operation {
        "add" => u32::wrapping_add,
        "min" if signed => |a, b| (a as i32).min(b as i32) as u32,
        "max" if signed => |a, b| (a as i32).max(b as i32) as u32,
        "min" => u32::min,
        "max" => u32::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let (destination, source) = (d.destination(WORD)?, d.source(WORD)?);
    let members = members(d)?;
    compute(move |registers, lanes| {
        let (values, members) = (*registers.row(source), *registers.row(members));
        let mut remaining = lanes;
        while let Some(first) = each_lane(remaining).next() {
            let group = members[first];
            let total = each_lane(group).map(|lane| values[lane]).reduce(combine);
            registers.set_row(destination, group, &[total.unwrap_or(POISON_WORD); LANES]);
            remaining &= !group;
        }
    })
}

pub fn active_mask(d: &mut Decoder) -> Result<Action> {
    d.required(&["b32"])?;
    let destination = d.destination(WORD)?;
    compute(move |registers, lanes| registers.set_row(destination, lanes, &[lanes; LANES]))
}
