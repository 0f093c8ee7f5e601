//! Choosing a slot for a prompt, and paying only once for a beginning that prompts share.
//!
//! A conversation keeps its slot. A new one takes the slot that was longest unused, and copies what
//! it can from any other. If another is about to run the same tokens, it waits for that one.

use std::cmp::Reverse;

use super::Engine;
use super::sequence::Sequence;
use super::task::Task;
use crate::error::Result;

/// Fewer tokens than this are run again, since copying all that came before them costs as much.
const WORTH_COPYING: usize = 16;

pub(super) struct Slot {
    pub sequence: Sequence,
    pub task: Option<Task>,
    /// The number of the last request that it took.
    pub last_used: u64,
    /// Where the first prompt of its conversation ended. All later ones repeat that much.
    opening: usize,
    /// The request that it waits for, and the position which that is to reach.
    pub awaits: Option<(u64, usize)>,
}

impl Slot {
    pub fn new(sequence: Sequence) -> Self {
        Self { sequence, task: None, last_used: 0, opening: 0, awaits: None }
    }

    /// Whether its request wants the next pass.
    pub fn is_active(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.paused && !task.is_over())
    }

    /// The tokens that it shares with `prompt`, if they reach `end`, and otherwise 0.
    fn shared_through(&self, prompt: &[u32], end: usize) -> usize {
        Some(self.sequence.shared(prompt)).filter(|&shared| shared >= end).unwrap_or(0)
    }
}

impl Engine {
    /// Puts `prompt` into a free slot, with all that can be reused unless it is to be `fresh`.
    pub(super) fn place(&mut self, prompt: &[u32], fresh: bool) -> Result<usize> {
        let worth = |slot: &Slot| {
            let shared = |end| if fresh { 0 } else { slot.shared_through(prompt, end) };
            // A prompt that only begins as the conversation did may be a second branch of it.
            let (next_turn, branch) = (shared(slot.sequence.turn_end), shared(slot.opening));
            (next_turn, slot.last_used == 0, branch, Reverse(slot.last_used))
        };
        let free = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.task.is_none());
        let (index, slot) = free.max_by_key(|(_, slot)| worth(slot)).expect("a slot is free");
        if fresh {
            slot.sequence.forget();
        }
        let goes_on = slot.shared_through(prompt, slot.opening) > 0;
        let marks = if fresh { 0 } else { self.plan.workload.snapshots };
        let ends_turn = |token| self.vocabulary.tokenizer.is_end(token);
        let begun = slot.sequence.begin(&mut *self.device, prompt, marks, ends_turn);
        begun.inspect_err(|_| slot.sequence.forget())?;
        self.requests += 1;
        (slot.last_used, slot.awaits) = (self.requests, None);
        if !goes_on {
            slot.opening = slot.sequence.turn_end;
        }
        if !fresh {
            self.borrow(index).inspect_err(|_| self.slots[index].sequence.forget())?;
        }
        Ok(index)
    }

    /// Lets each slot go on whose wait is over, or is in vain.
    pub(super) fn end_waits(&mut self) -> Result<()> {
        for index in 0..self.slots.len() {
            let Some((request, position)) = self.slots[index].awaits else { continue };
            let is_on_its_way = |slot: &Slot| {
                slot.last_used == request && slot.is_active() && slot.sequence.position() < position
            };
            if !self.slots.iter().any(is_on_its_way) {
                self.borrow(index)?;
            }
        }
        Ok(())
    }

    /// Gives a slot whose prompt has not begun to run the longest beginning that another holds.
    fn borrow(&mut self, index: usize) -> Result<()> {
        let Self { slots, device, mtp, plan, vocabulary, .. } = self;
        let (own, marks) = (&slots[index], plan.workload.snapshots);
        let (prompt, position) = (&own.sequence.tokens, own.sequence.position());
        let others = || slots.iter().enumerate().filter(|&(other, _)| other != index);
        let common = others().map(|(_, slot)| slot.sequence.shared(prompt)).max().unwrap_or(0);
        let source = others().map(|(other, slot)| (slot.sequence.reusable(prompt), other)).max();
        let source = source.filter(|&(reusable, _)| reusable >= position + WORTH_COPYING);

        // Only an earlier request is waited for, so no two wait for each other.
        let least = source.map_or(position, |(reusable, _)| reusable) + WORTH_COPYING;
        let leaders = others()
            .filter(|(_, slot)| slot.is_active() && slot.last_used < own.last_used)
            .map(|(_, slot)| (slot, slot.sequence.shared(prompt)))
            .filter(|&(slot, shared)| shared >= least && shared > slot.sequence.position());
        let leader = leaders.max_by_key(|&(slot, shared)| (shared, Reverse(slot.last_used)));
        slots[index].awaits = leader.map(|(slot, shared)| (slot.last_used, shared));
        if slots[index].awaits.is_some() {
            return Ok(());
        }

        if let Some((positions, other)) = source {
            mtp.iter_mut().try_for_each(|mtp| mtp.device.copy_kv(other, index, positions + 1))?;
            let [own, other] = slots.get_disjoint_mut([index, other]).expect("they differ");
            own.sequence.copy_from(&mut **device, &other.sequence, marks)?;
        }
        let Slot { sequence, task, .. } = &mut slots[index];
        task.iter_mut().for_each(|task| task.reused_tokens = sequence.position());
        let ends_turn = |token| vocabulary.tokenizer.is_end(token);
        sequence.plan_snapshots(&mut **device, common, marks, ends_turn)
    }
}

/// The tokens that slot number `index` may run before another must copy its state.
pub(super) fn until_awaited(slots: &[Slot], index: usize) -> usize {
    let (own, position) = (slots[index].last_used, slots[index].sequence.position());
    let waits = slots.iter().filter_map(|slot| slot.awaits).filter(|&(request, _)| request == own);
    let ahead = waits.filter(|&(_, at)| at > position).map(|(_, at)| at - position);
    ahead.min().unwrap_or(usize::MAX)
}
