//! The expert cache: slots that hold one expert each, filled by `pread` while the hits compute.
//!
//! A layer first calls [`Cache::request`] with its router's choice, then [`Cache::next_wave`] until
//! every expert has been handed over. A cache with fewer slots than a layer needs takes more waves.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::disk::{self, Disk};
use super::policy::Policy;
use super::readers::{Read, Readers};
use super::{Bank, Wave};
use crate::error::Result;
use crate::sys::{Arena, Buffer};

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

/// Slots of one size. Experts differ in size between layers.
#[derive(Clone, Debug)]
pub struct SizeClass {
    /// The gate, up and down buffers.
    pub buffer_bytes: [usize; 3],
    pub slots: usize,
}

impl SizeClass {
    pub fn buffers_for(bank: &Bank) -> [usize; 3] {
        bank.first.map(|extent| disk::buffer_bytes(extent.bytes()))
    }
}

pub struct Slot {
    /// `None` while its read is in flight.
    buffers: [Option<Buffer<u8>>; 3],
    /// The layer and the expert.
    owner: Option<(usize, usize)>,
    /// Whether the current layer still needs it, or the next is expected to.
    pinned: bool,
    /// Whether it was read on a guess and not yet requested. Its first use counts as a miss.
    guessed: bool,
}

impl Slot {
    pub fn allocate(arena: &mut Arena, classes: &[SizeClass]) -> Vec<Self> {
        let sizes =
            classes.iter().flat_map(|class| std::iter::repeat_n(class.buffer_bytes, class.slots));
        let slot = |sizes: [usize; 3]| Self {
            buffers: sizes.map(|bytes| Some(arena.take(bytes))),
            owner: None,
            pinned: false,
            guessed: false,
        };
        sizes.map(slot).collect()
    }

    fn has(&self, parts: Range<usize>) -> bool {
        self.buffers[parts].iter().all(Option::is_some)
    }
}

struct Layer {
    bank: Bank,
    /// The slots of its size.
    slots: Range<usize>,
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
    slots: Vec<Slot>,
    policy: Policy,
    readers: Readers,
    current: usize,
    wanted: Vec<Wanted>,
    /// Slots that the last wave used for the last time.
    spent: Vec<usize>,
    /// A later layer, the experts that are still to be read for it, and the slots of those started.
    guess_layer: usize,
    guesses: VecDeque<usize>,
    guess_slots: Vec<usize>,
    stats: CacheStats,
    pub missed_bytes: u64,
}

impl Cache {
    pub fn new(
        disks: &Arc<[Disk]>,
        banks: &[Bank],
        classes: &[SizeClass],
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let layer = |bank: &Bank| {
            let class =
                classes.iter().position(|class| class.buffer_bytes == SizeClass::buffers_for(bank));
            let class = class.expect("every layer has a size class");
            let start = classes[..class].iter().map(|class| class.slots).sum();
            Layer {
                bank: *bank,
                slots: start..start + classes[class].slots,
                slot_of: vec![None; bank.count],
            }
        };
        let experts = banks.iter().map(|bank| bank.count).max().unwrap_or(0);
        Ok(Self {
            layers: banks.iter().map(layer).collect(),
            slots,
            policy: Policy::new(banks.len(), experts),
            readers: Readers::new(disks, THREADS, 3 * 3 * WINDOW)?,
            current: 0,
            wanted: Vec::with_capacity(experts),
            spent: Vec::with_capacity(experts),
            guess_layer: 0,
            guesses: VecDeque::with_capacity(WINDOW),
            guess_slots: Vec::with_capacity(WINDOW),
            stats: CacheStats::default(),
            missed_bytes: 0,
        })
    }

    pub fn stats(&self) -> CacheStats {
        CacheStats { bytes_read: self.readers.bytes_read, ..self.stats }
    }

    /// Tells the policy one token's choice.
    pub fn observe(&mut self, layer: usize, chosen: &[u32]) {
        self.policy.observe(layer, chosen);
    }

    /// Pins those of the distinct `experts` that are here, and starts to read the others.
    pub fn request(&mut self, layer: usize, experts: &[usize]) {
        assert!(self.wanted.is_empty(), "the last request was neither finished nor settled");
        self.release_spent();
        self.drop_guesses();
        self.current = layer;
        for &expert in experts {
            let slot = self.layers[layer].slot_of[expert].map(|slot| &mut self.slots[slot]);
            let missed = slot.is_none_or(|slot| {
                slot.pinned = true;
                std::mem::take(&mut slot.guessed)
            });
            if missed {
                self.stats.misses += 1;
                self.missed_bytes += self.layers[layer].bank.expert_bytes() as u64;
            } else {
                self.stats.hits += 1;
            }
            self.wanted.push(Wanted { expert, missed, started: false });
        }
        self.start_reads();
    }

