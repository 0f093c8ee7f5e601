//! Recording the launches for each step.

use std::ops::Range;

use nibmul_cuda::{self as cuda, Effect, Gpu, MOST_PRODUCTS, Matrix};

use super::feed::Feed;
use super::layout::{self, LayerSlots, Resident, State, Workspace};
use super::pager::Pager;
use super::steps::{Product, Source, Step};
use super::upload::Uploader;
use crate::device::ContextParams;
use crate::error::Result;
use crate::program::{Gating, Moe, Route, Routing, Scheduled, Value};
use crate::weights::{Dense, Vector};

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
            Step::Plain(ref op) => self.run_op(op),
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

    pub(super) fn source(&self, Source { x, norm }: Source) -> cuda::Source {
        let norm = norm.map(|norm| (self.resident.vector(norm.weight), norm.epsilon));
        cuda::Source {
            values: self.work.region(x),
            rows: self.work.rows.len(),
            columns: x.width,
            norm,
        }
    }

    pub(super) fn matrix(&self, dense: &Dense) -> Matrix {
        let matrix = layout::matrix_in(self.resident.dense[dense.id], &dense.extent);
        self.with_affine(matrix, [dense.scale, dense.bias]).clamped(dense.limits)
    }

    fn with_affine(&self, matrix: Matrix, scales_and_biases: [Option<Vector>; 2]) -> Matrix {
        let [scales, biases] = scales_and_biases.map(|it| Some(self.resident.vector(it?)));
        matrix.with(scales, biases)
    }

    fn product(&self, Product { matrix, target }: &Product) -> cuda::Product {
        let effect = match &target.effect {
            Effect::Store(scale) => Effect::Store(*scale),
            Effect::Add(scale) => Effect::Add(*scale),
            Effect::SquaredRelu => Effect::SquaredRelu,
            Effect::Gate(gate, activation) => Effect::Gate(self.matrix(gate), *activation),
        };
        cuda::Product { matrix: self.matrix(matrix), effect, out: self.work.region(target.out) }
    }

    fn routing(&self, Routing { ids, weights }: Routing, experts: usize) -> cuda::Routing {
        let (chosen, weights) = (self.work.region(ids), self.work.region(weights));
        cuda::Routing { tokens: self.work.rows.len(), experts, used: ids.width, chosen, weights }
    }

    pub(super) fn route(&self, Route { logits, counts, router, out }: Route) -> cuda::Route {
        cuda::Route {
            logits: self.work.region(logits),
            gating: match router.gating {
                Gating::Softmax => cuda::Gating::Softmax,
                Gating::Sigmoid => cuda::Gating::Sigmoid,
                Gating::SqrtSoftplus => cuda::Gating::SqrtSoftplus,
            },
            counts: counts.map(|counts| self.work.region(counts)),
            logit_scale: router.logit_scale,
            balance: router.balance.map(|balance| cuda::Balance {
                bias: self.resident.vector(balance.bias),
                groups: balance.groups,
                groups_used: balance.groups_used,
            }),
            weight_sum: router.weight_sum,
            out: self.routing(out, logits.width),
        }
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
        let (matrices, parts) =
            (layer.matrices(0), [moe.weights.gate, moe.weights.up, moe.weights.down]);
        let [gate, up, down] = [0, 1, 2].map(|at| {
            self.with_affine(matrices[at], [parts[at].scales, parts[at].biases])
                .clamped(parts[at].limits)
        });
        let [hidden, out] = temporaries.map(|value| work.region(value));
        let launch = |gpu: &mut Gpu| {
            let effect = if moe.weights.has_gate() {
                Effect::Gate(gate, moe.activation)
            } else {
                Effect::SquaredRelu
            };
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
