//! What the forward pass calls: operations coarse enough for a device to fuse.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod parts;
mod pool;
mod rotary;
mod sizes;

use std::ops::Range;

pub use cpu::Cpu;
#[cfg(feature = "cuda")]
pub use cuda::{Cuda, Needs};
pub use parts::{Experts, Gating, Glu, Heads, Mixture, Recurrence, Router};
pub use pool::Pool;
pub use rotary::{RopeTables, Rotary, Yarn};
pub use sizes::{Capacity, Demands, Memory};

use crate::error::Result;
use crate::weights::{Dense, Table, Traffic, Vector};

/// The tokens of one pass: those of each span in turn. No two spans share a sequence.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub tokens: &'a [u32],
    pub spans: &'a [Span],
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The number of its KV cache and of its recurrent state.
    pub sequence: usize,
    /// Of its first token.
    pub position: usize,
    pub tokens: usize,
    /// How many of its last tokens will be asked for their logits.
    pub outputs: usize,
}

/// Which tokens of the batch an operation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tokens {
    All,
    Outputs,
}

/// A device holds the weights, what each sequence remembers, and the batch's activations:
/// the residual `stream`, and `normed`, `projected` and `mixed`, which lead away from it and back.
pub trait Device: Send + Sync {
    /// Starts a batch: `stream = scale * table[token]`.
    fn embed(&mut self, table: &Table, scale: f32, batch: Batch<'_>) -> Result<()>;

    /// `normed = rms_norm(stream) * weights`.
    fn norm(&mut self, weights: Vector) -> Result<()>;

    /// `projected[i] = matrices[i] * normed`, for up to four.
    fn project(&mut self, matrices: &[&Dense]) -> Result<()>;

    /// Remembers the `projected` keys and values, and attends to them into `mixed`.
    fn attend(&mut self, layer: usize, heads: &Heads) -> Result<()>;

    /// Advances the state by the `projected` channels, gates, steps and rates, into `mixed`.
    fn recur(&mut self, layer: usize, net: &Recurrence) -> Result<()>;

    /// `mixed = activation(gate * normed) * (up * normed)`.
    fn gate(&mut self, glu: &Glu) -> Result<()>;

    /// `stream += scale * matrix * mixed`.
    fn add_projection(&mut self, matrix: &Dense, scale: f32) -> Result<()>;

    /// Drops from `stream` every token that is not an output.
    fn keep_outputs(&mut self) -> Result<()>;

    /// Chooses the experts from `normed` or, if the router is early, from `stream`.
    fn route(&mut self, experts: &Experts, tokens: Tokens) -> Result<()>;

    /// May read ahead for the next layer's `experts`, whose input is normed by `norm`.
    fn guess_route(&mut self, experts: &Experts, norm: Vector, tokens: Tokens) -> Result<()>;

    /// `stream += scale *` the weighted sum of the shared and the chosen experts of `normed`.
    fn add_experts(&mut self, experts: &Experts, scale: f32) -> Result<()>;

    /// `head * rms_norm(stream) / divisor`, for at most [`Capacity::logit_rows`] of the outputs.
    fn logits(
        &mut self,
        norm: Vector,
        head: &Dense,
        divisor: f32,
        outputs: Range<usize>,
    ) -> Result<&mut [f32]>;

    /// From a device whose logits are costly to fetch, the first largest of each row instead, or
    /// `u32::MAX` for a row that is not finite.
    fn likeliest(
        &mut self,
        _norm: Vector,
        _head: &Dense,
        _divisor: f32,
        _outputs: Range<usize>,
    ) -> Result<Option<&[u32]>> {
        Ok(None)
    }

    /// Zeroes one recurrent state. Each sequence has one, and the snapshots follow them.
    fn clear_state(&mut self, state: usize) -> Result<()>;

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()>;

    /// Drops what a pass left unfinished, so that its error cannot also fail a later pass.
    fn settle(&mut self);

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
