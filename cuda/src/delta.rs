//! Launching `kernels/delta.cu`.

use std::ffi::CStr;

use nibmul_kernels::{Activation, Kernels};

use crate::attention::tokens_and_sequences;
use crate::launch::Shape;
use crate::raw;
use crate::{Effect, Gpu, Region, Span};

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub size: usize,
}

impl DeltaShape {
    fn kernel(&self) -> Option<&'static CStr> {
        match self.size {
            32 => Some(c"delta_net_32"),
            64 => Some(c"delta_net_64"),
            128 => Some(c"delta_net_128"),
            _ => None,
        }
    }

    pub fn is_supported(&self) -> bool {
        self.kernel().is_some()
    }

    /// The floats of one sequence's state, which starts as zeros.
    pub fn state_words(&self) -> usize {
        self.value_heads * self.size * (self.size + 3 * (Kernels::CONVOLUTION_TAPS - 1))
    }
}

/// One layer's gated delta net, between its projections.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub shape: DeltaShape,
    /// Starts with the first sequence's state. Each next one is `stride` floats further on.
    pub states: Region,
    pub stride: usize,
    /// Whether value head `h` uses key head `h % key_heads`, or neighbours share one.
    pub tiled: bool,
    pub taps: Region,
    pub decay_rates: Region,
    pub alpha_biases: Region,
    pub norm: Region,
    pub epsilon: f32,
    /// What the output gate passes through.
    pub gate: Activation,
}

/// A causal convolution of each channel, whose taps are `dilation` positions apart, and then SiLU.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub channels: usize,
    pub dilation: usize,
    pub taps: Region,
    pub biases: Option<Region>,
    /// Starts with the first sequence's last inputs. Each next one's are `stride` floats further on.
    pub states: Region,
    pub stride: usize,
}

impl Gpu {
    /// Advances each span's state. `spans` are also on the GPU.
    pub fn delta_net(
        &mut self,
        net: &DeltaNet,
        (spans, spans_on_gpu): (&[Span], Region),
        [channels, gates, alphas, betas]: [Region; 4],
        out: Region,
    ) {
        let DeltaShape { key_heads, value_heads, size } = net.shape;
        let (tokens, sequences) = tokens_and_sequences(spans);
        let width = (2 * key_heads + value_heads) * size;
        let state_words = sequences.saturating_sub(1) * net.stride + net.shape.state_words();
        let job = raw::DeltaNet {
            channels: channels.holding_words(tokens * width),
            gates: gates.holding_words(tokens * value_heads * size),
            alphas: alphas.holding_words(tokens * value_heads),
            betas: betas.holding_words(tokens * value_heads),
            out: out.holding_words(tokens * value_heads * size),
            taps: net.taps.holding_words(Kernels::CONVOLUTION_TAPS * width),
            decay_rates: net.decay_rates.holding_words(value_heads),
            alpha_biases: net.alpha_biases.holding_words(value_heads),
            norm: net.norm.holding_words(size),
            spans: spans_on_gpu.holding(size_of_val(spans)),
            states: net.states.holding_words(state_words),
            sequence_len: net.stride as u64,
            epsilon: net.epsilon,
            key_heads: key_heads as i32,
            value_heads: value_heads as i32,
            tiled: net.tiled.into(),
            gate: Effect::Gate((), net.gate).raw().0,
            unused: 0,
        };
        let kernel = net.shape.kernel().expect("the size was checked with `is_supported`");
        self.pending.push(Shape::new(kernel, [value_heads, spans.len(), 1], 4 * size), &job);
    }

    /// Convolves each span of `values`, and advances its state.
    pub fn convolve(
        &mut self,
        &Convolution { channels, dilation, taps, biases, states, stride }: &Convolution,
        (spans, spans_on_gpu): (&[Span], Region),
        values: Region,
        out: Region,
    ) {
        let (tokens, sequences) = tokens_and_sequences(spans);
        let state_words = (Kernels::CONVOLUTION_TAPS - 1) * dilation * channels;
        let job = raw::Convolve {
            values: values.holding_words(tokens * channels),
            taps: taps.holding_words(Kernels::CONVOLUTION_TAPS * channels),
            biases: biases.map_or(0, |biases| biases.holding_words(channels)),
            out: out.holding_words(tokens * channels),
            spans: spans_on_gpu.holding(size_of_val(spans)),
            states: states.holding_words(sequences.saturating_sub(1) * stride + state_words),
            sequence_len: stride as u64,
            channels: channels as i32,
            dilation: dilation as i32,
        };
        self.pending
            .push(Shape::new(c"convolve", [channels.div_ceil(128), spans.len(), 1], 128), &job);
    }
}
