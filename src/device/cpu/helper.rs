//! The CPU as a GPU's helper. It multiplies by weights that the GPU lacks, and only by quantized
//! ones, whose products have the same bits on both.

use nibmul_kernels::{Activation, Kernels};

use super::buffers::View;
use super::cores::Cores;
use super::experts::ExpertScratch;
use super::matmul::Encoded;
use super::routing::Groups;
use crate::device::{Pool, pool};
use crate::error::Result;
use crate::program::{Moe, Program};
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::cache::Expert;
use crate::weights::{Dense, Weights};

/// The most that a helper is given.
#[derive(Clone, Copy)]
pub struct HelperSizes {
    /// The tokens whose experts it requests, and those that it computes.
    pub batch: usize,
    pub tokens: usize,
    /// The rows of a gate matrix.
    pub hidden: usize,
}

struct Scratch {
    encoded: Encoded,
    groups: Groups,
    experts: ExpertScratch,
    gates: Buffer<f32>,
    hidden: Buffer<f32>,
}

impl Scratch {
    fn new(arena: &mut Arena, program: &Program, sizes: HelperSizes) -> Self {
        Self {
            encoded: Encoded::new(arena, sizes.tokens, program.widest_matmul_input()),
            groups: Groups::new(arena, program, sizes.batch),
            experts: ExpertScratch::new(arena, program, sizes.tokens),
            gates: arena.take(sizes.tokens * sizes.hidden),
            hidden: arena.take(sizes.tokens * sizes.hidden),
        }
    }
}

pub struct Helper {
    cores: Cores,
    scratch: Scratch,
}

impl Helper {
    /// Its memory, without the weights.
    pub fn bytes(program: &Program, sizes: HelperSizes, threads: usize) -> u64 {
        Arena::measure(|arena| Scratch::new(arena, program, sizes))
            + (threads * pool::STACK_BYTES) as u64
    }

    pub fn new(
        program: &Program,
        sizes: HelperSizes,
        kernels: Kernels,
        pool: Pool,
        weights: Weights,
    ) -> Result<Self> {
        let scratch = Arena::allocate(Pages::Huge, |arena| Scratch::new(arena, program, sizes))?;
        Ok(Self { cores: Cores::new(kernels, pool, weights), scratch })
    }

    pub fn weights(&self) -> &Weights {
        &self.cores.weights
    }

    pub fn weights_and_pool(&mut self) -> (&mut Weights, &mut Pool) {
        (&mut self.cores.weights, &mut self.cores.pool)
    }

    /// Asks the cache for the experts of some tokens' choices.
    pub fn request(&mut self, moe: &Moe, ids: &[u32]) {
        self.scratch.groups.request(&mut self.cores.weights, moe, ids, None);
    }

    /// Runs those that the GPU lacks on `x`, and returns their outputs. Each choice's row among
    /// those goes to `rows`, or `u32::MAX` if the GPU has its expert.
    pub fn run_experts(&mut self, moe: &Moe, x: &[f32], rows: &mut [u32]) -> Result<&[f32]> {
        let Scratch { encoded, groups, experts, .. } = &mut self.scratch;
        let x = View { values: x, width: moe.weights.up.first.columns };
        self.cores.run_experts(moe, groups, experts, encoded, x)?;
        let mut count = 0;
        for (choice, row) in rows.iter_mut().enumerate() {
            let expert = Expert { layer: moe.weights.layer, index: groups.choice(choice).0 };
            let is_here = !self.cores.weights.cache.is_on_gpu(expert);
            *row = if is_here { experts.row_of(groups, choice) as u32 } else { u32::MAX };
            count += usize::from(is_here);
        }
        Ok(&experts.outputs[..count * moe.weights.down.first.rows])
    }

    /// Computes `activation(gate x) * up x`, and keeps it for [`Self::linear`].
    pub fn glu(
        &mut self,
        x: &[f32],
        [gate, up]: [&Dense; 2],
        activation: Activation,
    ) -> Result<()> {
        let Scratch { encoded, gates, hidden, .. } = &mut self.scratch;
        let x = View { values: x, width: up.extent.columns };
        let len = x.tokens() * up.extent.rows;
        self.cores.glu(
            encoded,
            x,
            [(gate, &mut gates[..len]), (up, &mut hidden[..len])],
            activation,
        )
    }

    /// Fills `out` with the product of `matrix` and `x`, or without that, of what was kept.
    pub fn linear(&mut self, x: Option<&[f32]>, matrix: &Dense, out: &mut [f32]) -> Result<()> {
        let (tokens, width) = (out.len() / matrix.extent.rows, matrix.extent.columns);
        let values = x.unwrap_or_else(|| &self.scratch.hidden[..tokens * width]);
        self.cores.linears(&mut self.scratch.encoded, View { values, width }, [(matrix, out)])
    }
}
