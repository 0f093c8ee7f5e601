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
    pub biases: Option<Vector>,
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

/// Advances recurrent state number `state`, which has a matrix from keys to values for each head.
#[derive(Clone, Copy, Debug)]
pub struct ScanOp {
    /// The queries, keys and values, and the logits of the decays and of the rates.
    pub inputs: [Value; 5],
    pub scan: Scan,
    pub state: usize,
    pub out: Value,
}

/// Linear attention whose state decays. Neighbouring heads share a query and a key.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub rule: ScanRule,
    /// Each head's `A`, which is negative, and a bias for each logit of a decay.
    pub decay_rates: Vector,
    pub decay_biases: Vector,
}

#[derive(Clone, Copy, Debug)]
pub enum ScanRule {
    /// Mamba-2 has one logit for both: `rate = softplus(logit + bias)`, and `decay = exp(A * rate)`.
    /// Each head adds `skips` times its value to its result.
    Mamba { skips: Vector },
    /// Kimi's delta attention is a delta net with a decay for each dimension of a key:
    /// `exp(lower_bound * sigmoid(-A * (logit + bias)))`. Queries and keys get a length of 1.
    Kda { lower_bound: f32, epsilon: f32 },
}

impl Scan {
    /// The largest key or value.
    pub const MAX_SIZE: usize = 512;

    /// The widths of [`ScanOp::inputs`].
    pub fn input_widths(&self) -> [usize; 5] {
        let (keys, heads) = (self.key_heads * self.key_size, self.heads);
        let decays = match self.rule {
            ScanRule::Mamba { .. } => heads,
            ScanRule::Kda { .. } => heads * self.key_size,
        };
        [keys, keys, heads * self.value_size, decays, heads]
    }

    /// The kernels take whole runs of a state's columns. The spare ones stay zero.
    pub fn padded_value_size(&self) -> usize {
        self.value_size.next_multiple_of(Kernels::DELTA_SIZE_STEP)
    }

    pub fn state_len(&self) -> usize {
        self.heads * self.key_size * self.padded_value_size()
    }
}

/// Pools each block of positions into one entry. In each channel, that is the mean of the `values`
/// by a softmax of the `gates`. The block's last token gets the entry, and the others get zeros.
#[derive(Clone, Copy, Debug)]
pub struct Compress {
    pub values: Value,
    pub gates: Value,
    pub compressor: Compressor,
    /// The number of the recurrent state that holds the unfinished softmaxes.
    pub state: usize,
    pub out: Value,
}

#[derive(Clone, Copy, Debug)]
pub struct Compressor {
    /// The positions in a block.
    pub ratio: usize,
    /// With 2, the inputs are twice as wide as an entry, and blocks overlap: an entry pools the
    /// second half of its own block's with the first half of the block's before.
    pub series: usize,
    /// For each position in a block, what is added to its gates.
    pub biases: Vector,
}

impl Compress {
    /// Three floats for each channel of each series, and of the block before.
    pub fn state_len(&self) -> usize {
        3 * (self.values.width + self.out.width)
    }
}
