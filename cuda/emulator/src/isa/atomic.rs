//! The one atomic, with which blocks count themselves.

use super::decoder::{Decoder, effect};
use crate::Result;
use crate::machine::{Access, Action, LANES, each_lane};
use crate::ptx::{Space, Type};

/// Adds 1, or goes back to 0 from the limit.
pub fn increment(d: &mut Decoder) -> Result<Action> {
    d.all(&["global", "inc", "u32"])?;
    let destination = d.destination(Type::Unsigned(32))?;
    let (address, limits) = (d.address(Space::Global)?, d.source(Type::Unsigned(32))?);
    effect(move |registers, spaces, lanes| {
        let (addresses, mut olds) = (address.read(registers), [0; LANES]);
        for lane in each_lane(lanes) {
            let bytes =
                spaces.access_lane(Space::Global, Access::Write, lane, addresses[lane], 4)?;
            let old = u32::from_le_bytes(std::array::from_fn(|index| bytes[index]));
            let new = if old >= registers.row(limits)[lane] { 0 } else { old + 1 };
            bytes.copy_from_slice(&new.to_le_bytes());
            olds[lane] = old;
        }
        registers.set_row(destination, lanes, &olds);
        Ok(())
    })
}
