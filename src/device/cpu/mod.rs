//! The CPU as a device: its activations, and which of them each operation reads and writes.

mod activations;
mod attention;
mod cores;
mod delta;
mod experts;
mod project;
mod state;

use std::ops::Range;

use nibmul_kernels::Kernels;

use activations::{Activations, View};
use cores::Cores;
use state::State;

use super::{
    Batch, Capacity, Demands, Device, Experts, Glu, Heads, Pool, Recurrence, Span, Tokens,
};
use crate::error::Result;
use crate::sys::{Arena, Pages};
use crate::weights::{Dense, Table, Traffic, Vector, Weights};

pub struct Cpu {
    cores: Cores,
    work: Workspace,
    state: State,
    spans: Vec<Span>,
}

/// The activations that [`Device`] names, each as wide as its widest use.
struct Workspace {
    stream: Activations,
    normed: Activations,
    projected: [Activations; 4],
    mixed: Activations,
    /// What is about to be added to the stream.
    branch: Activations,
    logits: Activations,
}

impl Workspace {
    fn new(arena: &mut Arena, demands: &Demands, capacity: &Capacity) -> Self {
        let mut batch_of = |width: usize| Activations::new(arena, capacity.batch * width);
        let [stream, normed, branch] = [demands.width; 3].map(&mut batch_of);
        let (mixed, projected) = (batch_of(demands.mixed), demands.projected.map(batch_of));
        let logits = Activations::new(arena, capacity.logit_rows * demands.vocabulary);
        Self { stream, normed, projected, mixed, branch, logits }
    }
}

impl Cpu {
    /// The memory that `new` takes for the KV caches and the recurrent states.
    pub fn state_bytes(demands: &Demands, capacity: &Capacity) -> u64 {
        Arena::measure(|arena| State::new(arena, demands, capacity))
    }

    /// The rest of what it takes.
    pub fn scratch_bytes(demands: &Demands, capacity: &Capacity, threads: usize) -> u64 {
        Arena::measure(|arena| Workspace::new(arena, demands, capacity))
            + Cores::bytes(demands, capacity.batch, threads)
    }

    pub fn new(
        kernels: Kernels,
        pool: Pool,
        mut weights: Weights,
        demands: &Demands,
        capacity: &Capacity,
    ) -> Result<Self> {
        let state = Arena::allocate(Pages::Small, |arena| State::new(arena, demands, capacity))?;
        weights.lend(state.untouched_bytes())?;
        Ok(Self {
            cores: Cores::new(kernels, pool, weights, demands, capacity.batch)?,
            work: Arena::allocate(Pages::Huge, |arena| Workspace::new(arena, demands, capacity))?,
            state,
            spans: Vec::with_capacity(capacity.sequences),
        })
    }

    /// Puts a router's logits for some `tokens` of the stream in `projected[0]`.
    fn score_stream(&mut self, router: &Dense, norm: Option<Vector>, tokens: Tokens) -> Result<()> {
        let Workspace { stream, projected: [logits, ..], branch, .. } = &mut self.work;
        match norm {
            Some(norm) => self.cores.norm(stream.view(), norm, branch),
            None => branch.copy_from(stream.view()),
        }
        if tokens == Tokens::Outputs {
            branch.keep_outputs(&self.spans);
        }
        self.cores.project(branch.view(), [(router, logits)])
    }
}

impl Device for Cpu {
    fn embed(&mut self, table: &Table, scale: f32, batch: Batch<'_>) -> Result<()> {
        batch.spans.clone_into(&mut self.spans);
        if self.state.reach(batch.spans) {
            self.cores.weights.reclaim(self.state.untouched_bytes());
        }
        self.cores.embed(table, scale, batch, &mut self.work.stream)
    }

    fn norm(&mut self, weights: Vector) -> Result<()> {
        self.cores.norm(self.work.stream.view(), weights, &mut self.work.normed);
        Ok(())
    }

    fn project(&mut self, matrices: &[&Dense]) -> Result<()> {
        let targets = matrices.iter().copied().zip(&mut self.work.projected);
        self.cores.project(self.work.normed.view(), targets)
    }

    fn attend(&mut self, layer: usize, heads: &Heads) -> Result<()> {
        let Workspace { projected: [queries, keys, values, _], mixed, .. } = &mut self.work;
        let inputs = [queries.view(), keys.view(), values.view()];
        self.cores.attend(heads, &self.spans, &mut self.state.caches[layer], inputs, mixed);
        Ok(())
    }

