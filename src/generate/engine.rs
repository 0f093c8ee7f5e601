//! The decode loop: each step takes every request one batch further.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::rows::Rows;
use super::sequence::Sequence;
use super::task::Task;
use super::{Answer, Job, Piece, Runner, Vocabulary};
use crate::device::{Batch, Span};
use crate::error::Result;
use crate::weights::CacheStats;

/// The most prompt tokens in a pass that others wait on for their next token.
const INTERLEAVED_TOKENS: usize = 128;
/// A sequence is worth overwriting if it holds one in this many of a prompt's tokens.
const WORTH_REUSING: usize = 8;

struct Slot {
    sequence: Sequence,
    task: Option<Task>,
    /// The number of the last request that it took.
    last_used: u64,
}

pub struct Engine {
    pub runner: Runner,
    pub vocabulary: Arc<Vocabulary>,
    slots: Vec<Slot>,
    requests: u64,
    /// The slots in the next batch, and that batch.
    order: Vec<usize>,
    spans: Vec<Span>,
    tokens: Vec<u32>,
}

impl Engine {
    pub fn new(runner: Runner, vocabulary: Arc<Vocabulary>) -> Self {
        let (model, plan) = (&runner.model, &runner.plan);
        let slot =
            |index| Slot { sequence: Sequence::new(index, model, plan), task: None, last_used: 0 };
        Self {
            slots: (0..plan.sequences).map(slot).collect(),
            requests: 0,
            order: Vec::with_capacity(plan.sequences),
            spans: Vec::with_capacity(plan.sequences),
            tokens: Vec::with_capacity(plan.batch),
            runner,
            vocabulary,
        }
    }

    /// The expert cache's counters since loading, or `None` for a dense model.
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.runner.model.mixtures().next().map(|_| self.runner.device.traffic().experts)
    }

    /// Gives `job` a slot, of which one must be free, and returns its number.
    pub fn start(&mut self, prompt: &[u32], job: Job) -> Result<usize> {
        let (plan, tokenizer) = (&self.runner.plan, &self.vocabulary.tokenizer);
        job.request.check()?;
        plan.check_prompt(prompt, tokenizer.vocabulary_len())?;
        let (fresh, room) = (job.fresh, job.context.unwrap_or(plan.context) - prompt.len() + 1);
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
        let marks = if fresh { 0 } else { plan.snapshots };
        let ends_turn = |token| tokenizer.is_end(token);
        let begun = slot.sequence.begin(&mut *self.runner.device, prompt, marks, ends_turn);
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
        if outcome.is_err() {
            self.runner.device.settle();
            for slot in &mut self.slots {
                slot.task = None;
                slot.sequence.forget();
            }
        }
        outcome.map(|()| !self.spans.is_empty())
    }

    /// Slots that decode come first, and then the prompts that are nearest to their end.
    fn fill_batch(&mut self) -> Result<()> {
        let Self { runner, slots, order, spans, tokens, .. } = self;
        let is_ready = |task: &Task| !task.paused && !task.is_over();
        order.clear();
        order.extend((0..slots.len()).filter(|&at| slots[at].task.as_ref().is_some_and(is_ready)));
        order.sort_unstable_by_key(|&at| (slots[at].sequence.pending(), slots[at].last_used));
        spans.clear();
        tokens.clear();

        let mut room = runner.plan.batch;
        if order.iter().any(|&at| slots[at].task.as_ref().is_some_and(Task::is_decoding)) {
            room = room.min(order.len() + INTERLEAVED_TOKENS);
        }
        let most_guesses = (runner.plan.logit_rows() / order.len().max(1)).saturating_sub(1);
        for &index in order.iter() {
            let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
            let known = sequence.tokens.len();
            if runner.plan.draft && task.is_decoding() && sequence.pending() == 1 {
                task.guess(&mut sequence.tokens, most_guesses.min(room - 1));
                if sequence.tokens.len() > known {
                    sequence.save_for_guesses(&mut *runner.device)?;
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
        let Self { runner, vocabulary, slots, spans, tokens, .. } = self;
        if spans.is_empty() {
            return Ok(());
        }
        runner.model.forward(&mut *runner.device, Batch { tokens, spans })?;
        for span in spans.iter() {
            slots[span.sequence].sequence.advance(&mut *runner.device, span.tokens)?;
        }

        let outputs = spans.iter().map(|span| span.outputs).sum();
        let is_greedy =
            |span: &Span| slots[span.sequence].task.as_ref().is_none_or(Task::is_greedy);
        let mut rows = if outputs == 0 {
            Rows::default()
        } else if spans.iter().all(is_greedy)
            && let Some(likeliest) = runner.likeliest(0..outputs)?
        {
            Rows { likeliest, ..Rows::default() }
        } else {
            Rows { logits: runner.logits(0..outputs)?, ..Rows::default() }
        };
        let tokenizer = &vocabulary.tokenizer;
        for &Span { sequence: index, outputs, .. } in spans.iter().filter(|span| span.outputs > 0) {
            let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
            let listener = &mut |piece: Piece<'_>| listener(index, piece);
            let (standing, next) =
                task.choose(tokenizer, &sequence.tokens, (&mut rows, outputs), listener);
            sequence.branch(standing, next);
        }
        // The logits lie in the device, so only now can it take back the guesses that failed.
        spans.iter().try_for_each(|span| slots[span.sequence].sequence.rewind(&mut *runner.device))
    }
}
