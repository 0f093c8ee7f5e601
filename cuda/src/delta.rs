//! Launching `kernels/delta.cu`.

use std::ffi::CStr;

use nibmul_kernels::{Activation, Kernels};

use crate::launch::Shape;
use crate::raw;
use crate::spans::Batch;
use crate::{Effect, Gpu, Region, Variant};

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
    /// Advances each span's state.
    pub fn delta_net(
        &mut self,
        net: &DeltaNet,
        [channels, gates, alphas, betas]: [Region; 4],
        out: Region,
    ) {
        let owner = self.owner;
        let DeltaShape { key_heads, value_heads, size } = net.shape;
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        let width = (2 * key_heads + value_heads) * size;
        let state_words = sequences.saturating_sub(1) * net.stride + net.shape.state_words();
        let job = raw::DeltaNet {
            channels: owner.words(channels, tokens * width),
            gates: owner.words(gates, tokens * value_heads * size),
            alphas: owner.words(alphas, tokens * value_heads),
            betas: owner.words(betas, tokens * value_heads),
            out: owner.words(out, tokens * value_heads * size),
            taps: owner.words(net.taps, Kernels::CONVOLUTION_TAPS * width),
            decay_rates: owner.words(net.decay_rates, value_heads),
            alpha_biases: owner.words(net.alpha_biases, value_heads),
            norm: owner.words(net.norm, size),
            spans: batch.address,
            states: owner.words(net.states, state_words),
            sequence_len: net.stride as u64,
            epsilon: net.epsilon,
            key_heads: key_heads as i32,
            value_heads: value_heads as i32,
            tiled: net.tiled.into(),
            gate: Effect::Gate((), net.gate).raw().0,
            unused: 0,
        };
        let kernel = net.shape.kernel().expect("the size was checked with `is_supported`");
        let grid = [value_heads, batch.spans, 1];
        let shape = match self.variants.has(Variant::PlainRecurrence) {
            true => Shape::variant(c"plain_delta_net", grid, size),
            false => Shape::new(kernel, grid, 4 * size),
        };
        self.pending.push(shape, &job);
    }

    /// Convolves each span of `values`, and advances its state.
    pub fn convolve(
        &mut self,
        &Convolution { channels, dilation, taps, biases, states, stride }: &Convolution,
        values: Region,
        out: Region,
    ) {
        let owner = self.owner;
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        let state_words = (Kernels::CONVOLUTION_TAPS - 1) * dilation * channels;
        let job = raw::Convolve {
            values: owner.words(values, tokens * channels),
            taps: owner.words(taps, Kernels::CONVOLUTION_TAPS * channels),
            biases: owner.words(biases, channels),
            out: owner.words(out, tokens * channels),
            spans: batch.address,
            states: owner.words(states, sequences.saturating_sub(1) * stride + state_words),
            sequence_len: stride as u64,
            channels: channels as i32,
            dilation: dilation as i32,
        };
        self.pending
            .push(Shape::new(c"convolve", [channels.div_ceil(128), batch.spans, 1], 128), &job);
    }
}
