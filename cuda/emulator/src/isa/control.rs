//! Branches, barriers, fences and the waits between launches.

use super::collective::members;
use super::decoder::{Decoder, compute, effect, unknown_form};
use crate::Result;
use crate::error::{bail, ensure};
use crate::machine::{Action, Reduction};
use crate::ptx::{Operand, Type};

pub fn branch(d: &mut Decoder) -> Result<Action> {
    // nvcc marks every unconditional jump `.uni`, also where a warp has parted.
    d.flag("uni");
    let &Operand::Name(name, 0) = d.operand()? else { return unknown_form() };
    match d.operands.entry.label(d.scope, name) {
        Some(target) => Ok(Action::Branch(target)),
        None => bail!(InvalidPtx, "unknown label `{name}`"),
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
    if d.required(&["sync", "red"])? == "sync" {
        d.immediate()?;
        ensure!(!d.has_operand(), InvalidPtx, "barriers for part of a block are not emulated");
        return Ok(Action::Barrier(None));
    }
    d.all(&["or", "pred"])?;
    let destination = d.destination(Type::Predicate)?;
    d.immediate()?;
    Ok(Action::Barrier(Some(Reduction { destination, vote: d.predicate()? })))
}

/// The emulator takes every launch to let the next one start at once.
pub fn dependency(d: &mut Decoder) -> Result<Action> {
    d.needs_target(90)?;
    if d.required(&["wait", "launch_dependents"])? != "wait" {
        return compute(|_, _| {});
    }
    effect(|_, spaces, lanes| {
        spaces.overlap.iter_mut().for_each(|overlap| overlap.wait(spaces.warp, lanes));
        Ok(())
    })
}

/// Every write is visible at once here.
pub fn fence(d: &mut Decoder) -> Result<Action> {
    d.required(&["gl"])?;
    compute(|_, _| {})
}
