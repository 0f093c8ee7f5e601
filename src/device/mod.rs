//! The devices that run a [`Program`](crate::program::Program): the CPU, and an NVIDIA GPU.
//!
//! Each has a plain form of every operation, and fuses neighbours where that pays. Fusing never
//! changes a bit, which `tests` checks on random programs.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod journal;
mod lookup;
mod pool;
#[cfg(test)]
mod tests;

use std::ops::Range;

use nibmul_kernels::CacheType;
pub use pool::Pool;

use crate::error::Result;
use crate::program::Attention;
use crate::weights::Traffic;

/// What a device sets memory aside for, besides the model.
#[derive(Clone, Copy, Debug)]
pub struct ContextParams {
    /// The positions in each sequence.
    pub context: usize,
    /// The most tokens in one pass.
    pub batch: usize,
    /// The most outputs whose logits are computed at once.
    pub logit_rows: usize,
    pub sequences: usize,
    /// The copies of a sequence's recurrent states and sliding windows, for all sequences together.
    pub snapshots: usize,
    /// The most tokens in a pass that belong to spans with drafts.
    pub draft_rows: usize,
    pub cache_type: CacheType,
    /// Whether a CPU has room for its threads to share out a token's attention by position.
    pub splits_positions: bool,
}

impl ContextParams {
    /// The KV caches that one layer has. A ring forgets, so the snapshots have a copy of it.
    fn kv_caches(&self, layer: &Attention) -> usize {
        let is_ring = layer.cached_positions(self.context, self.batch) < self.context;
        self.sequences + if is_ring { self.snapshots } else { 0 }
    }
}

/// The tokens of one pass: those of each span in turn. No two spans share a sequence.
#[derive(Clone, Copy, Default)]
pub struct Batch<'a> {
    pub tokens: &'a [u32],
    pub spans: &'a [Span],
    /// For a program that has an input, a row of it for each token.
    pub input: &'a [f32],
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    /// The number of its KV cache and of its recurrent state.
    pub sequence: usize,
    /// The position of its first token.
    pub position: usize,
    pub tokens: usize,
    /// How many of its last tokens are *outputs*, which may be asked for their logits.
    pub outputs: usize,
    /// How many of its last outputs a token is sampled from. All but the first of those are drafts.
    pub sampled: usize,
}

impl Batch<'_> {
    /// The position of each token.
    fn positions(&self) -> impl Iterator<Item = usize> + Clone {
        self.spans.iter().flat_map(|span| span.position..span.position + span.tokens)
    }

    /// Each span, and the rows that its tokens have in the batch.
    fn span_rows(&self) -> impl Iterator<Item = (Span, Range<usize>)> {
        self.spans.iter().scan(0, |end, span| {
            *end += span.tokens;
            Some((*span, *end - span.tokens..*end))
        })
    }

    /// For each span, the rows of its outputs, and those that they move to when the rest are dropped.
    fn output_moves(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.span_rows().scan(0, |kept, (span, rows)| {
            *kept += span.outputs;
            Some((rows.end - span.outputs..rows.end, *kept - span.outputs..*kept))
        })
    }

    /// The spans of a batch that has only this one's outputs.
    fn output_spans(&self) -> impl Iterator<Item = Span> {
        let has_outputs = |span: &&Span| span.outputs > 0;
        self.spans.iter().filter(has_outputs).map(|span| Span {
            position: span.position + span.tokens - span.outputs,
            tokens: span.outputs,
            ..*span
        })
    }

    pub fn outputs(&self) -> usize {
        self.spans.iter().map(|span| span.outputs).sum()
    }
}

/// A device holds a program, its weights, and each sequence's KV cache and recurrent state.
pub trait Device: Send + Sync {
    /// Runs a batch up to the head.
    fn forward(&mut self, batch: Batch<'_>) -> Result<()>;

    /// Runs the head on at most [`ContextParams::logit_rows`] of the last batch's outputs, and
    /// returns their logits, one token after another.
    fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]>;

    /// A device whose logits are costly to fetch can return only the first largest of each row
    /// instead, or `u32::MAX` for a row that is not finite.
    fn argmax(&mut self, _outputs: Range<usize>) -> Result<Option<&[u32]>> {
        Ok(None)
    }

    /// The hidden state of one of the last batch's outputs, before the head's norm.
    fn hidden(&mut self, output: usize) -> Result<&[f32]>;

    /// From now on, computes only the logits of the vocabulary's first so many tokens. The program's
    /// head must be resident, and must end with its matrix.
    fn limit_logits(&mut self, tokens: usize);

    /// Takes back the drafts that failed, of a span that began from the state in `snapshot`. `kept`
    /// is what stands of that span. Only the recurrent operations run again, on the inputs that they
    /// had, so no weights are read. The snapshot is then spent, and so are the last batch's outputs.
    fn roll_back(&mut self, snapshot: usize, kept: Batch<'_>) -> Result<()>;

    /// Copies at least the first `positions` of every KV cache, and of all else that is kept by
    /// position, from one sequence to another.
    fn copy_kv(&mut self, from: usize, to: usize, positions: usize) -> Result<()>;

    /// Zeroes one recurrent state. Each sequence has one, and the snapshots follow them.
    fn clear_state(&mut self, state: usize) -> Result<()>;

    /// Copies the recurrent states, and the KV caches of the layers with a sliding window.
    fn copy_state(&mut self, from: usize, to: usize) -> Result<()>;

    /// Drops what a pass left unfinished, so that its error cannot also fail a later pass.
    fn cancel(&mut self);

    fn traffic(&self) -> Traffic;

    /// The bytes of its GPU that are in use, by this process or any other.
    fn gpu_bytes_in_use(&self) -> Option<u64> {
        None
    }

    /// Each layer of experts that has a list here records its choices in it.
    fn trace(&mut self) -> Option<&mut Vec<Vec<u32>>> {
        None
    }
}
