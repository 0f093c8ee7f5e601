//! The kernels' safe entry points: each checks its lengths, then dispatches.

use crate::encoding::{Q8x32, Q8x256};
use crate::format::with_block;
use crate::scalar::delta::{STRIPE, TAPS};
use crate::set::dispatch;
use crate::{Encoding, Grid, Input, Kernels, Matrix, Rope};

/// The function that a gate passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)`. A closed gate gives +0 whatever it is multiplied by.
    Relu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// GELU in its tanh approximation: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    Gelu,
    /// The SwiGLU of gpt-oss: `x * sigmoid(1.702 * x)`, with `x` at most 7. The value that it
    /// multiplies is first clamped to ±7, and then raised by 1.
    ClampedSwiglu,
}

/// Every kernel panics if its arguments disagree in length.
impl Kernels {
    /// Strips of a matrix whose rows are a multiple of this waste no lanes.
    pub const ROW_TILE: usize = 32;
    /// The taps of [`Kernels::convolve`].
    pub const CONVOLUTION_TAPS: usize = TAPS;
    /// The head size in [`Kernels::delta_step`] must be a multiple of this.
    pub const DELTA_SIZE_STEP: usize = STRIPE;

    /// Prepares activations, in whole blocks, for [`Kernels::matmul`].
    pub fn encode(self, encoding: Encoding, values: &[f32], words: &mut [u32]) {
        assert!(values.len().is_multiple_of(encoding.block_len()), "values are not whole blocks");
        assert_eq!(words.len(), encoding.words(values.len()));
        match encoding {
            Encoding::F32 => words.copy_from_slice(bytemuck::cast_slice(values)),
            Encoding::Q8x32 => dispatch!(self, encode::encode::<Q8x32>(values, words)),
            Encoding::Q8x256 => dispatch!(self, encode::encode::<Q8x256>(values, words)),
        }
    }

    /// Writes the product of every row of `matrix` with every token of `input`.
    ///
    /// An output depends on its own row and token alone, so the work can be cut up in any way.
    pub fn matmul(self, matrix: Matrix<'_>, input: Input<'_>, out: Grid<'_>) {
        assert_eq!((matrix.format.encoding(), matrix.columns), (input.encoding, input.columns));
        assert_eq!((out.tokens(), out.width()), (input.tokens(), matrix.rows()));
        with_block!(matrix.format, B =>
            float: dispatch!(self, float_matmul::matmul::<B>(matrix, input, out)),
            quantized: {
                #[cfg(target_arch = "x86_64")]
                let Some((matrix, out)) = crate::x86::matmul::<B>(self.0, matrix, input, out) else { return };
                dispatch!(self, matmul::matmul::<B>(matrix, input, out))
            }
        )
    }

    /// Reads `bytes` as fast as this core can, to measure the memory's bandwidth. Returns the
    /// bitwise or of their 32-bit words, leaving out what follows the last whole 256 bytes.
    pub fn stream(self, bytes: &[u8]) -> u32 {
        let whole = &bytes[..bytes.len() - bytes.len() % 256];
        dispatch!(self, vector::stream(whole))
    }

    /// The sum of the squares of `values`.
    pub fn sum_of_squares(self, values: &[f32]) -> f32 {
        dispatch!(self, vector::sum_of_squares(values))
    }

    /// Divides `values` by their root mean square, and multiplies them by `weights`.
    pub fn rms_norm(self, values: &mut [f32], weights: &[f32], epsilon: f32) {
        assert_eq!(values.len(), weights.len());
        let scale = 1.0 / (self.sum_of_squares(values) / values.len() as f32 + epsilon).sqrt();
        dispatch!(self, vector::scale_by(values, scale, weights));
    }

    /// `total += scale * values`, rounded once.
    pub fn add_scaled(self, total: &mut [f32], scale: f32, values: &[f32]) {
        assert_eq!(total.len(), values.len());
        dispatch!(self, vector::add_scaled(total, scale, values));
    }

