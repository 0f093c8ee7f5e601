//! How much work a loaded model has room for at once.

use crate::device::ContextParams;
use crate::generate::draft;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The positions in each sequence.
    pub context: usize,
    /// The most tokens in one pass.
    pub batch: usize,
    /// Whether speculative decoding is on.
    pub draft: bool,
    pub sequences: usize,
    /// The copies of its recurrent state and sliding windows that each sequence keeps, to reuse prompts.
    pub snapshots: usize,
    /// Whether the model has a recurrent state, which cannot go back at all without a snapshot.
    pub recurrent: bool,
}

impl Workload {
    /// The outputs whose logits are computed in one pass over the head.
    pub fn logit_rows(&self) -> usize {
        let drafted = if self.draft { self.batch.min(draft::MAX_BATCH) } else { 1 };
        (self.batch / 32).min(16).max(drafted).max(self.sequences)
    }

    /// Drafting takes one more snapshot of its own. A window has room to go back over drafts.
    pub fn snapshots_per_sequence(&self) -> usize {
        self.snapshots + usize::from(self.draft && self.recurrent)
    }

    /// What a device must make room for.
    pub fn params(&self) -> ContextParams {
        ContextParams {
            context: self.context,
            batch: self.batch,
            logit_rows: self.logit_rows(),
            sequences: self.sequences,
            snapshots: self.sequences * self.snapshots_per_sequence(),
        }
    }
}
