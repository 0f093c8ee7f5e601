//! The expert cache: slots that hold one expert each, filled by `pread` while the hits compute.
//!
//! A layer first calls [`Cache::request`] with its router's choice, then [`Cache::next_wave`] until
//! every expert has been handed over. A cache with fewer slots than a layer needs takes more waves.

use std::collections::VecDeque;
use std::sync::Arc;

use super::disk::Disk;
use super::policy::Policy;
use super::readers::{Read, Readers};
use super::slots::{SizeClass, Slot, Slots};
use super::{ExpertPart, ExpertWeights, Wave};
use crate::error::Result;

pub const THREADS: usize = 8;
/// The most misses that are loading or waiting for their turn. It bounds how much of the cache a
/// prefill, which wants every expert, can flush.
const WINDOW: usize = 16;

/// How often the expert cache was asked for an expert, and what that cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// Experts that were in memory. One that serves several tokens of a batch counts once.
    pub hits: u64,
    /// Experts that had to be read.
    pub misses: u64,
    /// Experts that were dropped to make room.
    pub evictions: u64,
    /// Bytes of experts that were read.
    pub bytes_read: u64,
}

impl CacheStats {
    /// The share of requests that were hits.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses).max(1) as f64
    }
}

struct Layer {
    weights: ExpertWeights,
    /// The index of its experts' size.
    class: usize,
    slot_of: Vec<Option<usize>>,
}

/// An expert that the current layer has not finished with.
struct Wanted {
    expert: usize,
    missed: bool,
    /// Whether its gate and up matrices were handed over.
    started: bool,
}

pub struct Cache {
    layers: Vec<Layer>,
    slots: Slots,
    policy: Policy,
    pub readers: Readers,
    current: usize,
    wanted: Vec<Wanted>,
    /// Slots that the last wave used for the last time.
    spent: Vec<usize>,
    /// A later layer, the experts that are still to be read for it, and the slots of those started.
    prefetch_layer: usize,
    to_prefetch: VecDeque<usize>,
    prefetch_slots: Vec<usize>,
    stats: CacheStats,
    pub missed_bytes: u64,
}

impl Cache {
    pub fn new(
        disks: &Arc<[Disk]>,
        layers: &[ExpertWeights],
        classes: &[SizeClass],
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let layer = |weights: &ExpertWeights| {
            let class = classes
                .iter()
                .position(|class| class.buffer_bytes == SizeClass::buffers_for(weights));
            let class = class.expect("every layer has a size class");
            Layer { weights: *weights, class, slot_of: vec![None; weights.count] }
        };
        let experts = layers.iter().map(|weights| weights.count).max().unwrap_or(0);
        Ok(Self {
            layers: layers.iter().map(layer).collect(),
            slots: Slots::new(slots, classes),
            policy: Policy::new(layers.len(), experts),
            readers: Readers::new(disks, THREADS, 3 * 3 * WINDOW)?,
            current: 0,
            wanted: Vec::with_capacity(experts),
            spent: Vec::with_capacity(experts),
            prefetch_layer: 0,
            to_prefetch: VecDeque::with_capacity(WINDOW),
            prefetch_slots: Vec::with_capacity(WINDOW),
            stats: CacheStats::default(),
            missed_bytes: 0,
        })
    }

    pub fn stats(&self) -> CacheStats {
        CacheStats { bytes_read: self.readers.bytes_read, ..self.stats }
    }

    pub fn borrow(&mut self, bytes: u64) -> Result<()> {
        self.slots.borrow(bytes)
    }

    /// Between passes, gives back what is on loan beyond `bytes`.
    pub fn repay(&mut self, bytes: u64) {
        let overdue = self.slots.overdue(bytes);
        if !overdue.is_empty() {
            self.cancel();
            for slot in overdue.clone() {
                self.stats.evictions += u64::from(self.slots.list[slot].owner.is_some());
                self.vacate(slot);
            }
            self.slots.repay(overdue.start);
        }
    }

    /// Tells the policy one token's choice.
    pub fn observe(&mut self, layer: usize, chosen: &[u32]) {
        self.policy.observe(layer, chosen);
    }

    /// Pins those of the distinct `experts` that are here, and queues reads of the others.
    pub fn request(&mut self, layer: usize, experts: &[usize]) {
        assert!(self.wanted.is_empty(), "the last request was neither finished nor cancelled");
        self.release_spent();
        self.drop_prefetches();
        self.current = layer;
        for &expert in experts {
            let slot = self.layers[layer].slot_of[expert].map(|slot| &mut self.slots.list[slot]);
            let missed = slot.is_none_or(|slot| {
                slot.pinned = true;
                std::mem::take(&mut slot.prefetched)
            });
            if missed {
                self.stats.misses += 1;
                self.missed_bytes += self.layers[layer].weights.expert_bytes() as u64;
            } else {
                self.stats.hits += 1;
            }
            self.wanted.push(Wanted { expert, missed, started: false });
        }
        self.start_reads();
    }

