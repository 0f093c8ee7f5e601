//! The parameters of a mixture of experts (MoE), and of its router.

use nibmul_kernels::Activation;

use super::value::Value;
use crate::weights::{ExpertWeights, Vector};

/// Top-k routing: chooses each token's experts from a router's logits.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub logits: Value,
    /// In hash routing, how often each token's row of a table names each expert. Experts then
    /// compete by these counts, which also multiply their weights.
    pub counts: Option<Value>,
    pub router: Router,
    pub out: Routing,
}

#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub gating: Gating,
    /// Multiplies the logits first.
    pub logit_scale: f32,
    /// Without this, the largest logits win.
    pub balance: Option<Balance>,
    /// What the chosen experts' weights sum to.
    pub weight_sum: f32,
}

/// How the chosen experts' logits become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

impl From<Gating> for Router {
    fn from(gating: Gating) -> Self {
        Self { gating, logit_scale: 1.0, balance: None, weight_sum: 1.0 }
    }
}

/// DeepSeek-V3's load balancing: experts compete by their weight plus a bias, their *score*.
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    pub bias: Vector,
    /// The experts are cut into this many groups, which compete by the sum of their two best
    /// scores. Only the experts of the `groups_used` winners can be chosen.
    pub groups: usize,
    pub groups_used: usize,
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

/// One layer's experts. Each is `down(activation(gate x) * up x)`, or without a gate, `down(relu(up x)²)`.
#[derive(Clone, Copy, Debug)]
pub struct Moe {
    pub weights: ExpertWeights,
    /// The experts that one token uses.
    pub used: usize,
    pub activation: Activation,
}
