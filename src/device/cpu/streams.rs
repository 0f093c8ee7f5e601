//! Manifold-constrained hyper-connections: the weights that mix the residual streams, and the mixing.

use nibmul_kernels::sigmoid;

use super::buffers::View;
use super::cores::Cores;
use crate::program::{STREAMS, Sinkhorn};

/// Divides some numbers by their sum.
fn normalize(matrix: &mut [f32], cells: impl Iterator<Item = usize> + Clone, epsilon: f32) {
    let sum = cells.clone().map(|cell| matrix[cell]).sum::<f32>() + epsilon;
    cells.for_each(|cell| matrix[cell] /= sum);
}

impl Cores {
    /// See [`StreamWeights`](crate::program::StreamWeights).
    pub fn stream_weights(&mut self, sinkhorn: &Sinkhorn, logits: View<'_>, out: &mut [f32]) {
        let Self { kernels, weights, pool } = self;
        let &Sinkhorn { iterations, epsilon, .. } = sinkhorn;
        let [scales, biases] = [sinkhorn.scales, sinkhorn.biases].map(|it| weights.vector(it));
        let tokens = out.chunks_mut(logits.width).zip(logits.values.chunks(logits.width));
        pool.for_each(tokens, |(out, logits)| {
            for (at, out) in out.iter_mut().enumerate() {
                let logit = logits[at] * scales[(at / STREAMS).min(2)] + biases[at];
                *out = match at / STREAMS {
                    0 => sigmoid(logit) + epsilon,
                    1 => 2.0 * sigmoid(logit),
                    _ => logit,
                };
            }
            let Some(matrix) = out.get_mut(2 * STREAMS..) else { return };
            matrix.chunks_mut(STREAMS).for_each(|row| kernels.softmax(row));
            matrix.iter_mut().for_each(|cell| *cell += epsilon);
            for iteration in 0..iterations {
                for row in (0..STREAMS).filter(|_| iteration > 0) {
                    normalize(matrix, row * STREAMS..(row + 1) * STREAMS, epsilon);
                }
                for column in 0..STREAMS {
                    normalize(matrix, (column..STREAMS * STREAMS).step_by(STREAMS), epsilon);
                }
            }
        });
    }

    /// See [`Remix`](crate::program::Remix).
    pub fn remix(
        &mut self,
        [streams, weights]: [View<'_>; 2],
        block: Option<View<'_>>,
        out: &mut [f32],
    ) {
        let (kernels, width) = (self.kernels, streams.width / STREAMS);
        self.for_each_token(out, block.map_or(width, |_| streams.width), |token, out| {
            let weights = weights.part(token, 0, weights.width);
            out.fill(0.0);
            for (new, out) in out.chunks_mut(width).enumerate() {
                if let Some(block) = block {
                    kernels.add_scaled(out, weights[STREAMS + new], block.part(token, 0, width));
                }
                for old in 0..STREAMS {
                    let weight = weights[block.map_or(old, |_| (2 + old) * STREAMS + new)];
                    kernels.add_scaled(out, weight, streams.part(token, old, width));
                }
            }
        });
    }
}
