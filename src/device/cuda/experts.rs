//! A layer of experts. The GPU starts on those that it has before the host knows which they are.
//!
//! For a few tokens the CPU computes the others meanwhile, and for a batch they are uploaded. Either
//! way, each choice's output has the same bits, and the GPU adds them up in the router's order.

use nibmul_cuda::{self as cuda, Effect, Gpu, HostOutputs, Region, Scratch};

use super::executor::Executor;
use super::handover::first_output;
use super::host::Host;
use super::resident::LayerSlots;
use super::split::suits_cpu;
use crate::error::Result;
use crate::program::Moe;
use crate::weights::ExpertPart;
use crate::weights::cache::Expert;

/// The two products of a layer's experts.
struct Launch {
    scratch: Scratch,
    layer: LayerSlots,
    routing: cuda::Routing,
    sources: [cuda::Source; 2],
    products: [cuda::Product; 2],
}

impl Launch {
    /// Records them for the experts that have a slot in `table`, or without one, for all.
    fn record(&self, gpu: &mut Gpu, table: Option<Region>) {
        let experts = (&self.layer.by_table(table), &self.routing);
        for (source, product) in self.sources.iter().zip(self.products) {
            gpu.multiply_experts(&self.scratch, source, product, experts);
        }
    }

    /// Starts them for a `wave` of experts and their slots, and empties that.
    fn start_wave(
        &self,
        gpu: &mut Gpu,
        table: Region,
        wave: &mut Vec<(usize, Option<usize>)>,
    ) -> Result<()> {
        if !wave.is_empty() {
            gpu.set_slots(table, true, wave);
            self.record(gpu, Some(table));
            wave.clear();
        }
        Ok(gpu.start()?)
    }
}

impl Executor {
    fn launch(
        &self,
        source: cuda::Source,
        routing: cuda::Routing,
        moe: &Moe,
        [hidden, out]: [Region; 2],
    ) -> Launch {
        let layer = self.slots[moe.weights.layer];
        let [gate, up, down] = ExpertPart::ALL.map(|part| {
            let all = moe.weights.part(part);
            let [scales, biases] =
                [all.scales, all.biases].map(|it| Some(self.resident.vector(it?)));
            layer.matrices(0)[part as usize].with(scales, biases).clamped(all.limits)
        });
        let effect = if moe.weights.has_gate() {
            Effect::Gate(gate, moe.activation)
        } else {
            Effect::SquaredRelu
        };
        let (rows, columns) = (routing.choices(), moe.weights.down.first.columns);
        Launch {
            scratch: self.work.scratch,
            layer,
            routing,
            sources: [source, cuda::Source { values: hidden, rows, columns, norm: None }],
            products: [
                cuda::Product::new(up, effect, hidden),
                cuda::Product::new(down, Effect::Store(1.0), out),
            ],
        }
    }

    /// Leaves each choice's output in the second of the `temporaries`, but for those that it returns.
    pub(super) fn run_experts(
        &mut self,
        source: cuda::Source,
        routing: cuda::Routing,
        moe: &Moe,
        temporaries: [Region; 2],
    ) -> Result<Option<HostOutputs>> {
        let launch = self.launch(source, routing, moe, temporaries);
        let Self { gpu, host, slots, .. } = self;
        let Some(host) = host.as_mut().filter(|host| !host.classes.is_empty()) else {
            launch.record(gpu, None);
            // The choices never leave the GPU, so a batch counts the most that they could name.
            self.resident_hits += routing.choices().min(routing.experts) as u64;
            return Ok(None);
        };

        let on_cpu = routing.tokens <= host.most_tokens && suits_cpu(&moe.weights);
        let x_len = if on_cpu { source.rows * source.columns } else { 0 };
        let message = host.handover.outbox.rows(0..x_len + routing.choices(), 1);
        if on_cpu {
            gpu.elementwise(&source, None, Effect::Store(1.0), message.rows(0..x_len, 1));
        }
        gpu.copy_rows(message.slice(4 * x_len..message.bytes()), routing.chosen, routing.used);
        host.handover.fetch(gpu, message, self.repeats)?;
        // The host is idle until the router has run, so this is the time to copy weights.
        host.promote(gpu, slots)?;
        launch.record(gpu, Some(host.tables.of_layer(moe.weights.layer)));
        gpu.start()?;

        let ids = &host.handover.received.floats()?[x_len..][..routing.choices()];
        host.helper.request(moe, bytemuck::cast_slice(ids));
        if on_cpu {
            return compute_misses(gpu, host, moe, (x_len, routing.choices()));
        }
        upload_misses(gpu, host, &launch).map(|()| None)
    }
}

fn compute_misses(
    gpu: &mut Gpu,
    Host { helper, handover, candidates, .. }: &mut Host,
    moe: &Moe,
    (x_len, choices): (usize, usize),
) -> Result<Option<HostOutputs>> {
    let (x, ids) = handover.received.floats()?.split_at(x_len);
    let (rows, answer) = handover.answer.floats()?.split_at_mut(first_output(choices));
    let rows: &mut [u32] = bytemuck::cast_slice_mut(&mut rows[..choices]);
    let outputs = helper.run_experts(moe, x, rows)?;
    if outputs.is_empty() {
        return Ok(None);
    }
    answer[..outputs.len()].copy_from_slice(outputs);
    let missed = ids.iter().zip(&*rows).filter(|(_, row)| **row != u32::MAX);
    candidates.extend(
        missed.map(|(id, _)| Expert { layer: moe.weights.layer, index: id.to_bits() as usize }),
    );

    handover.send(gpu, first_output(choices) + outputs.len())?;
    let inbox = handover.inbox;
    Ok(Some(HostOutputs {
        rows: inbox,
        outputs: inbox.slice(4 * first_output(choices)..inbox.bytes()),
    }))
}

/// The experts run in waves, and one wave is copied while the last one computes.
fn upload_misses(gpu: &mut Gpu, host: &mut Host, launch: &Launch) -> Result<()> {
    let (layer, routing, table) = (&launch.layer, &launch.routing, host.tables.wave);
    let (mut wave, mut uploads) = (Vec::new(), 0);
    while host.helper.weights_and_pool().0.cache.next_wave(&mut host.wave)? {
        while let Some(index) = host.wave.finishing.pop() {
            let cache = &mut host.helper.weights_and_pool().0.cache;
            let expert = Expert { layer: layer.weights.layer, index };
            let admission = match routing.tokens <= host.most_tokens {
                true => cache.admit(expert),
                false => cache.admit_if_empty(expert, routing.used as f32 / routing.experts as f32),
            };
            let slot = admission
                .map_or(layer.cached + uploads % layer.transit, |it| it.slot - layer.first);
            uploads += usize::from(admission.is_none());
            if wave.iter().any(|&(_, taken)| taken == Some(slot)) {
                launch.start_wave(gpu, table, &mut wave)?;
            }
            host.upload_expert(gpu, layer, index, slot)?;
            admission.inspect(|&admission| host.record(gpu, layer, expert, admission));
            wave.push((index, Some(slot)));
        }
    }
    launch.start_wave(gpu, table, &mut wave)
}
