//! Logits for given tokens, as perplexity and benchmarks need them. Nothing is sampled.

use super::Engine;
use crate::device::Span;
use crate::error::Result;

/// Scoring uses the first sequence, which no request may hold meanwhile.
const SLOT: usize = 0;

impl Engine {
    /// Shows `visit` the logits after each of `tokens`, from number `first` on. What the tokens
    /// before that share with the last ones that ran is not run again.
    pub fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut visit: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.plan.check_prompt(tokens, self.vocabulary.tokenizer.vocabulary_len())?;
        self.run_scored(tokens, first, false, &mut visit).inspect_err(|_| self.abandon())
    }

    /// The same for all of `tokens`, with the logits of the MTP block's first draft.
    pub fn score_drafts(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.run_scored(tokens, 0, true, &mut visit).inspect_err(|_| self.abandon())
    }

    /// Makes the next tokens start from nothing.
    pub fn reset(&mut self) -> Result<()> {
        let sequence = &mut self.slots[SLOT].sequence;
        sequence.forget();
        sequence.rewind(&mut *self.device)
    }

    fn run_scored(
        &mut self,
        tokens: &[u32],
        first: usize,
        of_drafts: bool,
        visit: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (workload, width) = (self.plan.workload, self.vocabulary.tokenizer.vocabulary_len());
        let sequence = &mut self.slots[SLOT].sequence;
        sequence.branch(first, []);
        sequence.begin(&mut *self.device, tokens, 0, |_| false)?;

        for position in (sequence.position()..tokens.len()).step_by(workload.batch) {
            let end = tokens.len().min(position + workload.batch);
            let outputs = end.saturating_sub(first.max(position));
            tokens[position..end].clone_into(&mut self.tokens);
            self.spans.clear();
            let span =
                Span { sequence: SLOT, position, tokens: end - position, outputs, sampled: 0 };
            self.spans.push(span);
            self.forward()?;
            if let Some(mtp) = self.mtp.as_mut().filter(|_| of_drafts) {
                mtp.score(&mut *self.device, (span, tokens), visit)?;
                continue;
            }
            for start in (0..outputs).step_by(workload.logit_rows()) {
                let rows = start..outputs.min(start + workload.logit_rows());
                super::rows::logits(&mut *self.device, rows)?
                    .chunks(width)
                    .try_for_each(&mut *visit)?;
            }
        }
        Ok(())
    }
}
