//! The expert cache's tier in RAM: slots that are filled by `pread` while the hits compute.
//!
//! A tier with fewer slots than a layer needs hands that layer's experts over in more waves.

use std::collections::VecDeque;
use std::sync::Arc;

use super::slots::{Buffers, SizeClass, Slots};
use super::{CacheStats, Expert, Tier, Wave};
use crate::error::Result;
use crate::weights::disk::Disk;
use crate::weights::readers::{Read, Readers};
use crate::weights::{ExpertPart, ExpertWeights};

pub const THREADS: usize = 8;
/// The most misses that are loading or waiting for their turn. It bounds how much of the cache a
/// prefill, which wants every expert, can flush.
const WINDOW: usize = 16;

/// The larger its answer, the sooner an expert is evicted.
pub trait Expendable: Fn(Expert) -> f32 + Copy {}
impl<F: Fn(Expert) -> f32 + Copy> Expendable for F {}

/// An expert that the current layer has not finished with.
struct Wanted {
    expert: Expert,
    missed: bool,
    /// Whether its gate and up matrices were handed over.
    started: bool,
}

pub struct Ram {
    layers: Vec<ExpertWeights>,
    pub(super) tier: Tier,
    /// The memory of the tier's slots, in the same order.
    slots: Slots,
    pub(super) readers: Readers,
    wanted: Vec<Wanted>,
    /// Slots that the last wave used for the last time.
    spent: Vec<usize>,
    /// A later layer's experts that are still to be read, and the slots of those started.
    to_prefetch: VecDeque<Expert>,
    prefetch_slots: Vec<usize>,
    stats: CacheStats,
    pub missed_bytes: u64,
}

impl Ram {
    pub fn new(
        disks: &Arc<[Disk]>,
        layers: &[ExpertWeights],
        classes: &[SizeClass],
        buffers: Vec<Buffers>,
    ) -> Result<Self> {
        let experts = layers.iter().map(|weights| weights.count).max().unwrap_or(0);
        Ok(Self {
            layers: layers.to_vec(),
            tier: SizeClass::tier(SizeClass::buffers_for, layers, classes),
            slots: Slots::new(buffers, classes),
            readers: Readers::new(disks, THREADS, 3 * 3 * WINDOW)?,
            wanted: Vec::with_capacity(experts),
            spent: Vec::with_capacity(experts),
            to_prefetch: VecDeque::with_capacity(WINDOW),
            prefetch_slots: Vec::with_capacity(WINDOW),
            stats: CacheStats::default(),
            missed_bytes: 0,
        })
    }

    pub(super) fn stats(&self) -> CacheStats {
        let (evictions, bytes_read) = (self.tier.evictions, self.readers.bytes_read);
        CacheStats { evictions, bytes_read, ..self.stats }
    }

    pub(super) fn borrow(&mut self, bytes: u64) -> Result<()> {
        self.slots.borrow(bytes, &mut self.tier)
    }

    /// Between passes, gives back what is on loan beyond `bytes`.
    pub(super) fn repay(&mut self, bytes: u64) {
        if let Some(first) = self.slots.first_overdue(bytes) {
            self.cancel();
            self.slots.repay(first, &mut self.tier);
        }
    }

    /// Pins those of the distinct `experts` that are here, and queues reads of the others.
    pub(super) fn request(&mut self, layer: usize, experts: &[usize], expendable: impl Expendable) {
        assert!(self.wanted.is_empty(), "the last request was neither finished nor cancelled");
        self.release_spent();
        self.drop_prefetches();
        for expert in experts.iter().map(|&index| Expert { layer, index }) {
            let missed = self.tier.slot_of(expert).is_none_or(|slot| {
                self.tier.set_pinned(slot, true);
                std::mem::take(&mut self.slots.list[slot].prefetched)
            });
            if missed {
                self.stats.misses += 1;
                self.missed_bytes += self.layers[layer].expert_bytes() as u64;
            } else {
                self.stats.hits += 1;
            }
            self.wanted.push(Wanted { expert, missed, started: false });
        }
        self.queue_reads(expendable);
    }

