//! Recording the launches for each step.

use std::ops::Range;

use nibmul_cuda::{self as cuda, Effect, Gpu, MOST_PRODUCTS, Matrix, Region};

use super::feed::Feed;
use super::layout::{self, LayerSlots, Resident, State, Workspace};
use super::pager::Pager;
use super::steps::{Product, Source, Step};
use super::upload::Uploader;
use crate::device::ContextParams;
use crate::error::Result;
use crate::program::{AttentionOp, DeltaNetOp, Gating, Moe, Route, Routing, Scheduled, Value};
use crate::weights::Dense;

/// A GPU with a model loaded, and all that the steps work with.
pub struct Executor {
    /// This is first, so that it lets go of the pinned buffers before they are freed.
    pub gpu: Gpu,
    pub feed: Feed,
    pub pager: Option<Pager>,
    /// Without a pager, this is kept only because it owns pinned buffers.
    pub _idle_uploader: Option<Uploader>,
    pub state: State,
    pub work: Workspace,
    pub resident: Resident,
    /// One for each layer of experts.
    pub slots: Vec<LayerSlots>,
    pub params: ContextParams,
    pub resident_hits: u64,
}

impl Executor {
    pub fn run(&mut self, steps: &[Scheduled<Step>], rows: Range<usize>) -> Result<()> {
        self.work.rows = rows;
        for Scheduled { copy, step } in steps {
            if let Some((from, to)) = *copy {
                self.gpu.copy_rows(self.work.region(to), self.work.region(from), from.width);
            }
            self.run_step(step)?;
        }
        Ok(())
    }

    fn run_step(&mut self, step: &Step) -> Result<()> {
        let region = |value| self.work.region(value);
        match *step {
            Step::Embed(_) => {}
            Step::Multiply { source, ref products, route } => {
                let mut all = [self.product(&products[0]); MOST_PRODUCTS];
                for (slot, product) in all.iter_mut().zip(products).skip(1) {
                    *slot = self.product(product);
                }
                let (source, route) = (self.source(source), route.map(|route| self.route(route)));
                self.gpu.multiply(
                    &self.work.scratch,
                    &source,
                    &all[..products.len()],
                    route.as_ref(),
                );
            }
            Step::Elementwise { source, row_gates, target } => {
                let (source, out) = (self.source(source), region(target.out));
                self.gpu.elementwise(&source, row_gates.map(region), target.effect, out);
            }
            Step::Attention(ref op) => self.attend(op),
            Step::DeltaNet(ref op) => self.delta_net(op),
            Step::Route(route) => self.gpu.route(&self.route(route)),
            Step::Experts { source, routing, ref moe, hidden, outputs } => {
                self.run_experts(source, routing, moe, [hidden, outputs])?;
            }
            Step::Combine { routing, ref moe, outputs, shared, target } => {
                let routing = self.routing(routing, moe.weights.count);
                let shared = shared.map(|(outputs, gates)| cuda::SharedExpert {
                    outputs: region(outputs),
                    gates: gates.map(region),
                });
                let outputs = (region(outputs), target.out.width);
                self.gpu.combine(&routing, outputs, shared, (target.effect, region(target.out)));
            }
        }
        Ok(())
    }

    fn source(&self, Source { x, norm }: Source) -> cuda::Source {
        let norm = norm.map(|norm| (self.resident.vector(norm.weight), norm.epsilon));
        cuda::Source {
            values: self.work.region(x),
            rows: self.work.rows.len(),
            columns: x.width,
            norm,
        }
    }

    fn matrix(&self, dense: &Dense) -> Matrix {
        let matrix = layout::matrix_in(self.resident.dense[dense.id], &dense.extent);
        dense.bias.map_or(matrix, |bias| matrix.with_bias(self.resident.vector(bias)))
    }

    fn product(&self, Product { matrix, target }: &Product) -> cuda::Product {
        let effect = match &target.effect {
            Effect::Store(scale) => Effect::Store(*scale),
            Effect::Add(scale) => Effect::Add(*scale),
            Effect::Gate(gate, activation) => Effect::Gate(self.matrix(gate), *activation),
        };
        cuda::Product { matrix: self.matrix(matrix), effect, out: self.work.region(target.out) }
    }

