//! Kernels on a thread pool. How the work is shared out never changes a bit of it.

use nibmul_kernels::Kernels;

use super::experts::Routing;
use super::project::Encoded;
use super::{Activations, View, attention};
use crate::device::{Batch, Demands, Pool, RopeTables, Rotary, pool};
use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::{Table, Vector, Weights};

/// The memory that operations use between their inputs and their outputs.
pub(super) struct Scratch {
    pub encoded: Encoded,
    /// A RoPE table for each token of the batch.
    pub rotations: Buffer<f32>,
    /// Attention's queries and results, for each thread.
    pub tiles: Buffer<f32>,
    pub routing: Routing,
}

impl Scratch {
    fn new(arena: &mut Arena, demands: &Demands, batch: usize, threads: usize) -> Self {
        Self {
            encoded: Encoded::new(arena, batch, demands.width.max(demands.mixed)),
            rotations: arena.take(batch * 2 * demands.rotary.dimensions),
            tiles: arena.take(threads * attention::TILE_LEN),
            routing: Routing::new(arena, demands, batch),
        }
    }
}

pub(super) struct Cores {
    pub kernels: Kernels,
    pub weights: Weights,
    pub pool: Pool,
    pub scratch: Scratch,
    pub epsilon: f32,
    pub rotary: Rotary,
    rope_tables: RopeTables,
}

impl Cores {
    /// The memory that `new` takes, besides the weights.
    pub fn bytes(demands: &Demands, batch: usize, threads: usize) -> u64 {
        Arena::measure(|arena| Scratch::new(arena, demands, batch, threads))
            + (threads * pool::STACK_BYTES) as u64
    }

    pub fn new(
        kernels: Kernels,
        pool: Pool,
        weights: Weights,
        demands: &Demands,
        batch: usize,
    ) -> Result<Self> {
        let (rotary, epsilon) = (demands.rotary.clone(), demands.epsilon);
        let scratch = Arena::allocate(Pages::Huge, |arena| {
            Scratch::new(arena, demands, batch, pool.threads())
        })?;
        let rope_tables = rotary.tables(rotary.divisors.map(|vector| weights.vector(vector)));
        Ok(Self { kernels, weights, pool, scratch, epsilon, rotary, rope_tables })
    }

    pub fn embed(
        &mut self,
        table: &Table,
        scale: f32,
        Batch { tokens, spans }: Batch<'_>,
        x: &mut Activations,
    ) -> Result<()> {
        let positions = spans.iter().flat_map(|span| span.position..span.position + span.tokens);
        let rotations = self.scratch.rotations.chunks_mut(self.rope_tables.table_len());
        let rows = x.reshape(tokens.len(), table.extent.columns).chunks_mut(table.extent.columns);
        for ((&token, position), (row, rotation)) in
            tokens.iter().zip(positions).zip(rows.zip(rotations))
        {
            self.weights.embedding(table, token as usize, row)?;
            row.iter_mut().for_each(|value| *value *= scale);
            self.rope_tables.fill(position, rotation);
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

    /// Multiplies each token by the sigmoid of its one gate.
    pub fn gate_tokens(&mut self, gates: &Activations, values: &mut Activations) {
        let width = values.view().width;
        for (token, &gate) in values.values_mut().chunks_mut(width).zip(gates.view().values) {
            let factor = nibmul_kernels::sigmoid(gate);
            token.iter_mut().for_each(|value| *value *= factor);
        }
    }

    pub fn update(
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
pub(super) fn run_tokens(width: usize) -> usize {
    (16_384 / width).max(1)
}

fn run_len(width: usize) -> usize {
    run_tokens(width) * width
}
