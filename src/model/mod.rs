//! A model as plain data, and the one forward pass over it.

mod architectures;
mod builder;
mod forward;
mod keys;
mod state;
mod workspace;

use nibmul_kernels::Activation;

pub use state::State;
pub use workspace::Workspace;

use crate::device::{Demands, Heads, Mixture, Recurrence, Rotary};
use crate::weights::{Dense, Table, Vector};

pub struct Model {
    pub architecture: String,
    /// The context that it was trained for.
    pub context: usize,
    /// A sliding window that the file sets and no layer applies. A context within it is still right.
    pub ignored_window: Option<usize>,
    pub epsilon: f32,
    pub rotary: Rotary,
    scales: Scales,
    embeddings: Table,
    layers: Vec<Layer>,
    output_norm: Vector,
    head: Dense,
}

/// Granite's multipliers. They are 1 elsewhere.
#[derive(Clone, Copy)]
struct Scales {
    embedding: f32,
    residual: f32,
    logit: f32,
}

struct Layer {
    mixer_norm: Vector,
    mixer: Mixer,
    feed_forward_norm: Vector,
    feed_forward: FeedForward,
}

enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

struct Attention {
    query: Dense,
    key: Dense,
    value: Dense,
    output: Dense,
    heads: Heads,
}

struct DeltaNet {
    channels: Dense,
    gate: Dense,
    step: Dense,
    rate: Dense,
    output: Dense,
    recurrence: Recurrence,
}

#[allow(clippy::large_enum_variant, reason = "a model has a few dozen")]
enum FeedForward {
    Dense(Glu),
    Experts(Experts),
}

/// `down(activation(gate x) * up x)`.
struct Glu {
    gate: Dense,
    up: Dense,
    down: Dense,
    activation: Activation,
}

struct Experts {
    router: Router,
    mixture: Mixture,
    /// An expert that every token uses, and the row that gates it.
    shared: Option<(Glu, Dense)>,
}

struct Router {
    matrix: Dense,
    /// Whether it reads the layer's input, before any norm and before the mixer.
    early: bool,
}

impl Layer {
    fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        }
    }
}

impl Model {
    pub fn vocabulary_len(&self) -> usize {
        self.head.extent.rows
    }

    /// Each layer's experts, if it has them.
    pub fn mixtures(&self) -> impl Iterator<Item = &Mixture> {
        self.layers.iter().filter_map(Layer::experts).map(|experts| &experts.mixture)
    }

    pub fn demands(&self) -> Demands {
        let most = |size: fn(&Mixture) -> usize| self.mixtures().map(size).max().unwrap_or(0);
        let width = self.head.extent.columns;
        Demands {
            width,
            columns: width.max(workspace::Widths::of(self).mixed),
            rotated: self.rotary.dimensions,
            experts: most(|mixture| mixture.bank.count),
            experts_used: most(|mixture| mixture.used),
            expert_hidden: most(|mixture| mixture.bank.first[2].columns),
            expert_hidden_words: most(|mixture| {
                let down = mixture.bank.first[2];
                down.format.encoding().words(down.columns)
            }),
        }
    }
}
