//! The gated delta net and the causal convolution, shared between threads by head or by channel.
//! Each takes its tokens in order.

use nibmul_kernels::{Grid, Kernels, exp, sigmoid};

use super::buffers::View;
use super::cores::{Cores, softplus};
use super::scan::set_length;
use crate::program::{Convolution, DeltaNet};

impl Cores {
    /// Convolves one sequence's `channels` in place, which gives its queries, keys and values.
    pub fn convolve(&mut self, net: &DeltaNet, state: &mut [f32], channels: Grid<'_>) {
        let Self { kernels, weights, pool } = self;
        let (size, tokens, history) =
            (net.head_size, channels.tokens(), &mut state[..net.conv_state_len()]);
        let taps = weights.vector(net.conv_taps).chunks(Kernels::CONVOLUTION_TAPS * size);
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
                        set_length(*kernels, values, length, net.norm.epsilon);
                    }
                }
            },
        );
    }

    /// Convolves one sequence's `channels` in place, from this `position` on.
    pub fn convolve_dilated(
        &mut self,
        op: &Convolution,
        state: &mut [f32],
        position: usize,
        channels: Grid<'_>,
    ) {
        const STRIP: usize = 32 * Kernels::DELTA_SIZE_STEP;
        const KEPT: usize = Kernels::CONVOLUTION_TAPS - 1;
        let Self { kernels, weights, pool } = self;
        let taps = weights.vector(op.taps).chunks(Kernels::CONVOLUTION_TAPS * STRIP);
        let histories = state.chunks_mut(op.dilation * KEPT * STRIP);
        let strips = channels.strips(STRIP).zip(taps.zip(histories)).enumerate();
        pool.for_each(strips, |(index, (mut strip, (taps, histories)))| {
            let own = index * STRIP..index * STRIP + strip.width();
            let biases = op.biases.map_or(&[][..], |biases| &weights.vector(biases)[own]);
            let len = KEPT * strip.width();
            // Positions that are `dilation` apart make an ordinary convolution of their own.
            for token in 0..strip.tokens() {
                let history = &mut histories[(position + token) % op.dilation * len..][..len];
                kernels.convolve_with_biases(taps, biases, history, strip.token(token));
            }
        });
    }

    /// Advances its `state` over those by the delta rule. `alphas` and `betas` have one value for each head.
    pub fn delta_rule(
        &mut self,
        net: &DeltaNet,
        state: &mut [f32],
        [channels, gates, alphas, betas]: [View<'_>; 4],
        out: Grid<'_>,
    ) {
        // So many tokens' queries and keys stay cached while each stripe of the state passes over them.
        const RUN: usize = 16;
        let Self { kernels, weights, pool } = self;
        let (size, matrices) = (net.head_size, &mut state[net.conv_state_len()..]);
        let strips = out.strips(size);
        pool.for_each(
            strips.zip(matrices.chunks_mut(size * size)).enumerate(),
            |(head, (strip, matrix))| {
                let key_head = if net.tiled {
                    head % net.key_heads
                } else {
                    head / (net.value_heads / net.key_heads)
                };
                let (decay_rate, bias) =
                    (weights.vector(net.decay_rates)[head], weights.vector(net.alpha_biases)[head]);
                for (run, mut values) in strip.runs(RUN).enumerate() {
                    let (mut inputs, mut decays, mut rates) =
                        ([[&[][..]; 2]; RUN], [0.0; RUN], [0.0; RUN]);
                    let count = values.tokens();
                    for (at, token) in (0..count).zip(run * RUN..) {
                        inputs[at] = [key_head, net.key_heads + key_head]
                            .map(|head| channels.part(token, head, size));
                        decays[at] =
                            exp(decay_rate * softplus(alphas.part(token, head, 1)[0] + bias));
                        rates[at] = sigmoid(betas.part(token, head, 1)[0]);
                        values.token(at).copy_from_slice(channels.part(
                            token,
                            2 * net.key_heads + head,
                            size,
                        ));
                    }
                    let factors = [&decays[..count], &rates[..count]];
                    kernels.delta_steps(matrix, &inputs[..count], factors, values.reborrow());
                    for (at, token) in (0..count).zip(run * RUN..) {
                        let value = values.token(at);
                        kernels.rms_norm(value, weights.vector(net.norm.weight), net.norm.epsilon);
                        kernels.gate(net.gate, gates.part(token, head, size), value);
                    }
                }
            },
        );
    }
}
