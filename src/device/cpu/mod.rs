//! The CPU: kernels on a thread pool. How the work is shared out never changes a bit of it.

mod activations;
mod attention;
mod delta;
mod experts;
mod project;

use nibmul_kernels::{Activation, Kernels, Rope};

pub use activations::{Activations, View};
use experts::Routing;
use project::Encoded;

use super::{Pool, Rotary, pool};
use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::{Table, Vector, Weights};

/// The largest sizes, per token, that a model's operations ask of a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demands {
    pub width: usize,
    /// The longest row of any dense matrix.
    pub columns: usize,
    pub rotated: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub expert_hidden: usize,
    /// The same, encoded for the down matrices.
    pub expert_hidden_words: usize,
}

/// The memory that operations use between their inputs and their outputs.
struct Scratch {
    encoded: Encoded,
    /// A RoPE table for each token of the batch.
    rotations: Buffer<f32>,
    /// Attention's queries and results, for each thread.
    tiles: Buffer<f32>,
    routing: Routing,
}

impl Scratch {
    fn new(arena: &mut Arena, demands: &Demands, batch: usize, threads: usize) -> Self {
        Self {
            encoded: Encoded::new(arena, batch, demands.columns),
            rotations: arena.take(batch * 2 * demands.rotated),
            tiles: arena.take(threads * attention::TILE_LEN),
            routing: Routing::new(arena, demands, batch),
        }
    }
}

pub struct Cpu {
    pub kernels: Kernels,
    pub weights: Weights,
    pool: Pool,
    scratch: Scratch,
    epsilon: f32,
    rotary: Rotary,
    frequencies: Vec<f64>,
    /// Of the batch's first token.
    position: usize,
}

impl Cpu {
    /// The memory that `new` takes, besides the weights.
    pub fn bytes(demands: &Demands, batch: usize, threads: usize) -> u64 {
        Arena::measure(|arena| Scratch::new(arena, demands, batch, threads))
            + (threads * pool::STACK_BYTES) as u64
    }

    pub fn new(
        kernels: Kernels,
        pool: Pool,
        weights: Weights,
        (demands, batch): (&Demands, usize),
        rotary: Rotary,
        epsilon: f32,
    ) -> Result<Self> {
        let scratch = Arena::allocate(Pages::Huge, |arena| {
            Scratch::new(arena, demands, batch, pool.threads())
        })?;
        let pairs = rotary.dimensions / 2;
        let frequency = |pair| {
            let divisor = rotary.divisors.map_or(1.0, |divisors| weights.vector(divisors)[pair]);
            Rope::frequency(rotary.base, pair, pairs)
                / f64::from(rotary.stretch)
                / f64::from(divisor)
        };
        let frequencies = (0..pairs).map(frequency).collect();
        Ok(Self { kernels, weights, pool, scratch, epsilon, rotary, frequencies, position: 0 })
    }

    /// Starts a batch of `tokens` at `position`.
    pub fn embed(
        &mut self,
        table: &Table,
        scale: f32,
        tokens: &[u32],
        position: usize,
        x: &mut Activations,
    ) -> Result<()> {
        self.position = position;
        let rotations = self.scratch.rotations.chunks_mut(2 * self.rotary.dimensions);
        let rows = x.reshape(tokens.len(), table.extent.columns).chunks_mut(table.extent.columns);
        for (index, ((&token, row), rotation)) in tokens.iter().zip(rows).zip(rotations).enumerate()
        {
            self.weights.embedding(table, token as usize, row)?;
            row.iter_mut().for_each(|value| *value *= scale);
            Rope::fill(self.rotary.pairing, &self.frequencies, position + index, rotation);
        }
        Ok(())
    }

    pub fn norm(&mut self, x: View<'_>, weights: Vector, out: &mut Activations) {
        let (kernels, epsilon, weights) =
            (self.kernels, self.epsilon, self.weights.vector(weights));
        let run = run_len(x.width);
        let runs = out.reshape(x.tokens(), x.width).chunks_mut(run).zip(x.values.chunks(run));
        self.pool.for_each(runs, |(out, values)| {
            out.copy_from_slice(values);
            out.chunks_mut(x.width).for_each(|token| kernels.rms_norm(token, weights, epsilon));
        });
    }

    /// `total += scale * values`.
    pub fn add(&mut self, total: &mut Activations, scale: f32, values: &Activations) {
        self.update(total, values, |kernels, total, values| {
            kernels.add_scaled(total, scale, values)
        });
    }

    pub fn scale(&mut self, values: &mut Activations, factor: f32) {
        values.values_mut().iter_mut().for_each(|value| *value *= factor);
    }

    /// `values *= activation(gates)`.
    pub fn gate(&mut self, activation: Activation, gates: &Activations, values: &mut Activations) {
        self.update(values, gates, |kernels, values, gates| {
            kernels.gate(activation, gates, values)
        });
    }

    /// Multiplies each token by the sigmoid of its one gate.
    pub fn gate_tokens(&mut self, gates: &Activations, values: &mut Activations) {
        let width = values.view().width;
        for (token, &gate) in values.values_mut().chunks_mut(width).zip(gates.view().values) {
            let factor = nibmul_kernels::sigmoid(gate);
            token.iter_mut().for_each(|value| *value *= factor);
        }
    }

    fn update(
        &mut self,
        out: &mut Activations,
        input: &Activations,
        op: impl Fn(Kernels, &mut [f32], &[f32]) + Sync,
    ) {
        let (kernels, run) = (self.kernels, run_len(input.view().width));
        let runs = out.values_mut().chunks_mut(run).zip(input.view().values.chunks(run));
        self.pool.for_each(runs, |(out, input)| op(kernels, out, input));
    }
}

/// The tokens that are worth handing to another thread for a cheap operation.
fn run_tokens(width: usize) -> usize {
    (16_384 / width).max(1)
}

fn run_len(width: usize) -> usize {
    run_tokens(width) * width
}
