//! An NVIDIA GPU as a device. Its operations only record launches, so that a whole pass of decode
//! can start as one graph when its logits are asked for.

mod experts;
mod feed;
mod layout;
mod load;
mod needs;
mod pager;
mod upload;

use std::ops::Range;

use nibmul_cuda::{
    Attention, AttentionInputs, DeltaNet, Effect, Gpu, Matrix, Product, Region, Source,
};

use feed::{Fed, Feed};
use layout::{Memories, Resident, Shelf, Workspace};
pub use needs::Needs;
use pager::Pager;
use upload::Uploader;

use super::{Batch, Capacity, Demands, Device, Experts, Glu, Heads, Recurrence, Span, Tokens};
use crate::error::{Error, Result};
use crate::weights::{CacheStats, Dense, Table, Traffic, Vector};

/// Passes of up to this many tokens come again and again, as when guesses are checked.
const REPLAYED_TOKENS: usize = 8;

pub struct Cuda {
    /// First, so that it lets go of the pinned buffers before they are freed.
    gpu: Gpu,
    feed: Feed,
    pager: Option<Pager>,
    /// Without a pager, only the owner of its pinned buffers.
    _idle_uploader: Option<Uploader>,
    memories: Memories,
    work: Workspace,
    resident: Resident,
    shelves: Vec<Shelf>,
    demands: Demands,
    capacity: Capacity,
    spans: Vec<Span>,
    fed: Fed,
    projected: [Region; 4],
    /// In the stream.
    tokens: usize,
    /// `normed` is never stored: each product applies these weights as it reads the stream.
    norm: Option<Vector>,
    /// Whether the recorded launches are worth a graph.
    replays: bool,
    resident_hits: u64,
}

impl From<nibmul_cuda::Error> for Error {
    fn from(error: nibmul_cuda::Error) -> Self {
        Self::Gpu(error.to_string())
    }
}

impl Cuda {
    fn vector(&self, vector: Vector) -> Region {
        self.resident.vectors[vector.0]
    }

    fn matrix(&self, dense: &Dense) -> Matrix {
        layout::matrix_in(self.resident.dense[dense.id], &dense.extent)
    }

    fn normed(&self) -> Source {
        let norm = self.norm.map(|weights| (self.vector(weights), self.demands.epsilon));
        Source { values: self.fed.stream, rows: self.tokens, columns: self.demands.width, norm }
    }

    fn stored(&self, dense: &Dense, out: Region) -> Product {
        Product { matrix: self.matrix(dense), effect: Effect::Store(1.0), out }
    }

    fn gated(&self, glu: &Glu) -> Product {
        let effect = Effect::Gate(self.matrix(&glu.gate), glu.activation);
        Product { matrix: self.matrix(&glu.up), effect, out: self.work.branch }
    }

    fn multiply_mixed(&mut self, dense: &Dense, effect: Effect, out: Region) {
        let columns = dense.extent.columns;
        let source = Source { values: self.work.branch, rows: self.tokens, columns, norm: None };
        let product = Product { matrix: self.matrix(dense), effect, out };
        self.gpu.multiply(&self.work.scratch, &source, &[product], None);
    }

    /// The stream's outputs, one after another, and how many they are.
    fn gather_outputs(&mut self) -> Result<(Region, usize)> {
        if self.spans.iter().all(|span| span.outputs == span.tokens) {
            return Ok((self.fed.stream, self.tokens));
        }
        let (width, mut end, mut kept) = (self.demands.width, 0, 0);
        for span in &self.spans {
            end += span.tokens;
            let to = self.work.branch.rows(kept..kept + span.outputs, width);
            self.gpu.copy(to, self.fed.stream.rows(end - span.outputs..end, width))?;
            kept += span.outputs;
        }
        self.replays = false;
        Ok((self.work.branch, kept))
    }

    fn multiply_head(&mut self, norm: Vector, head: &Dense, divisor: f32, outputs: Range<usize>) {
        self.norm = Some(norm);
        let (rows, values) = (outputs.len(), self.fed.stream.rows(outputs, self.demands.width));
        let source = Source { values, rows, ..self.normed() };
        let effect = Effect::Store(1.0 / divisor);
        let product = Product { matrix: self.matrix(head), effect, out: self.work.branch };
        self.gpu.multiply(&self.work.scratch, &source, &[product], None);
    }

    /// Runs the pass, and fetches its result.
    fn receive(&mut self, result: Region, words: usize) -> Result<&mut [u32]> {
        if std::mem::take(&mut self.replays) {
            self.gpu.start_as_graph()?;
        }
        self.feed.receive(&mut self.gpu, result, words)
    }
}

impl Device for Cuda {
    fn embed(&mut self, _table: &Table, scale: f32, batch: Batch<'_>) -> Result<()> {
        batch.spans.clone_into(&mut self.spans);
        self.tokens = batch.tokens.len();
        self.replays = self.pager.is_none() && self.tokens <= REPLAYED_TOKENS.max(self.spans.len());
        self.fed = self.feed.send(&mut self.gpu, self.work.fed, scale, batch)?;
        Ok(())
    }

    fn norm(&mut self, weights: Vector) -> Result<()> {
        self.norm = Some(weights);
        Ok(())
    }

