//! The operations. Each reads values that earlier ones wrote, and writes new ones.

use nibmul_kernels::{Activation, Kernels};

use super::rope::Rope;
use crate::weights::{Dense, ExpertWeights, Extent, Vector};

/// An activation: one row of `width` numbers for each token of a batch. It is written once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub(super) id: usize,
    pub width: usize,
}

/// Hands out values that differ from all earlier ones.
#[derive(Clone, Debug, Default)]
pub struct ValueIds(pub(super) usize);

impl ValueIds {
    pub fn fresh(&mut self, width: usize) -> Value {
        self.0 += 1;
        Value { id: self.0 - 1, width }
    }
}

/// Only attention and the delta net look at other tokens. The rest work on each row alone.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Embed(Embed),
    /// `out = x / rms(x) * weight`.
    RmsNorm {
        x: Value,
        norm: Norm,
        out: Value,
    },
    Linear(Linear),
    /// `out = factor * x`.
    Scale {
        x: Value,
        factor: f32,
        out: Value,
    },
    /// `out = x + scale * y`, rounded once.
    Add {
        x: Value,
        y: Value,
        scale: f32,
        out: Value,
    },
    /// `out = activation(gate) * x`, which is the middle of SwiGLU, GeGLU and ReGLU.
    Gate {
        activation: Activation,
        gate: Value,
        x: Value,
        out: Value,
    },
    /// `out = sigmoid(gate) * x`, where `gate` has one number for each token.
    GateTokens {
        gate: Value,
        x: Value,
        out: Value,
    },
    Attention(AttentionOp),
    DeltaNet(DeltaNetOp),
    Route(Route),
    Experts(Experts),
}

impl Op {
    /// The values that it reads. One that it reads twice is there twice.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) => vec![],
            Self::RmsNorm { x, .. } | Self::Linear(Linear { x, .. }) | Self::Scale { x, .. } => {
                vec![x]
            }
            Self::Add { x, y, .. } => vec![x, y],
            Self::Gate { gate, x, .. } | Self::GateTokens { gate, x, .. } => vec![gate, x],
            Self::Attention(op) => op.qkv.into(),
            Self::DeltaNet(op) => op.inputs.into(),
            Self::Route(route) => vec![route.logits],
            Self::Experts(Experts { x, routing, shared, .. }) => {
                [x, routing.ids, routing.weights].into_iter().chain(shared).collect()
            }
        }
    }

    pub fn outputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(Embed { out, .. })
            | Self::RmsNorm { out, .. }
            | Self::Linear(Linear { out, .. })
            | Self::Scale { out, .. }
            | Self::Add { out, .. }
            | Self::Gate { out, .. }
            | Self::GateTokens { out, .. }
            | Self::Attention(AttentionOp { out, .. })
            | Self::DeltaNet(DeltaNetOp { out, .. })
            | Self::Experts(Experts { out, .. }) => vec![out],
            Self::Route(Route { out, .. }) => vec![out.ids, out.weights],
        }
    }

    /// Whether it keeps something of each token for later ones, so that it must see them all.
    pub fn is_stateful(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::DeltaNet(_))
    }
}

/// `out = scale * table[token]`. A program starts with this.
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub table: Extent,
    pub scale: f32,
    pub out: Value,
}

/// The parameters of an RMSNorm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// `out = matrix * x`, with the matrix's scale and bias if it has them.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub x: Value,
    pub matrix: Dense,
    pub out: Value,
}

/// Appends the batch's keys and values to KV cache number `cache`, and attends to that cache.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOp {
    pub qkv: [Value; 3],
    pub attention: Attention,
    pub cache: usize,
    pub out: Value,
}

/// Causal grouped-query attention (GQA), without its projections.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Comes before RoPE.
    pub qk_norm: Option<QkNorm>,
    pub rope: Option<Rope>,
    /// For sliding-window attention (SWA), the positions that a token sees, itself included.
    pub window: Option<usize>,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's output.
    pub gated: bool,
}

/// An RMSNorm of each query head and each key head.
#[derive(Clone, Copy, Debug)]
pub struct QkNorm {
    pub query: Vector,
    pub key: Vector,
    pub epsilon: f32,
}

impl Attention {
    /// The widths of its queries, keys and values.
    pub fn qkv_widths(&self) -> [usize; 3] {
        let query_heads = if self.gated { 2 * self.heads } else { self.heads };
        [query_heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size)
    }

    /// The positions in its KV cache. A sliding window also keeps what a batch's first token sees.
    pub fn cached_positions(&self, context: usize, batch: usize) -> usize {
        self.window.map_or(context, |window| context.min(window + batch))
    }
}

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

/// Top-k routing: chooses each token's experts from a router's logits.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub logits: Value,
    pub gating: Gating,
    pub out: Routing,
}

/// How the chosen experts' logits become weights, which then sum to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
}

/// Each token's experts, best first, and their weights. The ids are integers, not floats.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub ids: Value,
    pub weights: Value,
}

/// `out = shared +` the weighted sum of the chosen experts of `x`, added in the router's order.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub x: Value,
    pub routing: Routing,
    pub moe: Moe,
    /// The output of an expert that every token uses.
    pub shared: Option<Value>,
    pub out: Value,
}

/// One layer's mixture of experts (MoE). Each expert is `down(activation(gate x) * up x)`.
#[derive(Clone, Copy, Debug)]
pub struct Moe {
    pub weights: ExpertWeights,
    /// The experts that one token uses.
    pub used: usize,
    pub activation: Activation,
}