    /// Reads ahead the first of `experts` that are absent, once the current request's reads are out.
    pub(super) fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        self.drop_prefetches();
        let experts = experts.iter().map(|&index| Expert { layer, index });
        self.to_prefetch.extend(experts.filter(|&it| self.tier.slot_of(it).is_none()).take(WINDOW));
    }

    fn drop_prefetches(&mut self) {
        self.to_prefetch.clear();
        self.prefetch_slots.drain(..).for_each(|slot| self.tier.set_pinned(slot, false));
    }

    /// Waits until there is something to compute. The wave is empty when the request is done.
    pub(super) fn next_wave(&mut self, wave: &mut Wave, expendable: impl Expendable) -> Result<()> {
        self.release_spent();
        let mut wait = false;
        while wave.is_empty() && !self.wanted.is_empty() {
            self.queue_reads(expendable);
            self.collect(wait)?;
            wait = true;
            self.wanted.retain_mut(|wanted| {
                let Some(slot) = self.tier.slot_of(wanted.expert) else { return true };
                if !wanted.started && self.slots.list[slot].has(0..2) {
                    wanted.started = true;
                    wave.starting.push(wanted.expert.index);
                }
                let finishing = self.slots.list[slot].has(0..3);
                if finishing {
                    wave.finishing.push(wanted.expert.index);
                    self.spent.push(slot);
                }
                !finishing
            });
        }
        Ok(())
    }

    #[cfg(feature = "cuda")]
    pub(super) fn holds(&self, expert: Expert) -> bool {
        self.tier.slot_of(expert).is_some_and(|slot| self.slots.list[slot].has(0..3))
    }

    /// The buffer of one of the three matrices of an expert. That matrix must have arrived.
    pub fn buffer(&self, expert: Expert, part: ExpertPart) -> &[u8] {
        let slot = self.tier.slot_of(expert).expect("the expert is here");
        self.slots.list[slot].parts[part as usize].as_ref().expect("its read was waited for")
    }

    fn release_spent(&mut self) {
        self.spent.drain(..).for_each(|slot| self.tier.set_pinned(slot, false));
    }

    fn queue_reads(&mut self, expendable: impl Expendable) {
        let is_loading = |it: &&Wanted| it.missed && self.tier.slot_of(it.expert).is_some();
        let mut loading = self.wanted.iter().filter(is_loading).count();
        for index in 0..self.wanted.len() {
            let expert = self.wanted[index].expert;
            if loading < self.window(expert) && self.tier.slot_of(expert).is_none() {
                let Some(_) = self.load(expert, expendable) else { return };
                loading += 1;
            }
        }
        while let Some(&expert) = self.to_prefetch.front()
            && loading + self.prefetch_slots.len() < self.window(expert)
            && let Some(slot) = self.load(expert, expendable)
        {
            self.to_prefetch.pop_front();
            self.slots.list[slot].prefetched = true;
            self.prefetch_slots.push(slot);
        }
    }

    /// In a very small cache, misses leave every fourth slot to an expert worth keeping.
    fn window(&self, expert: Expert) -> usize {
        let slots = self.slots.classes[self.tier.class_of(expert.layer)].slots;
        (slots - slots / 4).min(WINDOW)
    }

    /// Queues the reads of an expert into a pinned slot, unless every slot is busy.
    fn load(&mut self, expert: Expert, expendable: impl Expendable) -> Option<usize> {
        let is_idle = |slot: usize| self.slots.list[slot].has(0..3);
        let slot = self.tier.victim(expert.layer, is_idle, expendable)?;
        self.tier.assign(slot, expert);
        self.tier.set_pinned(slot, true);
        self.slots.list[slot].prefetched = false;
        for (part, extent) in self.layers[expert.layer].expert(expert.index).into_iter().enumerate()
        {
            let buffer = self.slots.list[slot].parts[part].take().expect("a victim is idle");
            self.readers.queue(Read { tag: 3 * slot + part, extent, buffer });
        }
        Some(slot)
    }

    /// Takes back every finished read, after waiting for one if `wait`. A failed prefetch is only
    /// dropped.
    fn collect(&mut self, mut wait: bool) -> Result<()> {
        while let Some((read, outcome)) = self.readers.collect(wait) {
            let slot = read.tag / 3;
            self.slots.list[slot].parts[read.tag % 3] = Some(read.buffer);
            if outcome.is_err() {
                self.prefetch_slots.retain(|&prefetched| prefetched != slot);
                if self.tier.vacate(slot).is_some() && !self.slots.list[slot].prefetched {
                    return outcome;
                }
            }
            wait = false;
        }
        Ok(())
    }

    /// Gives up the current request, and waits for every read.
    pub(super) fn cancel(&mut self) {
        while !self.readers.is_idle() {
            let _ = self.collect(true);
        }
        self.wanted.clear();
        self.release_spent();
        self.drop_prefetches();
        (0..self.slots.list.len()).for_each(|slot| self.tier.set_pinned(slot, false));
    }
}
