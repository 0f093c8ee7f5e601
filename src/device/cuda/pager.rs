//! The expert cache on the GPU, with the same policy as the one on the host.
//!
//! A layer's experts run in waves: first the hits, while the first misses are read, and so on. The
//! CUDA stream puts a slot's new contents after every launch that reads its old ones.

use nibmul_cuda::{Gpu, Region, Routing};

use super::layout::LayerSlots;
use super::upload::Uploader;
use crate::error::Result;
use crate::weights::policy::Policy;
use crate::weights::{SizeClass, Traffic};

const ABSENT: i32 = -1;
/// The most misses in a wave. It bounds how much of the cache a prefill can flush.
const WAVE_MISSES: usize = 16;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The layer and the expert.
    owner: Option<(usize, usize)>,
    /// Whether the current layer has yet to run it.
    pinned: bool,
}

pub struct Pager {
    uploader: Uploader,
    policy: Policy,
    /// The slots of each size of expert.
    pools: Vec<Vec<Slot>>,
    /// By layer, then expert.
    slot_of: Vec<Vec<Option<usize>>>,
    chosen: Vec<u32>,
    /// The current layer's experts: those without a slot, and the slots of those on their way.
    missing: Vec<usize>,
    loading: Vec<(usize, usize)>,
    /// The slot of each expert in the next wave.
    wave: Vec<i32>,
    traffic: Traffic,
    /// What loading the model read.
    bytes_before: u64,
}

impl Pager {
    pub fn new(
        uploader: Uploader,
        layers: &[LayerSlots],
        classes: &[SizeClass],
        choices: usize,
    ) -> Self {
        let experts = layers.iter().map(|slots| slots.weights.count).max().unwrap_or(0);
        Self {
            bytes_before: uploader.bytes_read(),
            uploader,
            policy: Policy::new(layers.len(), experts),
            pools: classes.iter().map(|class| vec![Slot::default(); class.slots]).collect(),
            slot_of: layers.iter().map(|slots| vec![None; slots.weights.count]).collect(),
            chosen: Vec::with_capacity(choices),
            missing: Vec::with_capacity(experts),
            loading: Vec::with_capacity(experts),
            wave: vec![ABSENT; experts],
            traffic: Traffic::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        let mut traffic = self.traffic;
        traffic.experts.bytes_read = self.uploader.bytes_read() - self.bytes_before;
        traffic
    }

    /// Calls `launch` for each wave, with the wave's slots in `table`.
    pub fn run(
        &mut self,
        gpu: &mut Gpu,
        (slots, routing): (&LayerSlots, &Routing),
        table: Region,
        launch: impl Fn(&mut Gpu),
    ) -> Result<()> {
        self.chosen.resize(routing.choices(), 0);
        gpu.download(bytemuck::cast_slice_mut(&mut self.chosen), routing.chosen)?;
        self.sort_out(slots, routing.used);
        loop {
            self.start_reads(slots);
            if self.wave.iter().any(|&slot| slot != ABSENT) {
                gpu.upload(table, bytemuck::cast_slice(&self.wave))?;
                launch(gpu);
                gpu.start()?;
                for slot in self.wave.iter_mut().filter(|slot| **slot != ABSENT) {
                    self.pools[slots.pool][*slot as usize].pinned = false;
                    *slot = ABSENT;
                }
            }
            if self.loading.is_empty() && self.missing.is_empty() {
                return Ok(());
            }
            self.uploader.finish(gpu)?;
            // Only now do the slots hold them, so a failed read leaves no wrong owner.
            for (expert, slot) in self.loading.drain(..) {
                self.pools[slots.pool][slot].owner = Some((slots.weights.layer, expert));
                self.slot_of[slots.weights.layer][expert] = Some(slot);
                self.wave[expert] = slot as i32;
            }
        }
    }

    /// Puts the hits in the first wave, and the rest in `missing`.
    fn sort_out(&mut self, slots: &LayerSlots, used: usize) {
        let layer = slots.weights.layer;
        self.chosen.chunks(used).for_each(|chosen| self.policy.observe(layer, chosen));
        self.chosen.sort_unstable_by(|a, b| b.cmp(a));
        self.chosen.dedup();
        for expert in self.chosen.iter().map(|&expert| expert as usize) {
            if let Some(slot) = self.slot_of[layer][expert] {
                self.pools[slots.pool][slot].pinned = true;
                self.wave[expert] = slot as i32;
                self.traffic.experts.hits += 1;
            } else {
                self.missing.push(expert);
                self.traffic.experts.misses += 1;
                self.traffic.missed_bytes += slots.weights.expert_bytes() as u64;
            }
        }
    }

    fn start_reads(&mut self, slots: &LayerSlots) {
        let pool = &mut self.pools[slots.pool];
        while self.loading.len() < (pool.len() / 2).clamp(1, WAVE_MISSES)
            && let Some(&expert) = self.missing.last()
        {
            let unpinned = pool.iter().enumerate().filter(|(_, slot)| !slot.pinned);
            let owners = unpinned.map(|(number, slot)| (number, slot.owner));
            let Some(victim) = self.policy.victim(owners) else { return };
            if let Some((layer, evicted)) = pool[victim].owner {
                self.slot_of[layer][evicted] = None;
                self.traffic.experts.evictions += 1;
            }
            pool[victim] = Slot { owner: None, pinned: true };
            self.missing.pop();
            self.loading.push((expert, victim));
            for (extent, target) in
                slots.weights.expert(expert).into_iter().zip(slots.matrices(victim))
            {
                self.uploader.request(extent, target);
            }
        }
    }

    /// Gives up the current layer, and waits for every read.
    pub fn cancel(&mut self) {
        self.uploader.cancel();
        self.missing.clear();
        self.loading.clear();
        self.wave.fill(ABSENT);
        self.pools.iter_mut().flatten().for_each(|slot| slot.pinned = false);
    }
}
