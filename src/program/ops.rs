//! The operations. Each reads values that earlier ones wrote, and writes new ones.
//!
//! Some cut each row into `groups` of equal width, which are heads or parallel residual streams.

use nibmul_kernels::Activation;

use super::attention::{AttentionOp, IndexerOp};
use super::moe::{Experts, Route};
use super::recurrent::{Compress, Convolution, DeltaNetOp, ScanOp};
use super::rope::Rope;
use super::streams::{Remix, StreamWeights};
use super::value::{Columns, Value};
use crate::weights::{Dense, Extent, Vector};

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Embed(Embed),
    Lookup(Lookup),
    /// `out` comes with the batch. It is how an MTP block gets the hidden state before each token.
    Input {
        out: Value,
    },
    /// `out = x / rms(x) * weight`, where each group has its own root mean square. The weights are
    /// as many as the columns of `x`, or of one group.
    RmsNorm {
        x: Value,
        norm: Norm,
        groups: usize,
        out: Value,
    },
    /// The norm of `x` less its mean, plus `biases`.
    LayerNorm {
        x: Value,
        norm: Norm,
        biases: Vector,
        out: Value,
    },
    Linear(Linear),
    /// `out = factor * x`.
    Scale {
        x: Value,
        factor: f32,
        out: Value,
    },
    /// The same with a learned factor, which is the one number in a vector.
    ScaleBy {
        x: Value,
        factor: Vector,
        out: Value,
    },
    /// `out = cap * tanh(x / cap)`.
    SoftCap {
        x: Value,
        cap: f32,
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
    Concat(Concat),
    /// `out` is the mean of the groups of `x`, each of which is as wide as `out`.
    Mean {
        x: Value,
        out: Value,
    },
    Inject(Inject),
    /// For each group, the signed square root of `dot(x, y) / sqrt(the group's width)`.
    Similarity {
        x: Value,
        y: Value,
        out: Value,
    },
    StreamWeights(StreamWeights),
    Remix(Remix),
    /// RoPE on the last dimensions of each group. Attention has its own, on the first.
    Rotate {
        x: Value,
        rope: Rope,
        groups: usize,
        out: Value,
    },
    Attention(AttentionOp),
    Indexer(IndexerOp),
    DeltaNet(DeltaNetOp),
    Scan(ScanOp),
    Convolution(Convolution),
    Compress(Compress),
    Route(Route),
    Experts(Experts),
}

