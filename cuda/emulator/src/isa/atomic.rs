//! Atomics on integers. Those on floats are left out: their results would repeat here and not on
//! a GPU.

use super::decoder::{Decoder, effect, integer_value, unknown_form};
use crate::Result;
use crate::error::ensure;
use crate::machine::{Access, Action, LANES, each_lane};
use crate::ptx::{Space, Type};

/// From the old value and the operands to the new value.
type Update = fn(i128, i128, i128) -> i128;

pub fn atomic(d: &mut Decoder) -> Result<Action> {
    d.one_of(&["relaxed", "acquire", "release", "acq_rel"]);
    d.one_of(&["cta", "gpu", "sys"]);
    let (space, data_type) = (d.space(), d.data_type()?);
    ensure!(
        matches!(data_type, Type::Bits(32 | 64) | Type::Signed(32 | 64) | Type::Unsigned(32 | 64)),
        InvalidPtx,
        "only atomics on 32-bit and 64-bit integers are emulated"
    );
    if !matches!(space, Space::Generic | Space::Global | Space::Shared) {
        return unknown_form();
    }
    let operation =
        d.required(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"])?;
    let update: Update = match operation {
        "add" => |old, b, _| old + b,
        "min" => |old, b, _| old.min(b),
        "max" => |old, b, _| old.max(b),
        "and" => |old, b, _| old & b,
        "or" => |old, b, _| old | b,
        "xor" => |old, b, _| old ^ b,
        "inc" => |old, b, _| if old >= b { 0 } else { old + 1 },
        "dec" => |old, b, _| if old == 0 || old > b { b } else { old - 1 },
        "exch" => |_, b, _| b,
        _ => |old, b, c| if old == b { c } else { old },
    };
    let destination = if d.opcode == "atom" { Some(d.destination_place(data_type)?) } else { None };
    let address = d.address(space)?;
    let b = d.source_place(data_type)?;
    let c = if operation == "cas" { d.source_place(data_type)? } else { b };
    let size = data_type.bytes();
    effect(move |registers, spaces, lanes| {
        let (addresses, b, c) = (address.read(registers), b.read(registers), c.read(registers));
        let mut olds = [0; LANES];
        for lane in each_lane(lanes) {
            let bytes =
                spaces.access_lane(space, Access::Atomic, lane, addresses[lane], size, size)?;
            let mut old = [0; 8];
            old[..size].copy_from_slice(bytes);
            olds[lane] = u64::from_le_bytes(old);
            let [old, b, c] = [olds[lane], b[lane], c[lane]].map(|x| integer_value(x, data_type));
            bytes.copy_from_slice(&update(old, b, c).to_le_bytes()[..size]);
        }
        if let Some(destination) = destination {
            destination.write(registers, lanes, &olds);
        }
        Ok(())
    })
}
