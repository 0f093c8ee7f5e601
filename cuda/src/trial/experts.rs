//! A layer of experts, from its router to its sum.

use nibmul_kernels::Format;

use super::rig::{CPU, FLOATS, Rig};
use crate::{
    Effect, ExpertSlots, Gating, GpuArena, Matrix, Product, Result, Route, Routing, Source,
};

pub const EXPERTS: usize = 3;
pub const USED: usize = 2;
pub const COLUMNS: usize = 256;
const ROWS: usize = 8;
/// One token is routed within its router's launch, and these many are grouped by expert.
const BATCH: usize = 5;

impl Rig<'_> {
    pub fn experts(&mut self, format: Format) -> Result<()> {
        let router = self.weights(Format::F32, EXPERTS, COLUMNS);
        let experts = [(); EXPERTS].map(|()| self.weights(format, ROWS, COLUMNS));
        let (x, values) = self.input(BATCH * COLUMNS)?;
        let logit_scale = 0.1;
        let (mut chosen, mut outputs, mut sums) = (vec![], vec![], vec![0.0; BATCH * ROWS]);
        for (x, sum) in x.chunks(COLUMNS).zip(sums.chunks_mut(ROWS)) {
            let (logits, mut order) = (router.times(x), Vec::from_iter(0..EXPERTS));
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let mut weights = [0, 1].map(|rank| logits[order[rank]] * logit_scale);
            CPU.softmax(&mut weights);
            for (&expert, weight) in order.iter().zip(weights) {
                let output = experts[expert].times(x);
                CPU.add_scaled(sum, weight, &output);
                chosen.push(expert as u32);
                outputs.extend(output);
            }
        }

        // The experts lie in their slots from last to first.
        let slot_bytes = Matrix::bytes(format, ROWS, COLUMNS).next_multiple_of(GpuArena::ALIGNMENT);
        let (all, table) = (self.output(EXPERTS * slot_bytes / 4)?, self.output(EXPERTS)?);
        let places = Vec::from_iter((0..EXPERTS).map(|it| (it, Some(EXPERTS - 1 - it))));
        self.gpu.set_slots(table, true, &places);
        for (slot, expert) in experts.iter().rev().enumerate() {
            self.matrix_in(all.slice(slot * slot_bytes..all.bytes), expert)?;
        }
        let slots = ExpertSlots { all, slot_bytes, slot_of: Some(table) };
        let (router, first) = (self.matrix(&router)?, Matrix::new(format, ROWS, COLUMNS, all));

        for tokens in [1, BATCH] {
            let (choices, store) = (tokens * USED, Effect::Store(1.0));
            let (ids, weights) = (self.output(choices)?, self.output(choices)?);
            let routing = Routing { tokens, experts: EXPERTS, used: USED, chosen: ids, weights };
            let route = Route {
                logits: self.output(tokens * EXPERTS)?,
                gating: Gating::Softmax,
                counts: None,
                logit_scale,
                balance: None,
                weight_sum: 1.0,
                out: routing,
            };
            let (each, sum) = (self.output(choices * ROWS)?, self.output(tokens * ROWS)?);
            let source = Source { values, rows: tokens, columns: COLUMNS, norm: None };
            let (gpu, scratch) = (&mut *self.gpu, &self.scratch);
            gpu.multiply(
                scratch,
                &source,
                &[Product::new(router, store, route.logits)],
                Some(&route),
            );
            gpu.multiply_experts(
                scratch,
                &source,
                Product::new(first, store, each),
                (&slots, &routing),
            );
            gpu.combine(&routing, (each, ROWS), None, None, (Effect::Store(1.0), sum));
            let bound = self.product_bound(format);
            self.expect_integers(ids, &chosen[..choices])?;
            self.expect(each, &outputs[..choices * ROWS], bound)?;
            self.expect(sum, &sums[..tokens * ROWS], bound.max(FLOATS))?;
        }
        Ok(())
    }
}
