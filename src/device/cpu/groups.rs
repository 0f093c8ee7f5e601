//! The operations that cut each token into groups: moving columns, and mixing residual streams.

use nibmul_kernels::sigmoid;

use super::buffers::View;
use super::cores::{self, Cores, run_tokens};
use crate::program::{Columns, Rope};

impl Cores {
    /// Calls `work` on each token of `out`, with its number.
    pub fn for_each_token(
        &mut self,
        out: &mut [f32],
        width: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let run = run_tokens(width);
        self.pool.for_each(out.chunks_mut(run * width).enumerate(), |(index, tokens)| {
            (index * run..).zip(tokens.chunks_mut(width)).for_each(|(token, out)| work(token, out));
        });
    }

    /// Copies some columns of each group of `x` to column `start` on of that group of `out`.
    pub fn copy_columns(
        &mut self,
        groups: usize,
        (x, from): (View<'_>, Columns),
        (out, width, start): (&mut [f32], usize, usize),
    ) {
        self.for_each_token(out, width, |token, out| {
            for (group, out) in out.chunks_mut(width / groups).enumerate() {
                let columns = &x.part(token, group, x.width / groups)[from.start..][..from.len];
                out[start..][..from.len].copy_from_slice(columns);
            }
        });
    }

    /// Turns the last dimensions of each of a token's `groups` by its table in `rotations`.
    pub fn rotate(
        &mut self,
        rope: &Rope,
        rotations: &[f32],
        [width, groups]: [usize; 2],
        values: &mut [f32],
    ) {
        let (kernels, tables) = (self.kernels, View { values: rotations, width: rope.table_len() });
        self.for_each_token(values, width, |token, heads| {
            let table =
                nibmul_kernels::Rope::new(rope.pairing, tables.part(token, 0, tables.width));
            for head in heads.chunks_mut(width / groups) {
                kernels.rotate(table, &mut head[width / groups - rope.dimensions..]);
            }
        });
    }

    /// Writes the mean of the groups of `x` that are `width` wide.
    pub fn mean(&mut self, x: View<'_>, width: usize, out: &mut [f32]) {
        let (kernels, groups) = (self.kernels, x.width / width);
        self.for_each_token(out, width, |token, out| {
            out.copy_from_slice(x.part(token, 0, width));
            (1..groups).for_each(|group| kernels.add_scaled(out, 1.0, x.part(token, group, width)));
            cores::scale(out, 1.0 / groups as f32);
        });
    }

    /// Adds `y` to each group of `total`, times `scale` and the sigmoid of that group's gate.
    pub fn inject(&mut self, [gates, y]: [View<'_>; 2], scale: f32, total: &mut [f32]) {
        let kernels = self.kernels;
        self.for_each_token(total, gates.width * y.width, |token, total| {
            for (group, &gate) in total.chunks_mut(y.width).zip(gates.part(token, 0, gates.width)) {
                kernels.add_scaled(group, scale * sigmoid(gate), y.part(token, 0, y.width));
            }
        });
    }

    /// See [`Op::Similarity`](crate::program::Op::Similarity).
    pub fn similarity(&mut self, [x, y]: [View<'_>; 2], groups: usize, out: &mut [f32]) {
        let (kernels, len) = (self.kernels, x.width / groups);
        self.for_each_token(out, groups, |token, out| {
            for (group, out) in out.iter_mut().enumerate() {
                let [x, y] = [x, y].map(|all| all.part(token, group, len));
                *out = signed_root(cores::dot(kernels, x, y) / (len as f32).sqrt());
            }
        });
    }
}

/// The published model keeps the root's argument away from 0, where it is steepest.
fn signed_root(x: f32) -> f32 {
    if x == 0.0 { x } else { x.abs().clamp(1e-6, f32::INFINITY).sqrt().copysign(x) }
}
