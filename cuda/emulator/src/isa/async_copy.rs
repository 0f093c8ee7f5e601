//! `cp.async`. The destination holds poison until the lane waits for the copy.

use super::decoder::{Decoder, effect, unknown_form};
use super::load_store::{cache_policy, prefetch_size};
use crate::Result;
use crate::error::ensure;
use crate::machine::{Access, Action, AsyncCopy, POISON_BYTE, Spaces, each_lane};
use crate::ptx::{Space, Type};

pub fn decode(d: &mut Decoder) -> Result<Action> {
    d.required(&["async"])?;
    d.needs_target(80)?;
    match d.required(&["ca", "cg", "commit_group", "wait_group", "wait_all"])? {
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
        level => start(d, level),
    }
}

fn start(d: &mut Decoder, level: &str) -> Result<Action> {
    let spaces = (d.space(), d.space());
    prefetch_size(d)?;
    let (destination, source) = (d.address(Space::Shared)?, d.address(Space::Global)?);
    let size = d.immediate()? as usize;
    if spaces != (Space::Shared, Space::Global) || !matches!((level, size), ("ca", 4 | 8) | (_, 16))
    {
        return unknown_form();
    }
    let has_source_size = d.peek(d.modifiers.contains(&"L2::cache_hint").into()).is_some();
    let source_size = match has_source_size {
        true => d.source(Type::Unsigned(32))?,
        false => d.operands.constant(size as u64, false),
    };
    cache_policy(d)?;
    effect(move |registers, spaces, lanes| {
        let (destinations, sources) = (destination.read(registers), source.read(registers));
        for lane in each_lane(lanes) {
            let read = registers.row(source_size)[lane] as usize;
            ensure!(read <= size, IllegalInstruction, "lane {lane}: reads {read} of {size} bytes");
            let (address, mut bytes) = (destinations[lane], [0; 16]);
            if read > 0 {
                let source = spaces.access_lane(
                    Space::Global,
                    Access::Read,
                    lane,
                    sources[lane],
                    read,
                    size,
                )?;
                bytes[..read].copy_from_slice(source);
            }
            spaces
                .access_lane(Space::Shared, Access::Write, lane, address, size, size)?
                .fill(POISON_BYTE);
            spaces.copies_in_flight().push(AsyncCopy { lane, age: 0, address, size, bytes });
        }
        Ok(())
    })
}

fn land(spaces: &mut Spaces, lanes: u32, is_due: impl Fn(u64) -> bool) -> Result {
    let due = |copy: &mut AsyncCopy| lanes >> copy.lane & 1 != 0 && is_due(copy.age);
    let landing: Vec<AsyncCopy> = spaces.copies_in_flight().extract_if(.., due).collect();
    for AsyncCopy { lane, address, size, bytes, .. } in landing {
        let destination =
            spaces.access_lane(Space::Shared, Access::Write, lane, address, size, size)?;
        destination.copy_from_slice(&bytes[..size]);
    }
    Ok(())
}
