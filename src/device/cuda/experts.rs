//! Routing, and the experts' products.

use nibmul_cuda::{Bank, Effect, Gpu, Product, Routing, Source};

use super::Cuda;
use crate::device::{Experts, Gating, Mixture, Tokens};
use crate::error::Result;

impl Cuda {
    fn routing(&self, mixture: &Mixture, tokens: usize) -> Routing {
        Routing {
            tokens,
            experts: mixture.bank.count,
            used: mixture.used,
            sigmoid: mixture.gating == Gating::Sigmoid,
            logits: self.work.router_logits,
            chosen: self.work.chosen,
            weights: self.work.weights,
        }
    }

    /// The products of the shared expert that read `normed`.
    fn shared_inputs(&self, experts: &Experts) -> Option<[Product; 2]> {
        let (glu, gate) = experts.shared.as_ref()?;
        Some([self.gated(glu), self.stored(gate, self.work.shared_gates)])
    }

    /// A router that reads `normed` shares its launch with the shared expert.
    pub(super) fn choose_experts(&mut self, experts: &Experts, tokens: Tokens) -> Result<()> {
        let mut source = self.normed();
        if experts.router.early {
            source.norm = None;
            if tokens == Tokens::Outputs {
                (source.values, source.rows) = self.gather_outputs()?;
            }
        }
        let router = self.stored(&experts.router.matrix, self.work.router_logits);
        let products: &[Product] = match self.shared_inputs(experts) {
            Some([hidden, gate]) if !experts.router.early => &[router, hidden, gate],
            _ => &[router],
        };
        let routing = self.routing(&experts.mixture, source.rows);
        self.gpu.multiply(&self.work.scratch, &source, products, Some(&routing));
        Ok(())
    }

    pub(super) fn run_experts(&mut self, experts: &Experts, scale: f32) -> Result<()> {
        if self.tokens == 0 {
            return Ok(());
        }
        if let Some(products) = self.shared_inputs(experts).filter(|_| experts.router.early) {
            self.gpu.multiply(&self.work.scratch, &self.normed(), &products, None);
        }
        if let Some((glu, _)) = &experts.shared {
            self.multiply_mixed(&glu.down, Effect::Store(1.0), self.work.shared_outputs);
        }

        let (mixture, work, input) = (&experts.mixture, &self.work, self.normed());
        let (shelf, routing) =
            (&self.shelves[mixture.bank.layer], self.routing(mixture, self.tokens));
        let bank =
            Bank { slot_bytes: shelf.slot_bytes(), slots: self.pager.as_ref().map(|_| work.slots) };
        let [gate, up, down] = shelf.matrices(0);
        let columns = mixture.bank.first[2].columns;
        let hidden = Source { values: work.hidden, rows: routing.choices(), columns, norm: None };
        let launch = |gpu: &mut Gpu| {
            let effect = Effect::Gate(gate, mixture.activation);
            let first = Product { matrix: up, effect, out: work.hidden };
            gpu.multiply_experts(&work.scratch, &input, first, (&bank, &routing));
            let second =
                Product { matrix: down, effect: Effect::Store(1.0), out: work.expert_outputs };
            gpu.multiply_experts(&work.scratch, &hidden, second, (&bank, &routing));
        };
        match &mut self.pager {
            Some(pager) => pager.run(&mut self.gpu, (shelf, &routing), work.slots, launch)?,
            None => {
                launch(&mut self.gpu);
                // The choices never leave the GPU, so a batch counts the most that they could name.
                self.resident_hits += routing.choices().min(routing.experts) as u64;
            }
        }

        let shared = experts.shared.as_ref().map(|_| [work.shared_outputs, work.shared_gates]);
        let outputs = (work.expert_outputs, self.demands.width);
        self.gpu.combine(&routing, outputs, shared, (self.fed.stream, scale));
        Ok(())
    }
}
