//! The delta net, from its convolution to its gate, is within 1e-4 of the CPU's. How the tokens are
//! batched changes no bit.

use fastrand::Rng;
use nibmul_cuda::{DeltaNet, DeltaShape, Variant};
use nibmul_kernels::{Activation, exp, sigmoid};
use proptest::prelude::*;

use crate::passes::{batches, gather, rows, scatter};
use crate::problems::{seeded, uniform};
use crate::rig::{Rig, SCALAR, assert_same_bits, assert_within};

const LEN: usize = 40;
const EPSILON: f32 = 1e-6;

struct Problem {
    shape: DeltaShape,
    tiled: bool,
    /// Channels, gates, alphas and betas.
    projected: [Vec<f32>; 4],
    /// Taps, decay rates, biases of alpha and the norm.
    vectors: [Vec<f32>; 4],
}

impl Problem {
    fn new(rng: &mut Rng, shape: DeltaShape, tiled: bool) -> Self {
        let DeltaShape { key_heads, value_heads: heads, size } = shape;
        let channels = (2 * key_heads + heads) * size;
        let mut vectors = [4 * channels, heads, heads, size].map(|len| uniform(rng, len, 1.0));
        vectors[1].iter_mut().for_each(|rate| *rate = -rate.abs());
        let projected =
            [channels, heads * size, heads, heads].map(|width| uniform(rng, 2 * LEN * width, 2.0));
        Self { shape, tiled, projected, vectors }
    }

    fn on_cpu(&self) -> Vec<f32> {
        let DeltaShape { key_heads, value_heads, size } = self.shape;
        let ([_, gates, alphas, betas], [taps, decay_rates, biases, norm]) =
            (&self.projected, &self.vectors);
        let (mut history, mut states, mut out) = (vec![], vec![], vec![]);
        for row in 0..2 * LEN {
            let mut channels = gather(&self.projected[0], LEN, &[row]);
            if row % LEN == 0 {
                (history, states) =
                    (vec![0.0; 3 * channels.len()], vec![0.0; value_heads * size * size]);
            }
            SCALAR.convolve(taps, &mut history, &mut channels);
            for (head, values) in channels.chunks_mut(size).take(2 * key_heads).enumerate() {
                let length = if head < key_heads { 1.0 / (size as f32).sqrt() } else { 1.0 };
                let scale = length / (SCALAR.sum_of_squares(values) + EPSILON).sqrt();
                values.iter_mut().for_each(|value| *value *= scale);
            }
            for (head, state) in states.chunks_mut(size * size).enumerate() {
                let key_head =
                    if self.tiled { head % key_heads } else { head / (value_heads / key_heads) };
                let [query, key, value] = [key_head, key_heads + key_head, 2 * key_heads + head]
                    .map(|at| &channels[at * size..][..size]);
                let (at, mut value) = (row * value_heads + head, value.to_vec());
                let decay = exp(decay_rates[head] * exp(alphas[at] + biases[head]).ln_1p());
                SCALAR.delta_step(state, [query, key], &mut value, decay, sigmoid(betas[at]));
                SCALAR.rms_norm(&mut value, norm, EPSILON);
                SCALAR.gate(Activation::Silu, &gates[at * size..][..size], &mut value);
                out.extend(value);
            }
        }
        out
    }

    fn on_gpu(&self, rig: &mut Rig, rng: &mut Rng) -> Vec<f32> {
        let (shape, stride) = (self.shape, self.shape.state_words() + 64);
        let [taps, decay_rates, alpha_biases, norm] =
            self.vectors.each_ref().map(|values| rig.put(values));
        let states = rig.put(&vec![0f32; stride + shape.state_words()]);
        let net = DeltaNet {
            shape,
            states,
            stride,
            tiled: self.tiled,
            taps,
            decay_rates,
            alpha_biases,
            norm,
            epsilon: EPSILON,
            gate: Activation::Silu,
        };
        let mut all = vec![f32::NAN; self.projected[1].len()];
        for spans in batches(rng, LEN, LEN) {
            let rows = rows(&spans, LEN);
            let inputs =
                self.projected.each_ref().map(|values| rig.put(&gather(values, LEN, &rows)));
            let out = rig.poison(inputs[1].bytes() / 4);
            rig.0.set_spans([&spans, &[]]).unwrap();
            rig.0.delta_net(&net, inputs, out);
            scatter(&mut all, &rows, &rig.get(out));
        }
        all
    }
}

proptest! {
    #![proptest_config(seeded(1))]

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn every_size_matches_scalar(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        let plain = Some(Variant::PlainRecurrence);
        for (variant, size, tiled) in [(None, 32, true), (None, 64, false), (None, 128, true), (plain, 32, false), (plain, 64, true)] {
            rig.select(variant);
            let problem = Problem::new(rng, DeltaShape { key_heads: 2, value_heads: 4, size }, tiled);
            let first = problem.on_gpu(rig, rng);
            assert_within(&first, &problem.on_cpu(), 1e-4);
            assert_same_bits(&problem.on_gpu(rig, rng), &first);
        }
    }
}
