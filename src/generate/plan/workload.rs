//! How much work a loaded model has room for at once.

use nibmul_kernels::CacheType;

use crate::device::ContextParams;

/// An MTP block has so few weights that it can read them once for this many tokens of a prompt.
const MTP_BATCH: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The positions in each sequence.
    pub context: usize,
    /// The most tokens in one pass.
    pub batch: usize,
    /// The most sampled tokens and drafts in one pass, or 0 without speculative decoding.
    pub draft_rows: usize,
    pub cache_type: CacheType,
    /// Whether there is room for threads to share out a token's attention by position.
    pub splits_positions: bool,
    pub sequences: usize,
    /// The copies of its recurrent state and sliding windows that each sequence keeps, to reuse prompts.
    pub snapshots: usize,
    /// Whether the model has a recurrent state, which cannot go back at all without a snapshot.
    pub recurrent: bool,
}

impl Workload {
    /// The outputs whose logits are computed in one pass over the head.
    pub fn logit_rows(&self) -> usize {
        (self.batch / 32).min(16).max(self.draft_rows.min(self.batch)).max(self.sequences)
    }

    /// The most drafts for each of so many `requests` in a pass.
    pub fn most_drafts(&self, requests: usize) -> usize {
        (self.draft_rows.min(self.batch) / requests.max(1)).saturating_sub(1)
    }

    /// What an MTP block's device must make room for. It runs one position ahead of the model.
    pub fn mtp_params(&self) -> ContextParams {
        let (context, batch) = (self.context + 1, self.batch.min(MTP_BATCH));
        ContextParams {
            context,
            batch,
            logit_rows: self.sequences,
            snapshots: 0,
            draft_rows: 0,
            ..self.params()
        }
    }

    /// Drafting takes one more snapshot of its own. A window has room to go back over drafts.
    pub fn snapshots_per_sequence(&self) -> usize {
        self.snapshots + usize::from(self.draft_rows > 0 && self.recurrent)
    }

    /// What a device must make room for.
    pub fn params(&self) -> ContextParams {
        ContextParams {
            context: self.context,
            batch: self.batch,
            logit_rows: self.logit_rows(),
            sequences: self.sequences,
            draft_rows: if self.batch > 1 { self.draft_rows.min(self.batch) } else { 0 },
            cache_type: self.cache_type,
            splits_positions: self.splits_positions,
            snapshots: self.sequences * self.snapshots_per_sequence(),
        }
    }
}
