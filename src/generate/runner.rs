//! A loaded model and one sequence of tokens: tokens go in, logits come out.

use std::ops::Range;

use super::Plan;
use crate::device::{Batch, Cpu, Device, Pool, Span};
use crate::error::{Result, fail};
use crate::model::Model;
use crate::sys;
use crate::weights::{Catalog, Weights};

/// The recurrent states: the sequence's own, and the one that `save` fills.
const SEQUENCE: usize = 0;
const SNAPSHOT: usize = 1;

pub struct Runner {
    pub model: Model,
    pub plan: Plan,
    pub device: Box<dyn Device>,
    history: Vec<u32>,
    /// The tokens of `history` that the device has taken in. After a rewind, some may be left to redo.
    position: usize,
    /// The position at the last save.
    saved: usize,
}

impl Runner {
    pub fn load(model: Model, catalog: &Catalog, plan: Plan) -> Result<Self> {
        sys::release_freed_memory();
        let Plan { kernels, threads, context, batch, .. } = plan;
        let weights = Weights::load(catalog, plan.budget.map(|_| &plan.placement))?;
        let (pool, capacity) = (Pool::new(threads)?, plan.capacity(batch));
        Ok(Self {
            device: Box::new(Cpu::new(kernels, pool, weights, &model.demands(), &capacity)?),
            history: Vec::with_capacity(context),
            position: 0,
            saved: 0,
            model,
            plan,
        })
    }

    pub fn history(&self) -> &[u32] {
        &self.history
    }

    /// Starts a new sequence. This also recovers from an error.
    pub fn reset(&mut self) -> Result<()> {
        if !self.history.is_empty() {
            self.device.settle();
            self.device.clear_state(SEQUENCE)?;
        }
        self.history.clear();
        self.position = 0;
        Ok(())
    }

    /// Appends `tokens`. Then `logits` can be had for the last `outputs`, which must fit a batch.
    pub fn feed(&mut self, tokens: &[u32], outputs: usize) -> Result<()> {
        assert!(
            self.history.len() + tokens.len() <= self.plan.context && outputs <= self.plan.batch
        );
        self.history.extend_from_slice(tokens);
        while self.position < self.history.len() {
            let left = self.history.len() - self.position;
            let (count, outputs) = match left <= self.plan.batch {
                true => (left, outputs),
                false => (self.plan.batch.min(left - outputs), 0),
            };
            let span = Span { sequence: SEQUENCE, position: self.position, tokens: count, outputs };
            let batch = Batch { tokens: &self.history[self.position..][..count], spans: &[span] };
            self.model.forward(&mut *self.device, batch)?;
            self.position += count;
        }
        Ok(())
    }

    /// The logits of at most `Plan::logit_rows` of those outputs, one token after another.
    pub fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let logits = self.model.logits(&mut *self.device, outputs)?;
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            fail!(
                InvalidModel,
                "the model computed NaN or infinity, so its weights are damaged: download it again"
            );
        }
        Ok(logits)
    }

    /// Runs a new sequence, and shows `visit` the logits after each token from number `first` on.
    pub fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut visit: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.plan.check_prompt(tokens, self.model.vocabulary_len())?;
        self.reset()?;
        let (rows, width) = (self.plan.logit_rows(), self.model.vocabulary_len());
        for batch in tokens.chunks(self.plan.batch) {
            let outputs = (self.position + batch.len()).saturating_sub(first).min(batch.len());
            self.feed(batch, outputs)?;
            for start in (0..outputs).step_by(rows) {
                self.logits(start..outputs.min(start + rows))?
                    .chunks(width)
                    .try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }

    /// Prepares to take back some of the next batch. Returns false if that cannot be done now.
    pub fn save(&mut self) -> Result<bool> {
        let caught_up = self.position == self.history.len();
        if caught_up {
            self.device.copy_state(SEQUENCE, SNAPSHOT)?;
            self.saved = self.position;
        }
        Ok(caught_up)
    }

    /// Takes back the last `count` tokens, all fed in one batch since the last save.
    pub fn rewind(&mut self, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.history.truncate(self.history.len() - count);
        self.position = self.history.len();
        if self.model.is_recurrent() {
            self.device.copy_state(SNAPSHOT, SEQUENCE)?;
            self.position = self.saved;
        }
        Ok(())
    }
}
