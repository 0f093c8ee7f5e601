//! Kernels on a thread pool, and the operations that work on each number or each token alone.
//!
//! How the work is shared out never changes a bit of it.

use nibmul_kernels::{Activation, Encoding, Format, Grid, Input, Kernels, Matrix, exp, sigmoid};

use super::buffers::View;
use crate::device::pool::{Pool, rows_of_node};
use crate::error::Result;
use crate::program::{Embed, Norm};
use crate::weights::{Vector, Weights};

pub(super) struct Cores {
    pub kernels: Kernels,
    pub pool: Pool,
    pub weights: Weights,
}

/// The tokens that are worth handing to another thread for a cheap operation.
pub(super) fn run_tokens(width: usize) -> usize {
    (16_384 / width).max(1)
}

impl Cores {
    /// Moves each NUMA node's rows of the resident weights to it.
    pub fn new(kernels: Kernels, pool: Pool, weights: Weights) -> Self {
        for (index, node) in pool.nodes().iter().enumerate() {
            for (extent, bytes) in weights.resident_tensors() {
                let rows = rows_of_node(extent.rows, index, pool.nodes().len());
                node.attract(
                    &bytes[rows.start * extent.row_bytes()..rows.end * extent.row_bytes()],
                );
            }
        }
        Self { kernels, pool, weights }
    }

    pub fn embed(&mut self, embed: &Embed, tokens: &[u32], out: &mut [f32]) -> Result<()> {
        for (&token, row) in tokens.iter().zip(out.chunks_mut(embed.table.columns)) {
            self.weights.embedding(&embed.table, token as usize, row)?;
            scale(row, embed.scale);
        }
        Ok(())
    }

    pub fn rms_norm(&mut self, x: View<'_>, norm: Norm, groups: usize, out: &mut [f32]) {
        let (kernels, len) = (self.kernels, x.width / groups);
        let weights = self.weights.vector(norm.weight).chunks(len);
        for_each_run(&mut self.pool, out, x, |out, values| {
            out.copy_from_slice(values);
            for (group, weights) in out.chunks_mut(len).zip(weights.clone().cycle()) {
                kernels.rms_norm(group, weights, norm.epsilon);
            }
        });
    }

    pub fn layer_norm(&mut self, x: View<'_>, norm: Norm, biases: Vector, out: &mut [f32]) {
        let (kernels, [weights, biases]) =
            (self.kernels, [norm.weight, biases].map(|it| self.weights.vector(it)));
        for_each_run(&mut self.pool, out, x, |out, values| {
            for (out, values) in out.chunks_mut(x.width).zip(values.chunks(x.width)) {
                let mean = values.iter().sum::<f32>() / x.width as f32;
                out.iter_mut().zip(values).for_each(|(out, value)| *out = value - mean);
                kernels.rms_norm(out, weights, norm.epsilon);
                kernels.add_scaled(out, 1.0, biases);
            }
        });
    }

    pub fn soft_cap(&mut self, values: &mut [f32], cap: f32) {
        let kernels = self.kernels;
        self.pool.for_each(values.chunks_mut(run_tokens(1)), |run| kernels.soft_cap(run, cap));
    }

    /// `total += scale * y`.
    pub fn add(&mut self, total: &mut [f32], scale: f32, y: View<'_>) {
        let kernels = self.kernels;
        for_each_run(&mut self.pool, total, y, |total, y| kernels.add_scaled(total, scale, y));
    }

    /// `values *= activation(gates)`.
    pub fn gate(&mut self, activation: Activation, gates: View<'_>, values: &mut [f32]) {
        let kernels = self.kernels;
        for_each_run(&mut self.pool, values, gates, |values, gates| {
            kernels.gate(activation, gates, values);
        });
    }
}

pub(super) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub(super) fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(exp(x)) }
}

/// The product of a matrix of one row with one token.
pub(super) fn dot(kernels: Kernels, x: &[f32], y: &[f32]) -> f32 {
    let row = Matrix::new(Format::F32, x.len(), bytemuck::cast_slice(x));
    let mut product = [0.0];
    let token = Input::new(Encoding::F32, y.len(), bytemuck::cast_slice(y));
    kernels.matmul(row, token, Grid::new(&mut product, 1));
    product[0]
}

/// Multiplies each token by the sigmoid of its one gate.
pub(super) fn gate_tokens(gates: View<'_>, values: &mut [f32], width: usize) {
    for (token, &gate) in values.chunks_mut(width).zip(gates.values) {
        scale(token, sigmoid(gate));
    }
}

/// Calls `work` on runs of whole tokens of `out` and of `input`, which have the same shape.
fn for_each_run(
    pool: &mut Pool,
    out: &mut [f32],
    input: View<'_>,
    work: impl Fn(&mut [f32], &[f32]) + Sync,
) {
    let run = run_tokens(input.width) * input.width;
    pool.for_each(out.chunks_mut(run).zip(input.values.chunks(run)), |(out, input)| {
        work(out, input)
    });
}