    /// Reads ahead the first of `experts` that are absent, once the current request's reads are out.
    pub fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        self.drop_prefetches();
        self.prefetch_layer = layer;
        let absent = experts.iter().filter(|&&expert| self.layers[layer].slot_of[expert].is_none());
        self.to_prefetch.extend(absent.take(WINDOW));
    }

    fn drop_prefetches(&mut self) {
        self.to_prefetch.clear();
        self.prefetch_slots.drain(..).for_each(|slot| self.slots.list[slot].pinned = false);
    }

    /// Waits until there is something to compute. The wave is empty when the request is done.
    pub fn next_wave(&mut self, wave: &mut Wave) -> Result<()> {
        self.release_spent();
        let mut wait = false;
        while wave.is_empty() && !self.wanted.is_empty() {
            self.start_reads();
            self.collect(wait)?;
            wait = true;
            let slot_of = &self.layers[self.current].slot_of;
            self.wanted.retain_mut(|wanted| {
                let Some(slot) = slot_of[wanted.expert] else { return true };
                if !wanted.started && self.slots.list[slot].has(0..2) {
                    wanted.started = true;
                    wave.starting.push(wanted.expert);
                }
                let finishing = self.slots.list[slot].has(0..3);
                if finishing {
                    wave.finishing.push(wanted.expert);
                    self.spent.push(slot);
                }
                !finishing
            });
        }
        Ok(())
    }

    /// The buffer of one of the three matrices of an expert in the current wave.
    pub fn buffer(&self, expert: usize, part: ExpertPart) -> &[u8] {
        let slot = self.layers[self.current].slot_of[expert].expect("the expert is in the wave");
        self.slots.list[slot].buffers[part as usize]
            .as_ref()
            .expect("the wave waited for this matrix")
    }

    fn release_spent(&mut self) {
        self.spent.drain(..).for_each(|slot| self.slots.list[slot].pinned = false);
    }

    fn start_reads(&mut self) {
        let has_slot = |cache: &Self, wanted: &Wanted| {
            cache.layers[cache.current].slot_of[wanted.expert].is_some()
        };
        let mut loading =
            self.wanted.iter().filter(|wanted| wanted.missed && has_slot(self, wanted)).count();
        for index in 0..self.wanted.len() {
            if loading < self.window(self.current) && !has_slot(self, &self.wanted[index]) {
                let Some(slot) = self.victim(self.current) else { return };
                self.load(self.current, self.wanted[index].expert, slot);
                loading += 1;
            }
        }
        while loading + self.prefetch_slots.len() < self.window(self.prefetch_layer)
            && let Some(&expert) = self.to_prefetch.front()
            && let Some(slot) = self.victim(self.prefetch_layer)
        {
            self.to_prefetch.pop_front();
            self.load(self.prefetch_layer, expert, slot);
            self.slots.list[slot].prefetched = true;
            self.prefetch_slots.push(slot);
        }
    }

    /// In a very small cache, misses leave every fourth slot to an expert worth keeping.
    fn window(&self, layer: usize) -> usize {
        let slots = self.slots.classes[self.layers[layer].class].slots;
        (slots - slots / 4).min(WINDOW)
    }

    /// An empty slot of this layer's size, or else the one that will be missed least.
    fn victim(&self, layer: usize) -> Option<usize> {
        let class = self.layers[layer].class;
        let usable = |slot: &Slot| slot.class == class && !slot.pinned && slot.has(0..3);
        let candidates = self.slots.list.iter().enumerate().filter(|(_, slot)| usable(slot));
        self.policy.victim(candidates.map(|(index, slot)| (index, slot.owner)))
    }

    fn load(&mut self, layer: usize, expert: usize, slot: usize) {
        self.stats.evictions += u64::from(self.slots.list[slot].owner.is_some());
        self.vacate(slot);
        (self.slots.list[slot].owner, self.slots.list[slot].pinned) = (Some((layer, expert)), true);
        let layer = &mut self.layers[layer];
        layer.slot_of[expert] = Some(slot);
        for (part, extent) in layer.weights.expert(expert).into_iter().enumerate() {
            let buffer = self.slots.list[slot].buffers[part].take().expect("a victim is idle");
            self.readers.queue(Read { tag: 3 * slot + part, extent, buffer });
        }
    }

    fn vacate(&mut self, slot: usize) {
        (self.slots.list[slot].pinned, self.slots.list[slot].prefetched) = (false, false);
        if let Some((layer, expert)) = self.slots.list[slot].owner.take() {
            self.layers[layer].slot_of[expert] = None;
        }
    }

    /// Takes back every finished read, after waiting for one if `wait`. A failed prefetch is only
    /// dropped.
    fn collect(&mut self, mut wait: bool) -> Result<()> {
        while let Some((read, outcome)) = self.readers.collect(wait) {
            let index = read.tag / 3;
            let slot = &mut self.slots.list[index];
            slot.buffers[read.tag % 3] = Some(read.buffer);
            if outcome.is_err() {
                let needed = slot.owner.is_some() && !slot.prefetched;
                self.prefetch_slots.retain(|&prefetched| prefetched != index);
                self.vacate(index);
                if needed {
                    return outcome;
                }
            }
            wait = false;
        }
        Ok(())
    }

    /// Gives up the current request, and waits for every read.
    pub fn cancel(&mut self) {
        while !self.readers.is_idle() {
            let _ = self.collect(true);
        }
        self.wanted.clear();
        self.release_spent();
        self.drop_prefetches();
        self.slots.list.iter_mut().for_each(|slot| slot.pinned = false);
    }
}