    fn project(&mut self, matrices: &[&Dense]) -> Result<()> {
        self.projected = self.work.projected(self.tokens, matrices);
        let mut products = [self.stored(matrices[0], self.projected[0]); 4];
        for (index, dense) in matrices.iter().enumerate().skip(1) {
            products[index] = self.stored(dense, self.projected[index]);
        }
        self.gpu.multiply(&self.work.scratch, &self.normed(), &products[..matrices.len()], None);
        Ok(())
    }

    fn attend(&mut self, layer: usize, heads: &Heads) -> Result<()> {
        let attention = Attention {
            shape: layout::kv_shape(heads, &self.capacity),
            cache: self.memories.caches[layer],
            scale: heads.scale,
            window: heads.window,
            norms: heads.norms.map(|norms| norms.map(|norm| self.vector(norm))),
            epsilon: self.demands.epsilon,
            rotated: if heads.rotated { self.demands.rotary.dimensions } else { 0 },
            pairing: self.demands.rotary.pairing,
            gated: heads.gated,
        };
        let ([queries, keys, values, _], Workspace { branch, scratch, .. }) =
            (self.projected, &self.work);
        let inputs =
            AttentionInputs { projected: [queries, keys, values], rotations: self.fed.rotations };
        self.gpu.attend(scratch, &attention, (&self.feed.spans, self.fed.spans), &inputs, *branch);
        Ok(())
    }

    fn recur(&mut self, layer: usize, net: &Recurrence) -> Result<()> {
        let Memories { states, state_words, ref state_starts, .. } = self.memories;
        let net = DeltaNet {
            shape: layout::delta_shape(net),
            states: states.rows(state_starts[layer]..states.bytes() / 4, 1),
            stride: state_words,
            tiled: net.tiled,
            taps: self.vector(net.taps),
            decay_rates: self.vector(net.decay_rates),
            step_biases: self.vector(net.step_biases),
            norm: self.vector(net.norm),
            epsilon: self.demands.epsilon,
        };
        let spans = (&self.feed.spans[..], self.fed.spans);
        self.gpu.recur(&net, spans, self.projected, self.work.branch);
        Ok(())
    }

    fn gate(&mut self, glu: &Glu) -> Result<()> {
        self.gpu.multiply(&self.work.scratch, &self.normed(), &[self.gated(glu)], None);
        Ok(())
    }

    fn add_projection(&mut self, matrix: &Dense, scale: f32) -> Result<()> {
        self.multiply_mixed(matrix, Effect::Add(scale), self.fed.stream);
        Ok(())
    }

    fn keep_outputs(&mut self) -> Result<()> {
        let (outputs, count) = self.gather_outputs()?;
        if count < self.tokens {
            self.gpu.copy(self.fed.stream, outputs.rows(0..count, self.demands.width))?;
        }
        self.tokens = count;
        self.spans.iter_mut().for_each(|span| span.tokens = span.outputs);
        // No logits will be asked for, so the pass ends here.
        if self.tokens == 0 {
            self.gpu.finish()?;
        }
        Ok(())
    }

    fn route(&mut self, experts: &Experts, tokens: Tokens) -> Result<()> {
        self.choose_experts(experts, tokens)
    }

    /// A guess would cost every layer one more wait for the GPU.
    fn guess_route(&mut self, _: &Experts, _: Vector, _: Tokens) -> Result<()> {
        Ok(())
    }

    fn add_experts(&mut self, experts: &Experts, scale: f32) -> Result<()> {
        self.run_experts(experts, scale)
    }

    fn logits(
        &mut self,
        norm: Vector,
        head: &Dense,
        divisor: f32,
        outputs: Range<usize>,
    ) -> Result<&mut [f32]> {
        let words = outputs.len() * self.demands.vocabulary;
        self.multiply_head(norm, head, divisor, outputs);
        self.receive(self.work.branch, words).map(bytemuck::cast_slice_mut)
    }

    fn likeliest(
        &mut self,
        norm: Vector,
        head: &Dense,
        divisor: f32,
        outputs: Range<usize>,
    ) -> Result<Option<&[u32]>> {
        let rows = outputs.len();
        self.multiply_head(norm, head, divisor, outputs);
        self.gpu.argmax(self.work.branch, rows, self.demands.vocabulary, self.work.likeliest);
        Ok(Some(self.receive(self.work.likeliest, rows)?))
    }

    fn clear_state(&mut self, state: usize) -> Result<()> {
        Ok(self.gpu.zero(self.memories.state(state))?)
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        Ok(self.gpu.copy(self.memories.state(to), self.memories.state(from))?)
    }

    fn settle(&mut self) {
        self.gpu.discard();
        self.pager.iter_mut().for_each(Pager::settle);
    }

    fn gpu_bytes_in_use(&self) -> Option<u64> {
        Some(self.gpu.info().total_bytes - self.gpu.free_bytes().ok()?)
    }

    fn traffic(&self) -> Traffic {
        let experts = CacheStats { hits: self.resident_hits, ..CacheStats::default() };
        self.pager.as_ref().map_or(Traffic { experts, ..Traffic::default() }, Pager::traffic)
    }
}
