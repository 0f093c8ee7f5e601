//! Manifold-constrained hyper-connections (mHC), which keep four residual streams.

use super::value::Value;
use crate::weights::Vector;

pub const STREAMS: usize = 4;

/// Turns a projection of the streams into the weights that mix them.
///
/// The first four collapse the streams into a block's input. The next four add its output to them.
/// The last sixteen are a matrix with a row for each old stream and a column for each new one.
/// The head has only the first four.
#[derive(Clone, Copy, Debug)]
pub struct StreamWeights {
    pub logits: Value,
    pub sinkhorn: Sinkhorn,
    pub out: Value,
}

impl StreamWeights {
    pub const ALL: usize = STREAMS * (2 + STREAMS);
}

#[derive(Clone, Copy, Debug)]
pub struct Sinkhorn {
    /// A factor for the logits of each of the three kinds of weight, and a bias for each logit.
    pub scales: Vector,
    pub biases: Vector,
    /// How often the matrix's rows and columns are made to sum to 1.
    pub iterations: usize,
    pub epsilon: f32,
}

/// Mixes the streams with one another and with a `block`'s output, or without one, collapses them.
#[derive(Clone, Copy, Debug)]
pub struct Remix {
    pub streams: Value,
    pub weights: Value,
    pub block: Option<Value>,
    pub out: Value,
}
