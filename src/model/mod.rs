//! A model as plain data, and the one forward pass over it.

mod architectures;
mod builder;
mod demands;
mod forward;
mod keys;
mod known_keys;
mod rope_scaling;

#[cfg(feature = "convert")]
pub use self::keys::MAX_LAYERS;
use crate::device::{Experts, Glu, Heads, Mixture, Recurrence, Rotary};
use crate::weights::{Dense, Table, Vector};

pub struct Model {
    pub architecture: String,
    /// The context that it was trained for.
    pub context: usize,
    /// A sliding window that the file sets and no layer applies. A context within it is still right.
    pub ignored_window: Option<usize>,
    warnings: Vec<String>,
    epsilon: f32,
    rotary: Rotary,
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

impl Layer {
    fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense(_) => None,
        }
    }
}

impl Model {
    /// One line for each thing in the file that we do not apply and that could change the answer.
    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn vocabulary_len(&self) -> usize {
        self.head.extent.rows
    }

    /// Each layer's experts, if it has them.
    pub fn mixtures(&self) -> impl Iterator<Item = &Mixture> {
        self.layers.iter().filter_map(Layer::experts).map(|experts| &experts.mixture)
    }

    /// Whether going back to an earlier position takes a snapshot.
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Mixer::DeltaNet(_)))
    }

    /// The fewest positions that a layer with a sliding window sees.
    pub fn smallest_window(&self) -> Option<usize> {
        let window = |layer: &Layer| match &layer.mixer {
            Mixer::Attention(attention) => attention.heads.window,
            Mixer::DeltaNet(_) => None,
        };
        self.layers.iter().filter_map(window).min()
    }
}
