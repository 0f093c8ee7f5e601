//! The recurrences of Mamba-2 and of Kimi's delta attention, shared between threads by head.

use nibmul_kernels::{Activation, Grid, Kernels, exp, sigmoid};

use super::buffers::View;
use super::cores::{self, Cores, softplus};
use crate::program::{Scan, ScanRule};

impl Cores {
    /// Advances one sequence's `state` over its tokens.
    pub fn scan(&mut self, scan: &Scan, state: &mut [f32], inputs: [View<'_>; 5], out: Grid<'_>) {
        let Self { kernels, weights, pool } = self;
        let &Scan { heads, key_heads, key_size: size, value_size, .. } = scan;
        let [queries, keys, values, decay_logits, rate_logits] = inputs;
        let [decay_rates, biases] =
            [scan.decay_rates, scan.decay_biases].map(|it| weights.vector(it));
        let strips =
            out.strips(value_size).zip(state.chunks_mut(scan.state_len() / heads)).enumerate();
        pool.for_each(strips, |(head, (mut strip, matrix))| {
            let mut room = [[0.0; Scan::MAX_SIZE]; 4];
            let [query, key, decays, logits] = room.each_mut().map(|it| &mut it[..size]);
            let result = &mut [0.0; Scan::MAX_SIZE][..scan.padded_value_size()];
            for token in 0..strip.tokens() {
                query.copy_from_slice(queries.part(token, head / (heads / key_heads), size));
                key.copy_from_slice(keys.part(token, head / (heads / key_heads), size));
                let value = values.part(token, head, value_size);
                result[..value_size].copy_from_slice(value);
                result[value_size..].fill(0.0);
                let rate = rate_logits.part(token, head, 1)[0];
                match scan.rule {
                    ScanRule::Mamba { skips } => {
                        let rate = softplus(rate + biases[head]);
                        decays.fill(exp(decay_rates[head] * rate));
                        kernels.scan_step(matrix, [query, key, decays], result, rate, false);
                        kernels.add_scaled(
                            &mut result[..value_size],
                            weights.vector(skips)[head],
                            value,
                        );
                    }
                    ScanRule::Kda { lower_bound, epsilon } => {
                        set_length(*kernels, query, 1.0 / (size as f32).sqrt(), epsilon);
                        set_length(*kernels, key, 1.0, epsilon);
                        logits.copy_from_slice(decay_logits.part(token, head, size));
                        kernels.add_scaled(logits, 1.0, &biases[head * size..][..size]);
                        cores::scale(logits, -decay_rates[head]);
                        decays.fill(lower_bound);
                        kernels.gate(Activation::Sigmoid, logits, decays);
                        kernels.exp(decays);
                        kernels.scan_step(
                            matrix,
                            [query, key, decays],
                            result,
                            sigmoid(rate),
                            true,
                        );
                    }
                }
                strip.token(token).copy_from_slice(&result[..value_size]);
            }
        });
    }
}

pub(super) fn set_length(kernels: Kernels, values: &mut [f32], length: f32, epsilon: f32) {
    cores::scale(values, length / (kernels.sum_of_squares(values) + epsilon).sqrt());
}
