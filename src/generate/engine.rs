//! The decode loop: each step takes every request one batch further.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::load::load_device;
use super::rows::{self, Rows};
use super::sequence::Sequence;
use super::task::Task;
use super::{Answer, Job, ModelSpec, Piece, Plan, Vocabulary};
use crate::device::{Batch, Device, Span};
use crate::error::Result;
use crate::program::Program;
use crate::weights::{CacheStats, Catalog};

/// The most prompt tokens in a pass that others wait on for their next token.
const INTERLEAVED_TOKENS: usize = 128;
/// A sequence is worth overwriting if it holds one in this many of a prompt's tokens.
const WORTH_REUSING: usize = 8;

pub(super) struct Slot {
    pub sequence: Sequence,
    task: Option<Task>,
    /// The number of the last request that it took.
    last_used: u64,
}

/// A loaded model. Every pass goes through here, whether its tokens are sampled or only scored.
pub struct Engine {
    pub plan: Plan,
    pub device: Box<dyn Device>,
    pub vocabulary: Arc<Vocabulary>,
    has_experts: bool,
    pub(super) slots: Vec<Slot>,
    requests: u64,
    /// The slots in the next batch, and that batch.
    order: Vec<usize>,
    pub(super) spans: Vec<Span>,
    pub(super) tokens: Vec<u32>,
}

impl Engine {
    pub fn load(
        ModelSpec { model, catalog, mut vocabulary, .. }: ModelSpec,
        plan: Plan,
    ) -> Result<Self> {
        vocabulary.room = plan.room();
        Self::load_shared(&model.program, &catalog, vocabulary.into(), plan)
    }

    /// The same, for a caller that keeps what it needs to load the model again.
    pub fn load_shared(
        program: &Program,
        catalog: &Catalog,
        vocabulary: Arc<Vocabulary>,
        plan: Plan,
    ) -> Result<Self> {
        let workload = plan.workload;
        let slot = |index| Slot {
            sequence: Sequence::new(index, program, &workload),
            task: None,
            last_used: 0,
        };
        Ok(Self {
            device: load_device(program, catalog, &plan)?,
            plan,
            vocabulary,
            has_experts: !catalog.experts.is_empty(),
            slots: (0..workload.sequences).map(slot).collect(),
            requests: 0,
            order: Vec::with_capacity(workload.sequences),
            spans: Vec::with_capacity(workload.sequences),
            tokens: Vec::with_capacity(workload.batch),
        })
    }