impl Op {
    /// The values that it reads. One that it reads twice is there twice.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) | Self::Lookup(_) | Self::Input { .. } => vec![],
            Self::RmsNorm { x, .. }
            | Self::Linear(Linear { x, .. })
            | Self::Scale { x, .. }
            | Self::ScaleBy { x, .. }
            | Self::SoftCap { x, .. }
            | Self::Mean { x, .. }
            | Self::LayerNorm { x, .. }
            | Self::Rotate { x, .. }
            | Self::StreamWeights(StreamWeights { logits: x, .. })
            | Self::Convolution(Convolution { x, .. }) => vec![x],
            Self::Add { x, y, .. } | Self::Similarity { x, y, .. } => vec![x, y],
            Self::Gate { gate, x, .. } | Self::GateTokens { gate, x, .. } => vec![gate, x],
            Self::Concat(concat) => concat.parts().map(|(part, _)| part.x).collect(),
            Self::Inject(Inject { total, gates, y, .. }) => {
                [gates, y].into_iter().chain(total).collect()
            }
            Self::Attention(AttentionOp { queries, keys, values, blocks, compressed, .. }) => {
                let entries = compressed.map(|compressed| compressed.entries);
                [Some(queries), keys, values, blocks, entries].into_iter().flatten().collect()
            }
            Self::Remix(op) => [op.streams, op.weights].into_iter().chain(op.block).collect(),
            Self::Indexer(op) => [op.queries, op.key].into_iter().chain(op.weights).collect(),
            Self::Scan(op) => op.inputs.into(),
            Self::Compress(op) => vec![op.values, op.gates],
            Self::DeltaNet(op) => op.inputs.into(),
            Self::Route(route) => [route.logits].into_iter().chain(route.counts).collect(),
            Self::Experts(Experts { x, routing, shared, .. }) => {
                [x, routing.ids, routing.weights].into_iter().chain(shared).collect()
            }
        }
    }

    pub fn outputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(Embed { out, .. })
            | Self::Lookup(Lookup { out, .. })
            | Self::Input { out }
            | Self::RmsNorm { out, .. }
            | Self::Linear(Linear { out, .. })
            | Self::Scale { out, .. }
            | Self::ScaleBy { out, .. }
            | Self::SoftCap { out, .. }
            | Self::Add { out, .. }
            | Self::Gate { out, .. }
            | Self::GateTokens { out, .. }
            | Self::Concat(Concat { out, .. })
            | Self::Mean { out, .. }
            | Self::LayerNorm { out, .. }
            | Self::Rotate { out, .. }
            | Self::StreamWeights(StreamWeights { out, .. })
            | Self::Remix(Remix { out, .. })
            | Self::Scan(ScanOp { out, .. })
            | Self::Compress(Compress { out, .. })
            | Self::Inject(Inject { out, .. })
            | Self::Similarity { out, .. }
            | Self::Attention(AttentionOp { out, .. })
            | Self::Indexer(IndexerOp { out, .. })
            | Self::DeltaNet(DeltaNetOp { out, .. })
            | Self::Convolution(Convolution { out, .. })
            | Self::Experts(Experts { out, .. }) => vec![out],
            Self::Route(Route { out, .. }) => vec![out.ids, out.weights],
        }
    }

    /// Whether it must see every token, because it reads their ids or keeps something of them.
    pub fn needs_all_tokens(&self) -> bool {
        match self {
            Self::Embed(_) | Self::Lookup(_) | Self::Input { .. } => true,
            Self::Attention(op) => op.keys.is_some(),
            _ => self.is_recurrent(),
        }
    }

    /// Whether it has a state that each token changes, and that cannot be cut back.
    pub fn is_recurrent(&self) -> bool {
        self.state_len().is_some()
    }

    /// The number of that state.
    pub fn state(&self) -> Option<usize> {
        match *self {
            Self::DeltaNet(DeltaNetOp { state, .. })
            | Self::Scan(ScanOp { state, .. })
            | Self::Convolution(Convolution { state, .. })
            | Self::Compress(Compress { state, .. })
            | Self::Indexer(IndexerOp { state, .. }) => Some(state),
            _ => None,
        }
    }

    /// The floats in that state, for one sequence.
    pub fn state_len(&self) -> Option<usize> {
        match self {
            Self::DeltaNet(op) => Some(op.net.conv_state_len() + op.out.width * op.net.head_size),
            Self::Scan(op) => Some(op.scan.state_len()),
            Self::Convolution(op) => Some(op.state_len()),
            Self::Compress(op) => Some(op.state_len()),
            Self::Indexer(op) => Some(op.key.width),
            _ => None,
        }
    }

    /// Whether it needs the tokens' positions, although it keeps nothing of them.
    pub fn reads_positions(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Rotate { .. })
    }
}

/// `out = scale * table[token]`. A program starts with this.
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub table: Extent,
    pub scale: f32,
    pub out: Value,
}

/// `out = scale *` some rows of a table, side by side. The table is read by the row, and never kept.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub table: Extent,
    pub kind: LookupKind,
    pub scale: f32,
    pub out: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupKind {
    /// A token has one row of its own.
    Token,
    /// The program's [`NgramHash`](super::NgramHash) chooses the rows.
    Ngrams,
    /// A token's row holds integers, and `out` counts how often it has each.
    Counts,
}

/// The parameters of an RMSNorm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// `out = matrix * x`, with the matrix's scale and bias if it has them. With several groups, the
/// matrix is a stack, and each group of `x` meets its own part of that.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub x: Value,
    pub matrix: Dense,
    pub out: Value,
}

impl Linear {
    pub fn groups(&self) -> usize {
        self.x.width / self.matrix.extent.columns
    }
}

/// Each group of `out` is some columns of the same group of one value, and then any of another.
#[derive(Clone, Copy, Debug)]
pub struct Concat {
    pub groups: usize,
    pub first: Columns,
    pub second: Option<Columns>,
    pub out: Value,
}

impl Concat {
    /// Each part, and the column of a group of `out` at which it starts.
    pub fn parts(&self) -> impl Iterator<Item = (Columns, usize)> + use<> {
        let second = self.second.map(|second| (second, self.first.len));
        [(self.first, 0)].into_iter().chain(second)
    }
}

/// Group `g` of `out` is `scale * sigmoid(gates[g]) * y`, added to that group of any `total`.
#[derive(Clone, Copy, Debug)]
pub struct Inject {
    pub total: Option<Value>,
    pub gates: Value,
    pub y: Value,
    pub scale: f32,
    pub out: Value,
}
