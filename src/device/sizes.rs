//! All that a device must know to set its memory aside.

use super::{Heads, Recurrence, Rotary};
use crate::weights::Extent;

/// What the user asks room for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The positions in each sequence.
    pub context: usize,
    /// The tokens in one pass.
    pub batch: usize,
    /// The outputs whose logits are computed at once.
    pub logit_rows: usize,
    pub sequences: usize,
    /// Recurrent states besides those of the sequences.
    pub snapshots: usize,
}

/// What a model asks room for. Sizes are the largest, for one token.
#[derive(Clone, Debug)]
pub struct Demands {
    pub width: usize,
    pub projected: [usize; 4],
    pub mixed: usize,
    pub vocabulary: usize,
    pub embeddings: Extent,
    pub experts: usize,
    pub experts_used: usize,
    pub expert_hidden: usize,
    /// The same, encoded for the down matrices.
    pub expert_hidden_words: usize,
    pub layers: Vec<Memory>,
    pub rotary: Rotary,
    /// Of every norm.
    pub epsilon: f32,
}

/// What one layer remembers of a sequence.
#[derive(Clone, Debug)]
pub enum Memory {
    /// Keys and values, which later tokens at the same positions simply overwrite.
    Cache(Heads),
    /// A state that cannot be cut back to an earlier position, only restored from a snapshot.
    State(Recurrence),
}