    /// The expert cache's counters since loading, or `None` for a dense model.
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.has_experts.then(|| self.device.traffic().experts)
    }

    /// Gives `job` a slot, of which one must be free, and returns its number.
    pub fn start(&mut self, prompt: &[u32], job: Job) -> Result<usize> {
        let (plan, tokenizer) = (&self.plan, &self.vocabulary.tokenizer);
        job.request.check()?;
        plan.check_prompt(prompt, tokenizer.vocabulary_len())?;
        let (fresh, room) =
            (job.fresh, job.context.unwrap_or(plan.workload.context) - prompt.len() + 1);
        let mut task = Task::new(job, room, tokenizer.vocabulary_len());

        let worth = |slot: &Slot| {
            let reusable = if fresh { 0 } else { slot.sequence.reusable(prompt) };
            let gain = if reusable * WORTH_REUSING >= prompt.len() { reusable } else { 0 };
            (gain, std::cmp::Reverse(slot.last_used))
        };
        let free = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.task.is_none());
        let (index, slot) = free.max_by_key(|(_, slot)| worth(slot)).expect("a slot is free");
        if fresh {
            slot.sequence.forget();
        }
        let marks = if fresh { 0 } else { plan.workload.snapshots };
        let ends_turn = |token| tokenizer.is_end(token);
        let begun = slot.sequence.begin(&mut *self.device, prompt, marks, ends_turn);
        begun.inspect_err(|_| slot.sequence.forget())?;
        task.reused_tokens = slot.sequence.position();
        self.requests += 1;
        (slot.task, slot.last_used) = (Some(task), self.requests);
        Ok(index)
    }

    /// Leaves a slot out of the next steps, or lets it back in.
    pub fn pause(&mut self, slot: usize, paused: bool) {
        self.slots[slot].task.iter_mut().for_each(|task| task.paused = paused);
    }

    pub fn is_over(&self, slot: usize) -> bool {
        self.slots[slot].task.as_ref().is_none_or(Task::is_over)
    }

    /// Frees a slot, whether or not its answer is over. What it has read stays, to be reused.
    pub fn finish(&mut self, slot: usize) -> Result<Answer> {
        self.slots[slot].task.take().map_or_else(|| Ok(Answer::empty()), Task::finish)
    }

    /// Runs one batch, and gives `listener` each new piece with its slot. Returns false if there
    /// was nothing to run. An error frees every slot.
    pub fn step(
        &mut self,
        mut listener: impl FnMut(usize, Piece<'_>) -> ControlFlow<()>,
    ) -> Result<bool> {
        let outcome = self.fill_batch().and_then(|()| self.run_batch(&mut listener));
        outcome.inspect_err(|_| self.abandon()).map(|()| !self.spans.is_empty())
    }

    /// After a failed pass, nothing that the device holds of any sequence can be trusted.
    pub(super) fn abandon(&mut self) {
        self.device.cancel();
        for slot in &mut self.slots {
            slot.task = None;
            slot.sequence.forget();
        }
    }

    /// Runs the batch up to the head.
    pub(super) fn forward(&mut self) -> Result<()> {
        let Self { device, slots, spans, tokens, .. } = self;
        device.forward(Batch { tokens, spans })?;
        spans
            .iter()
            .try_for_each(|span| slots[span.sequence].sequence.advance(&mut **device, span.tokens))
    }

    /// Slots that decode come first, and then the prompts that are nearest to their end.
    fn fill_batch(&mut self) -> Result<()> {
        let Self { plan: Plan { workload, .. }, device, slots, order, spans, tokens, .. } = self;
        let is_ready = |task: &Task| !task.paused && !task.is_over();
        order.clear();
        order.extend((0..slots.len()).filter(|&at| slots[at].task.as_ref().is_some_and(is_ready)));
        order.sort_unstable_by_key(|&at| (slots[at].sequence.pending(), slots[at].last_used));
        spans.clear();
        tokens.clear();

        let mut room = workload.batch;
        if order.iter().any(|&at| slots[at].task.as_ref().is_some_and(Task::is_decoding)) {
            room = room.min(order.len() + INTERLEAVED_TOKENS);
        }
        let most_drafts = (workload.logit_rows() / order.len().max(1)).saturating_sub(1);
        for &index in order.iter() {
            let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
            let known = sequence.tokens.len();
            if workload.draft && task.is_decoding() && sequence.pending() == 1 {
                task.draft(&mut sequence.tokens, most_drafts.min(room - 1));
                if sequence.tokens.len() > known {
                    sequence.save_for_drafts(&mut **device)?;
                }
            }
            let (position, runnable) = (sequence.position(), sequence.runnable());
            let count = runnable.len().min(room);
            let outputs = (position + count + 1).saturating_sub(known);
            tokens.extend_from_slice(&runnable[..count]);
            spans.push(Span { sequence: index, position, tokens: count, outputs });
            room -= count;
            if room == 0 {
                break;
            }
        }
        Ok(())
    }

    fn run_batch(
        &mut self,
        listener: &mut dyn FnMut(usize, Piece<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        if self.spans.is_empty() {
            return Ok(());
        }
        self.forward()?;

        let Self { device, vocabulary, slots, spans, .. } = self;
        let outputs = spans.iter().map(|span| span.outputs).sum();
        let is_greedy =
            |span: &Span| slots[span.sequence].task.as_ref().is_none_or(Task::is_greedy);
        let mut rows = if outputs == 0 {
            Rows::default()
        } else if spans.iter().all(is_greedy)
            && let Some(argmax) = rows::argmax(&mut **device, 0..outputs)?
        {
            Rows { argmax, ..Rows::default() }
        } else {
            Rows { logits: rows::logits(&mut **device, 0..outputs)?, ..Rows::default() }
        };
        let tokenizer = &vocabulary.tokenizer;
        for &Span { sequence: index, outputs, .. } in spans.iter().filter(|span| span.outputs > 0) {
            let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
            let listener = &mut |piece: Piece<'_>| listener(index, piece);
            let (standing, next) =
                task.choose(tokenizer, &sequence.tokens, (&mut rows, outputs), listener);
            sequence.branch(standing, next);
        }
        // The logits lie in the device, so only now can it take back the drafts that failed.
        spans.iter().try_for_each(|span| slots[span.sequence].sequence.rewind(&mut **device))
    }
}
