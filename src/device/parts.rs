//! The parts of a layer, as plain data.

use nibmul_kernels::{Activation, KvHead};

use crate::weights::{Bank, Dense, Vector};

/// Grouped-query attention, between its projections.
#[derive(Clone, Debug)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub scale: f32,
    pub rotated: bool,
    /// The positions that a token sees, itself included, if not all.
    pub window: Option<usize>,
    /// The norms of each query and key head.
    pub norms: Option<[Vector; 2]>,
    /// Whether each query is followed by a gate for the head's output.
    pub gated: bool,
}

impl Heads {
    /// A window also keeps what a batch's first token still sees.
    pub fn cached_positions(&self, context: usize, batch: usize) -> usize {
        self.window.map_or(context, |window| context.min(window + batch))
    }

    /// The halves in one layer's cache.
    pub fn cache_len(&self, context: usize, batch: usize) -> usize {
        self.keys * KvHead::buffer_len(self.size, self.cached_positions(context, batch))
    }
}

/// A gated delta net, between its projections.
#[derive(Clone, Debug)]
pub struct Recurrence {
    pub key_heads: usize,
    pub value_heads: usize,
    pub size: usize,
    /// Whether value head `h` uses key head `h % key_heads`, or neighbours share one.
    pub tiled: bool,
    pub taps: Vector,
    pub decay_rates: Vector,
    pub step_biases: Vector,
    pub norm: Vector,
}

impl Recurrence {
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.size
    }

    /// The floats in one layer's state: the convolution's history, then each head's matrix.
    pub fn state_len(&self) -> usize {
        self.history_len() + self.value_heads * self.size * self.size
    }

    pub fn history_len(&self) -> usize {
        (nibmul_kernels::Kernels::CONVOLUTION_TAPS - 1) * self.channels()
    }
}

/// How a router's logits become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
}

/// A mixture of experts, after its router.
#[derive(Clone, Debug)]
pub struct Mixture {
    pub bank: Bank,
    pub used: usize,
    pub gating: Gating,
    pub activation: Activation,
}

/// `down(activation(gate x) * up x)`.
pub struct Glu {
    pub gate: Dense,
    pub up: Dense,
    pub down: Dense,
    pub activation: Activation,
}

pub struct Experts {
    pub router: Router,
    pub mixture: Mixture,
    /// An expert that every token uses, and the row that gates it.
    pub shared: Option<(Glu, Dense)>,
}

pub struct Router {
    pub matrix: Dense,
    /// Whether it reads the layer's input, before any norm and before the mixer.
    pub early: bool,
}
