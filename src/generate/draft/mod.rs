//! Speculative decoding: guessing the next few tokens, and checking them all in one pass.
//!
//! A batch gives the same bits as single steps, and a draft stands only if it is the very token that
//! sampling chooses. So drafts change the speed and nothing else.

mod mtp;
mod ngram;
mod pace;
mod reach;

pub use mtp::{MOST_DRAFTS, Mtp};
pub use ngram::Ngrams;

/// The sampled tokens of a pass, and the drafts after them.
pub const MAX_BATCH: usize = 16;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct DraftCounts {
    pub proposed: usize,
    pub accepted: usize,
}

impl std::ops::AddAssign for DraftCounts {
    fn add_assign(&mut self, other: Self) {
        self.proposed += other.proposed;
        self.accepted += other.accepted;
    }
}
