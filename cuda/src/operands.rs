//! What most kernels have in common: the rows that they read, and what they do with each result.

use nibmul_kernels::Activation;

use crate::raw;
use crate::region::Owner;
use crate::{Matrix, Region};

/// The threads of the kernels that read a [`Source`].
pub(crate) const SOURCE_THREADS: usize = 384;

/// Rows of floats that a kernel reads.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub values: Region,
    pub rows: usize,
    pub columns: usize,
    /// The weights and the epsilon of an RMSNorm that the rows pass through as they are read.
    pub norm: Option<(Region, f32)>,
}

impl Source {
    pub(crate) fn raw(&self, owner: Owner) -> raw::Source {
        let (norm, epsilon) = self.norm.map_or((0, 0.0), |(weights, epsilon)| {
            assert!(self.columns.is_multiple_of(Matrix::COLUMN_STEP));
            (owner.words(weights, self.columns), epsilon)
        });
        let values = owner.words(self.values, self.rows * self.columns);
        raw::Source { values, norm, epsilon, columns: self.columns as i32 }
    }
}

/// What a kernel does with each `value` that it computes. Other engines call this an epilogue.
#[derive(Clone, Copy, Debug)]
pub enum Effect<G> {
    /// `out = scale * value`.
    Store(f32),
    /// `out += scale * value`.
    Add(f32),
    /// `out = max(value, 0)²`.
    SquaredRelu,
    /// `out = activation(gate) * value`. A product gets its gates from a second matrix. For the
    /// other kernels `G` is `()`, and the gates are the numbers that `out` already holds.
    Gate(G, Activation),
}

impl<G> Effect<G> {
    /// The same effect, with another source of gates.
    pub fn map_gate<H>(self, map: impl FnOnce(G) -> H) -> Effect<H> {
        match self {
            Self::Store(scale) => Effect::Store(scale),
            Self::Add(scale) => Effect::Add(scale),
            Self::SquaredRelu => Effect::SquaredRelu,
            Self::Gate(gate, activation) => Effect::Gate(map(gate), activation),
        }
    }

    /// The kernels' `Effect`, and its scale.
    pub(crate) fn raw(&self) -> (i32, f32) {
        match *self {
            Self::Store(scale) => (0, scale),
            Self::Add(scale) => (1, scale),
            Self::SquaredRelu => (2, 1.0),
            Self::Gate(_, Activation::Silu) => (3, 1.0),
            Self::Gate(_, Activation::Relu) => (4, 1.0),
            Self::Gate(_, Activation::Sigmoid) => (5, 1.0),
            Self::Gate(_, Activation::Gelu) => (6, 1.0),
            Self::Gate(_, Activation::ClampedSwiglu) => (7, 1.0),
            Self::Gate(_, other) => unreachable!("no architecture uses {other:?}"),
        }
    }
}
