//! Instructions that pass values between the lanes of a warp.

use super::decoder::{Decoder, compute};
use crate::Result;
use crate::machine::{Action, LANES, POISON_WORD};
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
    match d.required(&["bfly", "idx"])? {
        "bfly" => shuffle_by(d, |lane, b, _| lane ^ b),
        _ => shuffle_by(d, |lane, b, segment| lane & segment | b & !segment),
    }
}

fn shuffle_by(
    d: &mut Decoder,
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
            let inside = source <= bound;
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

pub fn ballot(d: &mut Decoder) -> Result<Action> {
    d.all(&["ballot", "b32"])?;
    let (destination, vote) = (d.destination(WORD)?, d.predicate()?);
    let members = members(d)?;
    compute(move |registers, lanes| {
        let (votes, members) = (registers.lanes_where(vote), *registers.row(members));
        registers.write(destination, lanes, |lane| votes & members[lane]);
    })
}
