//! Recording the launches for each step.

use std::ops::Range;

use nibmul_cuda::{self as cuda, Gpu, HostOutputs, MOST_PRODUCTS};

use super::feed::Feed;
use super::host::Host;
use super::layout::{State, Workspace};
use super::resident::{LayerSlots, Resident};
use super::steps::{Product, Source, Step};
use crate::device::journal::Journal;
use crate::device::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{Gating, Route, Routing, Scheduled};

/// A GPU with a model loaded, and all that the steps work with.
pub struct Executor {
    pub gpu: Gpu,
    pub feed: Feed,
    /// `None` if the GPU has all the weights.
    pub host: Option<Host>,
    pub state: State,
    pub work: Workspace,
    pub resident: Resident,
    /// One for each layer of experts.
    pub slots: Vec<LayerSlots>,
    pub params: ContextParams,
    pub journal: Journal,
    /// Whether passes like this one come again and again, so that its launches are worth graphs.
    pub repeats: bool,
    /// What the CPU computed of the last layer of experts.
    pub host_outputs: Option<HostOutputs>,
    pub resident_hits: u64,
}

impl Executor {
    pub fn run(&mut self, steps: &[Scheduled<Step>], rows: Range<usize>) -> Result<()> {
        self.work.rows = rows;
        for Scheduled { copy, step } in steps {
            if let Some((from, to)) = *copy {
                self.gpu.copy_rows(self.work.region(to), self.work.region(from), from.width);
            }
            if let Step::Plain(op) = step {
                for entry in self.journal.to_save(op) {
                    let [from, to] = entry.floats();
                    let (to, from) = (
                        self.work.journaled.rows(to, 1),
                        self.work.region(entry.value).rows(from, 1),
                    );
                    self.gpu.copy_rows(to, from, entry.value.width);
                }
            }
            self.run_step(step)?;
        }
        Ok(())
    }

    /// Runs only the recurrent ones of the `steps`, on what the journal has of the `kept` tokens.
    pub fn run_again(&mut self, steps: &[Scheduled<Step>], kept: Batch<'_>) -> Result<()> {
        self.work.rows = 0..kept.tokens.len();
        self.feed.send(&mut self.gpu, &self.work, kept)?;
        for scheduled in steps {
            if let Step::Plain(op) = &scheduled.step
                && op.is_recurrent()
            {
                for entry in self.journal.to_restore(op, kept) {
                    let from = self.work.journaled.rows(entry.floats()[1].clone(), 1);
                    self.gpu.copy_rows(self.work.region(entry.value), from, entry.value.width);
                }
                self.run_op(op);
            }
        }
        Ok(self.gpu.start_as_graph()?)
    }

    fn run_step(&mut self, step: &Step) -> Result<()> {
        let region = |value| self.work.region(value);
        match *step {
            Step::Plain(ref op) => self.run_op(op),
            Step::Multiply { source, ref products, route }
                if products.iter().flat_map(Product::matrices).any(|it| !self.resident.has(it)) =>
            {
                let source = self.source(source);
                products.iter().try_for_each(|product| self.multiply_anywhere(&source, product))?;
                route.inspect(|&route| self.gpu.route(&self.route(route)));
            }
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
                let (source, routing) =
                    (self.source(source), self.routing(routing, moe.weights.count));
                self.host_outputs =
                    self.run_experts(source, routing, moe, [hidden, outputs].map(region))?;
            }
            Step::Combine { routing, ref moe, outputs, shared, target } => {
                let routing = self.routing(routing, moe.weights.count);
                let shared = shared.map(|(outputs, gates)| cuda::SharedExpert {
                    outputs: region(outputs),
                    gates: gates.map(region),
                });
                let (outputs, out) = ((region(outputs), target.out.width), region(target.out));
                self.gpu.combine(
                    &routing,
                    outputs,
                    self.host_outputs,
                    shared,
                    (target.effect, out),
                );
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

    fn product(&self, Product { matrix, target }: &Product) -> cuda::Product {
        let effect = target.effect.map_gate(|gate| self.resident.matrix(&gate));
        cuda::Product::new(self.resident.matrix(matrix), effect, self.work.region(target.out))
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
}
