//! The parameters of the operations that carry a state from one token to the next.

use nibmul_kernels::{Activation, Kernels};

use super::ops::Norm;
use super::value::Value;
use crate::weights::Vector;

/// Advances recurrent state number `state` over the batch.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetOp {
    /// The queries, keys and values side by side; the output gate `z`; and `alpha` and `beta`,
    /// which set each head's decay and learning rate.
    pub inputs: [Value; 4],
    pub net: DeltaNet,
    pub state: usize,
    pub out: Value,
}

/// A gated delta net, without its projections: a causal convolution, the delta rule, and a gated norm.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// Whether value head `h` uses key head `h % key_heads`. Otherwise neighbours share one.
    pub tiled: bool,
    pub conv_taps: Vector,
    /// For each head, the `A` and the bias in `decay = exp(A * softplus(alpha + bias))`.
    pub decay_rates: Vector,
    pub alpha_biases: Vector,
    pub norm: Norm,
    /// What the output gate passes through.
    pub gate: Activation,
}

impl DeltaNet {
    /// The width of the queries, keys and values together.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    /// The widths of [`DeltaNetOp::inputs`].
    pub fn input_widths(&self) -> [usize; 4] {
        [self.channels(), self.value_heads * self.head_size, self.value_heads, self.value_heads]
    }

    /// The floats that the convolution keeps of the last few tokens.
    pub fn conv_state_len(&self) -> usize {
        (Kernels::CONVOLUTION_TAPS - 1) * self.channels()
    }
}

/// A causal convolution of each channel, and then SiLU. Its taps are `dilation` positions apart.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub x: Value,
    pub taps: Vector,
    pub dilation: usize,
    /// The number of the recurrent state that holds its last inputs.
    pub state: usize,
    pub out: Value,
}

impl Convolution {
    pub fn state_len(&self) -> usize {
        (Kernels::CONVOLUTION_TAPS - 1) * self.dilation * self.x.width
    }
}
