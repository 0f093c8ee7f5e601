//! A loaded model: tokens go in, logits come out. For text, an `Engine` drives its device instead.

use std::ops::Range;
use std::sync::Arc;

use super::Plan;
use crate::device::{Batch, Cpu, Device, Pool, Span};
use crate::error::{Result, fail};
use crate::model::Model;
use crate::sys;
use crate::weights::{Catalog, Weights};

const SEQUENCE: usize = 0;

pub struct Runner {
    pub model: Arc<Model>,
    pub plan: Plan,
    pub device: Box<dyn Device>,
    /// The tokens that have been fed.
    position: usize,
}

fn load_device(model: &Model, catalog: &Catalog, plan: &Plan) -> Result<Box<dyn Device>> {
    let demands = model.demands();
    #[cfg(feature = "cuda")]
    if let Some(gpu) = &plan.gpu {
        return Ok(Box::new(plan.load_gpu(gpu, catalog, &demands)?));
    }
    let weights = Weights::load(catalog, plan.budget.map(|_| &plan.placement))?;
    let (pool, capacity) = (Pool::new(plan.threads)?, plan.capacity(plan.batch));
    Ok(Box::new(Cpu::new(plan.kernels, pool, weights, &demands, &capacity)?))
}

fn check_finite(finite: bool) -> Result<()> {
    if !finite {
        fail!(
            InvalidModel,
            "the model computed NaN or infinity, so its weights are damaged: download it again"
        );
    }
    Ok(())
}

impl Runner {
    pub fn load(model: impl Into<Arc<Model>>, catalog: &Catalog, plan: Plan) -> Result<Self> {
        sys::release_freed_memory();
        let model = model.into();
        Ok(Self { device: load_device(&model, catalog, &plan)?, position: 0, model, plan })
    }

    /// Starts a new sequence. This also recovers from an error.
    pub fn reset(&mut self) -> Result<()> {
        if std::mem::take(&mut self.position) > 0 {
            self.device.settle();
            self.device.clear_state(SEQUENCE)?;
        }
        Ok(())
    }

    /// Appends `tokens`. Then `logits` can be had for the last `outputs`, which must fit a batch.
    pub fn feed(&mut self, mut tokens: &[u32], outputs: usize) -> Result<()> {
        assert!(self.position + tokens.len() <= self.plan.context && outputs <= self.plan.batch);
        while !tokens.is_empty() {
            let (count, outputs) = match tokens.len() <= self.plan.batch {
                true => (tokens.len(), outputs),
                false => (self.plan.batch.min(tokens.len() - outputs), 0),
            };
            let span = Span { sequence: SEQUENCE, position: self.position, tokens: count, outputs };
            self.position += count;
            let batch = Batch { tokens: &tokens[..count], spans: &[span] };
            self.model.forward(&mut *self.device, batch)?;
            tokens = &tokens[count..];
        }
        Ok(())
    }

    /// The logits of at most `Plan::logit_rows` of those outputs, one token after another.
    pub fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let logits = self.model.logits(&mut *self.device, outputs)?;
        check_finite(logits.iter().fold(true, |finite, logit| finite & logit.is_finite()))?;
        Ok(logits)
    }

    /// The likeliest token of each of those, if the device would rather send that.
    pub fn likeliest(&mut self, outputs: Range<usize>) -> Result<Option<&[u32]>> {
        let tokens = self.model.likeliest(&mut *self.device, outputs)?;
        check_finite(!tokens.is_some_and(|tokens| tokens.contains(&u32::MAX)))?;
        Ok(tokens)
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
}
