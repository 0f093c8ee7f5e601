//! The gated delta net, shared between threads by head. A head takes its tokens in order.

use nibmul_kernels::{Activation, Grid, Kernels, exp, sigmoid};

use super::{Cores, View};
use crate::device::Recurrence;

impl Cores {
    /// Turns one sequence's `channels` into its queries, keys and values.
    pub fn convolve(&mut self, net: &Recurrence, state: &mut [f32], channels: Grid<'_>) {
        let Self { kernels, weights, pool, epsilon, .. } = self;
        let (size, tokens, history) =
            (net.size, channels.tokens(), &mut state[..net.history_len()]);
        let taps = weights.vector(net.taps).chunks(Kernels::CONVOLUTION_TAPS * size);
        let histories = history.chunks_mut((Kernels::CONVOLUTION_TAPS - 1) * size);
        let strips = channels.strips(size);
        pool.for_each(
            strips.zip(taps.zip(histories)).enumerate(),
            |(head, (mut strip, (taps, history)))| {
                for token in 0..tokens {
                    let values = strip.token(token);
                    kernels.convolve(taps, history, values);
                    if head < 2 * net.key_heads {
                        let length =
                            if head < net.key_heads { 1.0 / (size as f32).sqrt() } else { 1.0 };
                        let scale = length / (kernels.sum_of_squares(values) + *epsilon).sqrt();
                        values.iter_mut().for_each(|value| *value *= scale);
                    }
                }
            },
        );
    }

    /// Advances its `state` over them. `steps` and `rates` have one value for each head.
    pub fn recur(
        &mut self,
        net: &Recurrence,
        state: &mut [f32],
        [channels, gates, steps, rates]: [View<'_>; 4],
        out: Grid<'_>,
    ) {
        let Self { kernels, weights, pool, epsilon, .. } = self;
        let (size, tokens, matrices) = (net.size, out.tokens(), &mut state[net.history_len()..]);
        let strips = out.strips(size);
        pool.for_each(
            strips.zip(matrices.chunks_mut(size * size)).enumerate(),
            |(head, (mut strip, matrix))| {
                let key_head = if net.tiled {
                    head % net.key_heads
                } else {
                    head / (net.value_heads / net.key_heads)
                };
                let (decay_rate, bias) =
                    (weights.vector(net.decay_rates)[head], weights.vector(net.step_biases)[head]);
                for token in 0..tokens {
                    let query_and_key = [key_head, net.key_heads + key_head]
                        .map(|at| channels.part(token, at, size));
                    let decay = exp(decay_rate * softplus(steps.part(token, head, 1)[0] + bias));
                    let value = strip.token(token);
                    value.copy_from_slice(channels.part(token, 2 * net.key_heads + head, size));
                    kernels.delta_step(
                        matrix,
                        query_and_key,
                        value,
                        decay,
                        sigmoid(rates.part(token, head, 1)[0]),
                    );
                    kernels.rms_norm(value, weights.vector(net.norm), *epsilon);
                    kernels.gate(Activation::Silu, gates.part(token, head, size), value);
                }
            },
        );
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(exp(x)) }
}