    /// Reads the likeliest of `experts` that are absent, once the current request's reads are out.
    pub fn guess(&mut self, layer: usize, experts: &[usize]) {
        self.drop_guesses();
        self.guess_layer = layer;
        let absent = experts.iter().filter(|&&expert| self.layers[layer].slot_of[expert].is_none());
        self.guesses.extend(absent.take(WINDOW));
    }

    fn drop_guesses(&mut self) {
        self.guesses.clear();
        self.guess_slots.drain(..).for_each(|slot| self.slots[slot].pinned = false);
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
                if !wanted.started && self.slots[slot].has(0..2) {
                    wanted.started = true;
                    wave.starting.push(wanted.expert);
                }
                let finishing = self.slots[slot].has(0..3);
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
    pub fn buffer(&self, expert: usize, part: usize) -> &[u8] {
        let slot = self.layers[self.current].slot_of[expert].expect("the expert is in the wave");
        self.slots[slot].buffers[part].as_ref().expect("the wave waited for this matrix")
    }

    fn release_spent(&mut self) {
        self.spent.drain(..).for_each(|slot| self.slots[slot].pinned = false);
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
        while loading + self.guess_slots.len() < self.window(self.guess_layer)
            && let Some(&expert) = self.guesses.front()
            && let Some(slot) = self.victim(self.guess_layer)
        {
            self.guesses.pop_front();
            self.load(self.guess_layer, expert, slot);
            self.slots[slot].guessed = true;
            self.guess_slots.push(slot);
        }
    }

    /// In a very small cache, misses leave half of the slots to experts worth keeping.
    fn window(&self, layer: usize) -> usize {
        (self.layers[layer].slots.len() / 2).clamp(2, WINDOW)
    }

    /// An empty slot of this layer's size, or else the one that will be missed least.
    fn victim(&self, layer: usize) -> Option<usize> {
        let wait = |slot: &Slot| {
            slot.owner
                .map_or(f32::INFINITY, |(layer, expert)| self.policy.expected_wait(layer, expert))
        };
        let idle = |&slot: &usize| !self.slots[slot].pinned && self.slots[slot].has(0..3);
        let candidates = self.layers[layer].slots.clone().filter(idle);
        let waits = candidates.map(|slot| (slot, wait(&self.slots[slot])));
        waits.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(slot, _)| slot)
    }

    fn load(&mut self, layer: usize, expert: usize, slot: usize) {
        self.stats.evictions += u64::from(self.slots[slot].owner.is_some());
        self.vacate(slot);
        (self.slots[slot].owner, self.slots[slot].pinned) = (Some((layer, expert)), true);
        let layer = &mut self.layers[layer];
        layer.slot_of[expert] = Some(slot);
        for (part, extent) in layer.bank.expert(expert).into_iter().enumerate() {
            let buffer = self.slots[slot].buffers[part].take().expect("a victim is idle");
            self.readers.submit(Read { tag: 3 * slot + part, extent, buffer });
        }
    }

    fn vacate(&mut self, slot: usize) {
        (self.slots[slot].pinned, self.slots[slot].guessed) = (false, false);
        if let Some((layer, expert)) = self.slots[slot].owner.take() {
            self.layers[layer].slot_of[expert] = None;
        }
    }

    /// Takes back every finished read, after waiting for one if `wait`. A failed guess is only
    /// dropped.
    fn collect(&mut self, mut wait: bool) -> Result<()> {
        while let Some((read, outcome)) = self.readers.collect(wait) {
            let index = read.tag / 3;
            let slot = &mut self.slots[index];
            slot.buffers[read.tag % 3] = Some(read.buffer);
            if outcome.is_err() {
                let needed = slot.owner.is_some() && !slot.guessed;
                self.guess_slots.retain(|&guessed| guessed != index);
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
    pub fn settle(&mut self) {
        while !self.readers.is_idle() {
            let _ = self.collect(true);
        }
        self.wanted.clear();
        self.slots.iter_mut().for_each(|slot| slot.pinned = false);
    }
}