    /// `values *= activation(gates)`.
    pub fn gate(self, activation: Activation, gates: &[f32], values: &mut [f32]) {
        assert_eq!(gates.len(), values.len());
        dispatch!(self, vector::gate(activation, gates, values));
    }

    /// Soft-capping: `values = cap * tanh(values / cap)`.
    pub fn soft_cap(self, values: &mut [f32], cap: f32) {
        dispatch!(self, vector::soft_cap(values, cap));
    }

    /// Replaces each value by its [`exp`](crate::exp).
    pub fn exp(self, values: &mut [f32]) {
        dispatch!(self, vector::exponentials(values));
    }

    /// Turns scores into probabilities. One that is over 60 below the largest gets exactly 0.
    pub fn softmax(self, scores: &mut [f32]) {
        let weights = &mut *scores;
        let inverse = 1.0 / dispatch!(self, vector::exponentiate(weights)).sum;
        scores.iter_mut().for_each(|weight| *weight *= inverse);
    }

    /// Rotates the leading dimensions of one head.
    pub fn rotate(self, rope: Rope<'_>, head: &mut [f32]) {
        let rotated = &mut head[..rope.cosines.len()];
        dispatch!(self, vector::rotate(rope, rotated));
    }

    /// One token of a causal convolution per channel, then SiLU.
    ///
    /// `taps` holds four for each channel, oldest first. `history` holds the last three tokens.
    pub fn convolve(self, taps: &[f32], history: &mut [f32], values: &mut [f32]) {
        self.convolve_with_biases(taps, &[], history, values);
    }

    /// The same, with no `biases` or with one for each channel, which is added before the SiLU.
    pub fn convolve_with_biases(
        self,
        taps: &[f32],
        biases: &[f32],
        history: &mut [f32],
        values: &mut [f32],
    ) {
        assert!(biases.is_empty() || biases.len() == values.len());
        assert!(taps.len() == TAPS * values.len() && history.len() == (TAPS - 1) * values.len());
        assert!(values.len().is_multiple_of(STRIPE));
        dispatch!(self, delta::convolve(taps, biases, history, values));
    }

    /// One token of one head of a gated delta net. `value` becomes the head's output.
    ///
    /// `state` starts as zeros, and is updated in place.
    pub fn delta_step(
        self,
        state: &mut [f32],
        [query, key]: [&[f32]; 2],
        value: &mut [f32],
        decay: f32,
        rate: f32,
    ) {
        assert!(query.len() == key.len() && state.len() == key.len() * value.len());
        assert!(!key.is_empty());
        if !value.is_empty() {
            let values = Grid::new(value, value.len());
            self.delta_steps(state, &[[query, key]], [&[decay], &[rate]], values);
        }
    }

    /// [`Kernels::delta_step`] for several `tokens` in turn, each a query and a key. It gives the
    /// same bits, faster.
    pub fn delta_steps(
        self,
        state: &mut [f32],
        tokens: &[[&[f32]; 2]],
        [decays, rates]: [&[f32]; 2],
        values: Grid<'_>,
    ) {
        assert!([decays.len(), rates.len(), values.tokens()] == [tokens.len(); 3]);
        assert!(!state.is_empty() && values.width().is_multiple_of(STRIPE));
        assert!(tokens.as_flattened().iter().all(|x| x.len() * values.width() == state.len()));
        if !tokens.is_empty() {
            dispatch!(self, delta::steps(state, tokens, [decays, rates], values));
        }
    }

    /// [`Kernels::delta_step`] with a decay for each dimension of the key, as in Kimi's delta
    /// attention. Unless it `corrects` what the key recalls, it just adds the value, as Mamba-2 does.
    pub fn scan_step(
        self,
        state: &mut [f32],
        [query, key, decays]: [&[f32]; 3],
        value: &mut [f32],
        rate: f32,
        corrects: bool,
    ) {
        assert!(query.len() == key.len() && state.len() == key.len() * value.len());
        assert!(decays.len() == key.len() && !key.is_empty() && value.len().is_multiple_of(STRIPE));
        dispatch!(self, delta::scan(state, [query, key, decays], value, rate, corrects));
    }
}
