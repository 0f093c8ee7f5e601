//! The host's part in a model that does not fit the GPU.

use nibmul_cuda::{Gpu, GpuArena, Region};

use super::handover::Handover;
use super::resident::{LayerSlots, slot_bytes};
use super::upload::Uploader;
use crate::device::cpu::Helper;
use crate::error::Result;
use crate::weights::cache::{Admission, Expert};
use crate::weights::{Catalog, ExpertPart, SizeClass, Wave};

/// Tables on the GPU that give each expert's slot there, or -1.
#[derive(Clone, Copy)]
pub struct SlotTables {
    /// That of each layer in turn. It follows the cache's tier.
    cached: Region,
    /// That of the experts that were just uploaded.
    pub wave: Region,
    experts: usize,
}

impl SlotTables {
    pub fn new(arena: &mut GpuArena, catalog: &Catalog) -> Self {
        let experts = catalog.experts.iter().map(|layer| layer.count).max().unwrap_or(0);
        let cached = arena.take_words(catalog.experts.len() * experts);
        Self { cached, wave: arena.take_words(experts), experts }
    }

    pub fn of_layer(&self, layer: usize) -> Region {
        self.cached.rows(layer..layer + 1, self.experts)
    }

    fn entry(&self, expert: Expert) -> usize {
        expert.layer * self.experts + expert.index
    }
}

pub struct Host {
    pub helper: Helper,
    pub handover: Handover,
    pub uploader: Uploader,
    pub transit: Region,
    pub tables: SlotTables,
    /// The CPU computes passes of up to this many tokens. Weights are uploaded for longer ones.
    pub most_tokens: usize,
    /// Whether the helper holds the middle of a feed-forward block.
    pub has_hidden: bool,
    /// The experts that the CPU last computed. Some may deserve a place on the GPU.
    pub candidates: Vec<Expert>,
    pub wave: Wave,
    /// The GPU's cached slots, and whether what they hold is known. A failed pass leaves that in doubt.
    pub classes: Vec<SizeClass>,
    pub is_sure: bool,
}

impl Host {
    /// Before the first pass and after a failed one, empties the GPU's tier.
    pub fn prepare(&mut self, gpu: &mut Gpu, layers: &[LayerSlots]) -> Result<()> {
        if !self.is_sure && !self.classes.is_empty() {
            let layers: Vec<_> = layers.iter().map(|slots| slots.weights).collect();
            let tier = SizeClass::tier(slot_bytes, &layers, &self.classes);
            self.helper.weights_and_pool().0.cache.set_gpu_tier(tier);
            gpu.fill(self.tables.cached, 0xff)?;
        }
        self.is_sure = true;
        Ok(())
    }

    pub fn cancel(&mut self) {
        self.helper.weights_and_pool().0.cancel();
        self.candidates.clear();
        (self.has_hidden, self.is_sure) = (false, false);
    }

    /// Starts to copy an expert that the host has into a slot.
    pub fn upload_expert(
        &mut self,
        gpu: &mut Gpu,
        layer: &LayerSlots,
        index: usize,
        slot: usize,
    ) -> Result<()> {
        let (weights, pool) = self.helper.weights_and_pool();
        let experts = &layer.weights;
        for (part, target) in ExpertPart::ALL.into_iter().zip(layer.matrices(slot)) {
            let bytes = weights.expert_bytes(experts, index, part);
            self.uploader.send((gpu, pool), &target, &experts.part(part).first, bytes)?;
        }
        Ok(())
    }

    /// Makes the GPU's table follow an `admission`.
    pub fn record(&self, gpu: &mut Gpu, layer: &LayerSlots, expert: Expert, admission: Admission) {
        let admitted = (self.tables.entry(expert), Some(admission.slot - layer.first));
        let evicted = admission.evicted.map_or(admitted, |it| (self.tables.entry(it), None));
        gpu.set_slots(self.tables.cached, false, &[admitted, evicted]);
    }

    /// Uploads those of the candidates that deserve it.
    pub fn promote(&mut self, gpu: &mut Gpu, layers: &[LayerSlots]) -> Result<()> {
        while let Some(expert) = self.candidates.pop() {
            let (cache, layer) =
                (&mut self.helper.weights_and_pool().0.cache, &layers[expert.layer]);
            if cache.is_on_host(expert)
                && !cache.is_on_gpu(expert)
                && let Some(admission) = cache.admit(expert)
            {
                self.upload_expert(gpu, layer, expert.index, admission.slot - layer.first)?;
                self.record(gpu, layer, expert, admission);
            }
        }
        Ok(())
    }
}
