//! The layers that keep a state. Each runs in two batches, so that the state is stored and read again.

use nibmul_kernels::{Activation, Kernels, exp, sigmoid};

use super::rig::{CPU, EPSILON, FLOATS, Rig, dot};
use crate::{Convolution, DeltaNet, DeltaShape, Gpu, Region, Result, Scan, ScanRule};

const TAPS: usize = Kernels::CONVOLUTION_TAPS;
const TOKENS: usize = 4;

fn softplus(x: f32) -> f32 {
    exp(x).ln_1p()
}

fn with_length(values: &[f32], length: f32) -> Vec<f32> {
    let scale = length / (dot(values, values) + EPSILON).sqrt();
    values.iter().map(|value| value * scale).collect()
}

impl Rig<'_> {
    /// `record` gets a function that finds its batch's rows in a region that has every token's.
    fn in_two_batches(
        &mut self,
        expected: &[f32],
        record: impl Fn(&mut Gpu, &dyn Fn(Region) -> Region, Region),
    ) -> Result<()> {
        let out = self.output(expected.len())?;
        for tokens in [0..TOKENS - 1, TOKENS - 1..TOKENS] {
            let rows = |all: Region| all.rows(tokens.clone(), all.bytes / 4 / TOKENS);
            self.span(tokens.start, tokens.len())?;
            record(self.gpu, &rows, rows(out));
        }
        self.expect(out, expected, FLOATS)
    }

    pub fn convolution(&mut self) -> Result<()> {
        let (channels, stride) = (32, (TAPS - 1) * 32);
        let (mut expected, values) = self.input(TOKENS * channels)?;
        let (taps, taps_on_gpu) = self.input(TAPS * channels)?;
        let history = &mut vec![0.0; stride];
        expected.chunks_mut(channels).for_each(|token| CPU.convolve(&taps, history, token));

        let states = self.zeros(stride)?;
        let layer =
            Convolution { channels, dilation: 1, taps: taps_on_gpu, biases: None, states, stride };
        self.in_two_batches(&expected, |gpu, rows, out| gpu.convolve(&layer, rows(values), out))
    }

    pub fn delta_net(&mut self, size: usize) -> Result<()> {
        let (mut channels, channels_on_gpu) = self.input(TOKENS * 3 * size)?;
        let (gates, gates_on_gpu) = self.input(TOKENS * size)?;
        let ((alphas, alphas_on_gpu), (betas, betas_on_gpu)) =
            (self.input(TOKENS)?, self.input(TOKENS)?);
        let ((taps, taps_on_gpu), (norm, norm_on_gpu)) =
            (self.input(TAPS * 3 * size)?, self.input(size)?);
        let (decay_rate, bias) = (-0.3, 0.2);
        let (history, state) = (&mut vec![0.0; (TAPS - 1) * 3 * size], &mut vec![0.0; size * size]);
        let mut expected = Vec::new();
        for (token, channels) in channels.chunks_mut(3 * size).enumerate() {
            CPU.convolve(&taps, history, channels);
            let query = with_length(&channels[..size], 1.0 / (size as f32).sqrt());
            let key = with_length(&channels[size..2 * size], 1.0);
            let (value, decay) =
                (&mut channels[2 * size..], exp(decay_rate * softplus(alphas[token] + bias)));
            CPU.delta_step(state, [&query, &key], value, decay, sigmoid(betas[token]));
            CPU.rms_norm(value, &norm, EPSILON);
            CPU.gate(Activation::Silu, &gates[token * size..][..size], value);
            expected.extend_from_slice(value);
        }

        let shape = DeltaShape { key_heads: 1, value_heads: 1, size };
        let layer = DeltaNet {
            shape,
            states: self.zeros(shape.state_words())?,
            stride: shape.state_words(),
            tiled: false,
            taps: taps_on_gpu,
            decay_rates: self.put(&[decay_rate])?,
            alpha_biases: self.put(&[bias])?,
            norm: norm_on_gpu,
            epsilon: EPSILON,
            gate: Activation::Silu,
        };
        let inputs = [channels_on_gpu, gates_on_gpu, alphas_on_gpu, betas_on_gpu];
        self.in_two_batches(&expected, |gpu, rows, out| {
            gpu.delta_net(&layer, inputs.map(rows), out)
        })
    }

    /// Mamba-2's rule, and then KDA's.
    pub fn scan(&mut self, size: usize) -> Result<()> {
        let (value_size, decay_rate, skip, lower_bound) = (32, -0.7, 0.4, -2.0);
        let inputs = [size, size, value_size, size, 1].map(|width| self.noise(TOKENS * width));
        let [queries, keys, values, logits, rates] = &inputs;
        let mut on_gpu = [Region::default(); 5];
        for (region, values) in on_gpu.iter_mut().zip(&inputs) {
            *region = self.put(values)?;
        }
        let (biases, decay_biases) = self.input(size)?;
        let mamba = ScanRule::Mamba { skips: self.put(&[skip])? };
        for rule in [mamba, ScanRule::Kda { lower_bound, epsilon: EPSILON }] {
            let (state, mut expected) = (&mut vec![0.0; size * value_size], values.clone());
            for (token, result) in expected.chunks_mut(value_size).enumerate() {
                let [query, key, logits] =
                    [queries, keys, logits].map(|it| &it[token * size..][..size]);
                if let ScanRule::Mamba { .. } = rule {
                    let rate = softplus(rates[token] + biases[0]);
                    let decays = vec![exp(decay_rate * rate); size];
                    CPU.scan_step(state, [query, key, &decays], result, rate, false);
                    CPU.add_scaled(result, skip, &values[token * value_size..][..value_size]);
                } else {
                    let decay =
                        |(logit, bias)| exp(lower_bound * sigmoid(-decay_rate * (logit + bias)));
                    let decays = Vec::from_iter(logits.iter().zip(&biases).map(decay));
                    let (query, key) =
                        (with_length(query, 1.0 / (size as f32).sqrt()), with_length(key, 1.0));
                    CPU.scan_step(
                        state,
                        [&query, &key, &decays],
                        result,
                        sigmoid(rates[token]),
                        true,
                    );
                }
            }

            let layer = Scan {
                heads: 1,
                key_heads: 1,
                key_size: size,
                value_size,
                rule,
                decay_rates: self.put(&[decay_rate])?,
                decay_biases,
                states: self.zeros(state.len())?,
                stride: state.len(),
            };
            self.in_two_batches(&expected, |gpu, rows, out| {
                gpu.scan(&layer, on_gpu.map(rows), out)
            })?;
        }
        Ok(())
    }
}
