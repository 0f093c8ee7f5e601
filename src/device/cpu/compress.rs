//! The compressor, which pools blocks of positions with an online softmax in each channel.

use nibmul_kernels::{Kernels, KvHead};

use super::buffers::View;
use super::cores::Cores;
use crate::program::{Compress, Compressor};

/// For one channel: the largest gate, the sum of the weights relative to it, and the weighted values.
type Pooled = [f32; 3];

/// Takes the positions of `others` into `pooled`.
fn merge(kernels: Kernels, pooled: &mut [Pooled], others: &[Pooled]) {
    let smaller = &mut [0.0; KvHead::MAX_SIZE][..pooled.len()];
    for (smaller, (own, other)) in smaller.iter_mut().zip(pooled.iter().zip(others)) {
        *smaller = -(other[0] - own[0]).abs();
    }
    kernels.exp(smaller);
    for (&smaller, (own, &other)) in smaller.iter().zip(pooled.iter_mut().zip(others)) {
        let ([largest, sum, total], less) =
            if other[0] > own[0] { (other, *own) } else { (*own, other) };
        *own = [largest, sum + less[1] * smaller, total + less[2] * smaller];
    }
}

impl Cores {
    /// Runs one sequence's tokens, from this `position` on.
    pub fn compress(
        &self,
        op: &Compress,
        (state, position): (&mut [f32], usize),
        [values, gates]: [View<'_>; 2],
        out: &mut [f32],
    ) {
        let (Compressor { ratio, series, biases }, size) = (op.compressor, op.out.width);
        let biases = View { values: self.weights.vector(biases), width: gates.width };
        let (current, before) = state.as_chunks_mut::<3>().0.split_at_mut(series * size);
        let fresh = &mut [[0.0; 3]; KvHead::MAX_SIZE][..size];
        for (token, out) in out.chunks_mut(size).enumerate() {
            let place = (position + token) % ratio;
            for (index, pooled) in current.chunks_mut(size).enumerate() {
                let [values, gates] = [values, gates].map(|all| all.part(token, index, size));
                let inputs = gates.iter().zip(biases.part(place, index, size)).zip(values);
                for (fresh, ((gate, bias), &value)) in fresh.iter_mut().zip(inputs) {
                    *fresh = [gate + bias, 1.0, value];
                }
                if place == 0 {
                    pooled.copy_from_slice(fresh)
                } else {
                    merge(self.kernels, pooled, fresh)
                }
            }
            if place + 1 < ratio {
                out.fill(0.0);
                continue;
            }
            let last = &mut current[(series - 1) * size..];
            if series > 1 && position + token >= ratio {
                merge(self.kernels, last, before);
            }
            out.iter_mut().zip(last).for_each(|(out, [_, sum, total])| *out = *total / *sum);
            before.copy_from_slice(&current[..size]);
        }
    }
}