    fn routing(&self, Routing { ids, weights }: Routing, experts: usize) -> cuda::Routing {
        let (chosen, weights) = (self.work.region(ids), self.work.region(weights));
        cuda::Routing { tokens: self.work.rows.len(), experts, used: ids.width, chosen, weights }
    }

    fn route(&self, Route { logits, gating, out }: Route) -> cuda::Route {
        let out = self.routing(out, logits.width);
        cuda::Route { logits: self.work.region(logits), sigmoid: gating == Gating::Sigmoid, out }
    }

    fn attend(&mut self, &AttentionOp { qkv, ref attention, cache, out }: &AttentionOp) {
        let (work, qk_norm, rope) = (&self.work, attention.qk_norm, attention.rope);
        let layer = cuda::Attention {
            shape: layout::kv_shape(attention, &self.params),
            cache: self.state.kv_caches[cache],
            scale: attention.scale,
            window: attention.window,
            norms: qk_norm.map(|norm| [norm.query, norm.key].map(|it| self.resident.vector(it))),
            epsilon: qk_norm.map_or(0.0, |norm| norm.epsilon),
            rotated: rope.map_or(0, |rope| rope.dimensions),
            pairing: rope.map_or(nibmul_kernels::Pairing::Halves, |rope| rope.pairing),
            gated: attention.gated,
        };
        let inputs = cuda::AttentionInputs {
            projected: qkv.map(|value| work.region(value)),
            rotations: rope.map_or(Region::default(), |rope| self.feed.rotations(&rope)),
        };
        self.gpu.attend(&work.scratch, &layer, self.feed.spans(), &inputs, work.region(out));
    }

    fn delta_net(&mut self, &DeltaNetOp { inputs, ref net, state, out }: &DeltaNetOp) {
        let layer = cuda::DeltaNet {
            shape: layout::delta_shape(net),
            states: self.state.starting_at_layer(state),
            stride: self.state.words,
            tiled: net.tiled,
            taps: self.resident.vector(net.conv_taps),
            decay_rates: self.resident.vector(net.decay_rates),
            step_biases: self.resident.vector(net.alpha_biases),
            norm: self.resident.vector(net.norm.weight),
            epsilon: net.norm.epsilon,
        };
        let inputs = inputs.map(|value| self.work.region(value));
        self.gpu.recur(&layer, self.feed.spans(), inputs, self.work.region(out));
    }

    fn run_experts(
        &mut self,
        source: Source,
        routing: Routing,
        moe: &Moe,
        temporaries: [Value; 2],
    ) -> Result<()> {
        let (source, routing) = (self.source(source), self.routing(routing, moe.weights.count));
        let (work, layer) = (&self.work, &self.slots[moe.weights.layer]);
        let slot_of = self.pager.as_ref().map(|_| work.slot_table);
        let slots = cuda::ExpertSlots { slot_bytes: layer.slot_bytes(), slot_of };
        let ([gate, up, down], [hidden, out]) =
            (layer.matrices(0), temporaries.map(|value| work.region(value)));
        let launch = |gpu: &mut Gpu| {
            let effect = Effect::Gate(gate, moe.activation);
            let first = cuda::Product { matrix: up, effect, out: hidden };
            gpu.multiply_experts(&work.scratch, &source, first, (&slots, &routing));
            let (rows, columns) = (routing.choices(), moe.weights.down.first.columns);
            let hidden = cuda::Source { values: hidden, rows, columns, norm: None };
            let second = cuda::Product { matrix: down, effect: Effect::Store(1.0), out };
            gpu.multiply_experts(&work.scratch, &hidden, second, (&slots, &routing));
        };
        match &mut self.pager {
            Some(pager) => pager.run(&mut self.gpu, (layer, &routing), work.slot_table, launch)?,
            None => {
                launch(&mut self.gpu);
                // The choices never leave the GPU, so a batch counts the most that they could name.
                self.resident_hits += routing.choices().min(routing.experts) as u64;
            }
        }
        Ok(())
    }
}