    fn recur(&mut self, layer: usize, net: &Recurrence) -> Result<()> {
        let Workspace { normed, projected, mixed, .. } = &mut self.work;
        let mut channels = projected[0].grid(normed.view().tokens(), net.channels());
        let mut out = mixed.grid(channels.tokens(), net.value_heads * net.size);
        for (span, tokens) in activations::places(&self.spans) {
            let state = &mut self.state.recurrent[layer][span.sequence];
            self.cores.convolve(net, state, channels.take_tokens(tokens.len()));
        }
        for (span, tokens) in activations::places(&self.spans) {
            let state = &mut self.state.recurrent[layer][span.sequence];
            let inputs = projected.each_ref().map(|all| all.view().slice(tokens.clone()));
            self.cores.recur(net, state, inputs, out.take_tokens(span.tokens));
        }
        Ok(())
    }

    fn gate(&mut self, glu: &Glu) -> Result<()> {
        let Workspace { normed, projected: [gates, ..], mixed, .. } = &mut self.work;
        self.cores.gate(glu, normed.view(), gates, mixed)
    }

    fn add_projection(&mut self, matrix: &Dense, scale: f32) -> Result<()> {
        let Workspace { stream, mixed, branch, .. } = &mut self.work;
        self.cores.project(mixed.view(), [(matrix, &mut *branch)])?;
        self.cores.add(stream, scale, branch);
        Ok(())
    }

    fn keep_outputs(&mut self) -> Result<()> {
        self.work.stream.keep_outputs(&self.spans);
        self.spans.iter_mut().for_each(|span| span.tokens = span.outputs);
        Ok(())
    }

    fn route(&mut self, Experts { router, mixture, .. }: &Experts, tokens: Tokens) -> Result<()> {
        match router.early {
            true => self.score_stream(&router.matrix, None, tokens)?,
            false => self.project(&[&router.matrix])?,
        }
        self.cores.route(mixture, self.work.projected[0].view());
        if router.early {
            self.cores.weights.start_reads();
        }
        Ok(())
    }

    /// A layer changes the stream only a little, so the next router's answer for it now is a good
    /// guess at what to read while this layer computes.
    fn guess_route(&mut self, experts: &Experts, norm: Vector, tokens: Tokens) -> Result<()> {
        let Experts { router, mixture, .. } = experts;
        if self.cores.weights.wants_guesses(&router.matrix) {
            self.score_stream(&router.matrix, (!router.early).then_some(norm), tokens)?;
            self.cores.guess_route(mixture, self.work.projected[0].view());
        }
        Ok(())
    }

    fn add_experts(&mut self, Experts { mixture, shared, .. }: &Experts, scale: f32) -> Result<()> {
        if let Some((glu, gate)) = shared {
            self.gate(glu)?;
            self.cores.project(self.work.mixed.view(), [(&glu.down, &mut self.work.branch)])?;
            self.project(&[gate])?;
            self.cores.gate_tokens(&self.work.projected[0], &mut self.work.branch);
        }
        let Workspace { stream, normed, branch, .. } = &mut self.work;
        self.cores.run_experts(mixture, normed.view(), shared.is_some(), branch)?;
        self.cores.add(stream, scale, branch);
        Ok(())
    }

    fn logits(
        &mut self,
        norm: Vector,
        head: &Dense,
        divisor: f32,
        outputs: Range<usize>,
    ) -> Result<&mut [f32]> {
        let Workspace { stream, normed, logits, .. } = &mut self.work;
        self.cores.norm(stream.view().slice(outputs), norm, normed);
        self.cores.project(normed.view(), [(head, &mut *logits)])?;
        let (logits, factor) = (logits.values_mut(), 1.0 / divisor);
        if factor != 1.0 {
            logits.iter_mut().for_each(|logit| *logit *= factor);
        }
        Ok(logits)
    }

    fn clear_state(&mut self, state: usize) -> Result<()> {
        self.state.clear(state);
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.state.copy(from, to);
        Ok(())
    }

    fn settle(&mut self) {
        self.cores.weights.settle();
    }

    fn traffic(&self) -> Traffic {
        self.cores.weights.traffic()
    }

    fn trace(&mut self) -> Option<&mut Vec<Vec<u32>>> {
        Some(&mut self.cores.weights.trace)
    }
}
