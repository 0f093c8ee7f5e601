//! `cp.async`. The destination holds poison until the lane waits for the copy.

use super::decoder::{Decoder, effect, unknown_form};
use crate::Result;
use crate::machine::{Access, Action, AsyncCopy, POISON_BYTE, Spaces, each_lane};
use crate::ptx::Space;

const SIZE: usize = 16;

pub fn decode(d: &mut Decoder) -> Result<Action> {
    d.required(&["async"])?;
    d.needs_target(80)?;
    match d.required(&["cg", "commit_group", "wait_group", "wait_all"])? {
        "commit_group" => effect(|_, spaces, lanes| {
            for copy in spaces.copies_in_flight() {
                copy.age += u64::from(lanes >> copy.lane & 1);
            }
            Ok(())
        }),
        "wait_group" => {
            let still_pending = d.immediate()?;
            effect(move |_, spaces, lanes| land(spaces, lanes, |age| age > still_pending))
        }
        "wait_all" => effect(|_, spaces, lanes| land(spaces, lanes, |_| true)),
        _ => start(d),
    }
}

fn start(d: &mut Decoder) -> Result<Action> {
    let spaces = (d.space()?, d.space()?);
    let (destination, source) = (d.address(Space::Shared)?, d.address(Space::Global)?);
    if spaces != (Space::Shared, Space::Global) || d.immediate()? != SIZE as u64 {
        return unknown_form();
    }
    effect(move |registers, spaces, lanes| {
        let (destinations, sources) = (destination.read(registers), source.read(registers));
        for lane in each_lane(lanes) {
            let (address, mut bytes) = (destinations[lane], [0; SIZE]);
            bytes.copy_from_slice(spaces.access_lane(
                Space::Global,
                Access::Read,
                lane,
                sources[lane],
                SIZE,
            )?);
            spaces
                .access_lane(Space::Shared, Access::Write, lane, address, SIZE)?
                .fill(POISON_BYTE);
            spaces.copies_in_flight().push(AsyncCopy { lane, age: 0, address, bytes });
        }
        Ok(())
    })
}

fn land(spaces: &mut Spaces, lanes: u32, is_due: impl Fn(u64) -> bool) -> Result {
    let due = |copy: &mut AsyncCopy| lanes >> copy.lane & 1 != 0 && is_due(copy.age);
    let landing: Vec<AsyncCopy> = spaces.copies_in_flight().extract_if(.., due).collect();
    for AsyncCopy { lane, address, bytes, .. } in landing {
        let destination = spaces.access_lane(Space::Shared, Access::Write, lane, address, SIZE)?;
        destination.copy_from_slice(&bytes);
    }
    Ok(())
}
