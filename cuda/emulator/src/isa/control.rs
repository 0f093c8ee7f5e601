//! Branches, barriers, fences and the end of a thread.

use super::collective::members;
use super::decoder::{Decoder, compute, effect, unknown_form};
use crate::Result;
use crate::error::{bail, ensure};
use crate::machine::{Action, Reduction};
use crate::ptx::{Label, Operand, Type};

pub fn branch(d: &mut Decoder) -> Result<Action> {
    // nvcc marks every unconditional jump `.uni`, also where a warp has parted.
    d.flag("uni");
    let index = match d.opcode {
        "brx" => Some(d.required(&["idx"]).and_then(|_| d.source(Type::Unsigned(32)))?),
        _ => None,
    };
    let &Operand::Name(name, 0) = d.operand()? else { return unknown_form() };
    let label = |name| d.operands.entry.label(d.scope, name);
    let target = |name| match label(name) {
        Some(&Label::Statement(target)) => Ok(target),
        _ => bail!(InvalidPtx, "unknown label `{name}`"),
    };
    match (index, label(name)) {
        (None, _) => Ok(Action::Branch(target(name)?)),
        (Some(index), Some(Label::BranchTargets(names))) => {
            let targets = names.iter().map(|name| target(name)).collect::<Result<_>>()?;
            Ok(Action::IndexedBranch { index, targets })
        }
        _ => bail!(InvalidPtx, "unknown list of targets `{name}`"),
    }
}

pub fn barrier(d: &mut Decoder) -> Result<Action> {
    if d.flag("warp") {
        members(d)?;
        return effect(|_, spaces, _| {
            spaces.races.synchronise_warp();
            Ok(())
        });
    }
    d.flag("cta");
    d.flag("aligned");
    if d.required(&["sync", "red"])? == "sync" {
        d.immediate()?;
        ensure!(!d.has_operand(), InvalidPtx, "barriers for part of a block are not emulated");
        return Ok(Action::Barrier(None));
    }
    let result: fn(u32, u32) -> u32 = match d.required(&["popc", "and", "or"])? {
        "popc" => |votes, _| votes,
        "and" => |votes, threads| (votes == threads).into(),
        _ => |votes, _| (votes > 0).into(),
    };
    let data_type = d.data_type()?;
    let destination = d.destination(data_type)?;
    d.immediate()?;
    Ok(Action::Barrier(Some(Reduction { destination, vote: d.predicate()?, result })))
}

/// Every write is visible at once here.
pub fn fence(d: &mut Decoder) -> Result<Action> {
    if d.opcode == "fence" {
        d.one_of(&["sc", "acq_rel"]);
    }
    d.required(&["cta", if d.opcode == "fence" { "gpu" } else { "gl" }, "sys"])?;
    compute(|_, _| {})
}

pub fn end(d: &mut Decoder) -> Result<Action> {
    match d.opcode {
        "trap" => effect(|_, _, lanes| bail!(LaunchFailed, "lanes {lanes:#010x} trapped")),
        _ => Ok(Action::Exit),
    }
}
