//! The decode loop: each step takes every request one batch further.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use super::draft::Mtp;
use super::load::{load_device, load_mtp};
use super::rows::{self, Rows};
use super::sequence::Sequence;
use super::share::{self, Slot};
use super::task::Task;
use super::{Answer, Job, ModelSpec, Piece, Plan, Vocabulary};
use crate::device::{Batch, Device, Span};
use crate::error::Result;
use crate::program::Program;
use crate::weights::{CacheStats, Catalog};

/// The most prompt tokens in a pass that others wait on for their next token.
const INTERLEAVED_TOKENS: usize = 128;
/// A prompt that others have gone before in this many passes goes first in the next.
const PATIENCE: usize = 2;

/// Takes each new piece of an answer, with the number of its slot.
type Listener<'a> = dyn FnMut(usize, Piece<'_>) -> ControlFlow<()> + 'a;

/// A loaded model. Every pass goes through here, whether its tokens are sampled or only scored.
pub struct Engine {
    pub plan: Plan,
    pub device: Box<dyn Device>,
    pub(super) mtp: Option<Mtp>,
    pub vocabulary: Arc<Vocabulary>,
    has_experts: bool,
    pub(super) slots: Vec<Slot>,
    pub(super) requests: u64,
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
        let slot = |index| Slot::new(Sequence::new(index, program, &workload));
        Ok(Self {
            device: load_device(program, catalog, &plan)?,
            mtp: load_mtp(program, catalog, &plan)?,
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
        let mut task = Task::new(job, room, tokenizer);
        let index = self.place(prompt, fresh)?;
        task.reused_tokens = self.slots[index].sequence.position();
        self.slots[index].task = Some(task);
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
        self.slots[slot].awaits = None;
        self.slots[slot].task.take().map_or_else(|| Ok(Answer::empty()), Task::finish)
    }

    /// Runs one batch, and gives `listener` each new piece with its slot. Returns false if there
    /// was nothing to run. An error frees every slot.
    pub fn step(
        &mut self,
        mut listener: impl FnMut(usize, Piece<'_>) -> ControlFlow<()>,
    ) -> Result<bool> {
        let started = Instant::now();
        let outcome = self.fill_batch().and_then(|()| self.run_batch(started, &mut listener));
        outcome.inspect_err(|_| self.abandon()).map(|()| !self.spans.is_empty())
    }

    /// After a failed pass, nothing that the device holds of any sequence can be trusted.
    pub(super) fn abandon(&mut self) {
        self.device.cancel();
        self.mtp.iter_mut().for_each(Mtp::cancel);
        for slot in &mut self.slots {
            (slot.task, slot.awaits) = (None, None);
            slot.sequence.forget();
        }
    }

    /// Runs the batch up to the head.
    pub(super) fn forward(&mut self) -> Result<()> {
        let Self { device, slots, spans, tokens, .. } = self;
        device.forward(Batch { tokens, spans, input: &[] })?;
        spans
            .iter()
            .try_for_each(|span| slots[span.sequence].sequence.advance(&mut **device, span.tokens))
    }

    /// Slots that decode come first, then a prompt that has waited, and then the prompts that are
    /// nearest to their end.
    fn fill_batch(&mut self) -> Result<()> {
        self.end_waits()?;
        let Self { plan: Plan { workload, .. }, device, mtp, slots, order, spans, tokens, .. } =
            self;
        let is_ready = |slot: &Slot| slot.is_active() && slot.awaits.is_none();
        order.clear();
        order.extend((0..slots.len()).filter(|&at| is_ready(&slots[at])));
        order.sort_unstable_by_key(|&at| {
            let Slot { sequence, task, last_used, .. } = &slots[at];
            let waited = task.as_ref().map(|task| task.passed_over).filter(|&n| n >= PATIENCE);
            let is_decoding = task.as_ref().is_some_and(Task::is_decoding);
            (!is_decoding, Reverse(waited), sequence.pending(), *last_used)
        });
        spans.clear();
        tokens.clear();

        let mut room = workload.batch;
        if order.iter().any(|&at| slots[at].task.as_ref().is_some_and(Task::is_decoding)) {
            room = room.min(order.len() + INTERLEAVED_TOKENS);
        }
        let most_drafts = workload.most_drafts(order.len());
        let mut is_first_prompt = true;
        for &index in order.iter() {
            let most = room.min(share::until_awaited(slots, index));
            let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
            if !task.is_decoding() {
                let is_first = std::mem::take(&mut is_first_prompt);
                task.passed_over = if is_first { 0 } else { task.passed_over + 1 };
            }
            if room == 0 {
                continue;
            }
            let known = sequence.tokens.len();
            if most_drafts > 0 && task.is_decoding() && sequence.pending() == 1 {
                let made = mtp.as_ref().map(|mtp| mtp.drafts(index));
                task.draft(&mut sequence.tokens, made, most_drafts.min(most - 1));
                if sequence.tokens.len() > known {
                    sequence.save_for_drafts(&mut **device)?;
                }
            }
            let (position, count) = (sequence.position(), sequence.runnable().len().min(most));
            let sampled =
                if task.embeds() { 0 } else { (position + count + 1).saturating_sub(known) };
            // Pooling and the MTP block need the hidden state of every token.
            let outputs = if task.embeds() || mtp.is_some() { count } else { sampled };
            spans.push(Span { sequence: index, position, tokens: count, outputs, sampled });
            tokens.extend_from_slice(&sequence.runnable()[..count]);
            room -= count;
        }
        Ok(())
    }

    fn run_batch(&mut self, started: Instant, listener: &mut Listener<'_>) -> Result<()> {
        if self.spans.is_empty() {
            return Ok(());
        }
        self.forward()?;
        self.pool()?;
        self.sample(listener)?;

        let Self { plan, device, mtp, slots, spans, .. } = self;
        if let Some(mtp) = mtp {
            if spans.iter().all(|span| span.sampled == span.tokens) {
                mtp.note_pass(spans, started.elapsed());
            }
            let sequences = spans.iter().map(|&span| match &slots[span.sequence] {
                Slot { sequence, task: Some(task), .. } if !task.embeds() => (
                    span,
                    &sequence.tokens[..],
                    if span.sampled > 0 { task.draft_room() } else { 0 },
                ),
                _ => (span, &[][..], 0),
            });
            mtp.follow(&mut **device, plan.workload.most_drafts(spans.len()), sequences)?;
        }
        // The outputs lie in the device, so only now can it take back the drafts that failed.
        spans.iter().try_for_each(|&span| {
            slots[span.sequence].sequence.drop_failed_drafts(&mut **device, span)
        })
    }

    /// Gives the requests that want embeddings their hidden states.
    fn pool(&mut self) -> Result<()> {
        let mut first = 0;
        for &span in &self.spans {
            if let Slot { sequence, task: Some(task), .. } = &mut self.slots[span.sequence] {
                task.pool(&mut *self.device, span, first, sequence.tokens.len())?;
            }
            first += span.outputs;
        }
        Ok(())
    }

    /// Chooses the next tokens. The head runs once for each run of neighbouring rows that are sampled.
    fn sample(&mut self, listener: &mut Listener<'_>) -> Result<()> {
        let Self { device, mtp, vocabulary, slots, spans, .. } = self;
        let mut end = 0;
        for spans in spans.chunk_by(|_, next| next.sampled == next.outputs) {
            end += spans.iter().map(|span| span.outputs).sum::<usize>();
            let outputs = end - spans.iter().map(|span| span.sampled).sum::<usize>()..end;
            let spans = spans.iter().filter(|span| span.sampled > 0);
            let is_greedy =
                |span: &Span| slots[span.sequence].task.as_ref().is_none_or(Task::is_greedy);
            let mut rows = if outputs.is_empty() {
                continue;
            } else if spans.clone().all(is_greedy)
                && let Some(argmax) = rows::argmax(&mut **device, outputs.clone())?
            {
                Rows { argmax, ..Rows::default() }
            } else {
                Rows { logits: rows::logits(&mut **device, outputs)?, ..Rows::default() }
            };
            for &Span { sequence: index, sampled, .. } in spans {
                let Slot { sequence, task: Some(task), .. } = &mut slots[index] else { continue };
                let listener = &mut |piece: Piece<'_>| listener(index, piece);
                let (standing, next) = task.choose(
                    &vocabulary.tokenizer,
                    &sequence.tokens,
                    (&mut rows, sampled),
                    listener,
                );
                if let Some(pace) = mtp.as_mut().and_then(|mtp| mtp.pace.as_mut()) {
                    pace.note_drafts(sampled - 1, sampled - 1 - (sequence.tokens.len() - standing));
                }
                sequence.branch(standing, next);
            }
        }
        Ok(())
    }
}
