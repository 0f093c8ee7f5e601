//! The expert cache's memory: slots that hold one expert each.

use std::ops::Range;

use super::{ExpertWeights, disk};
use crate::error::Result;
use crate::size::MIB;
use crate::sys::{Arena, Buffer, Pages};

/// With two slots of a size, one expert loads while another computes.
const FEWEST_SLOTS: usize = 2;

/// Slots of one size. Experts differ in size between layers.
#[derive(Clone, Debug)]
pub struct SizeClass {
    /// The gate, up and down buffers.
    pub buffer_bytes: [usize; 3],
    pub slots: usize,
    /// The experts of this size, in all layers.
    experts: usize,
}

impl SizeClass {
    pub fn buffers_for(weights: &ExpertWeights) -> [usize; 3] {
        weights.expert(0).map(|extent| disk::buffer_bytes(extent.bytes()))
    }

    /// The fewest slots, and as many more as `extra` bytes hold.
    pub fn all(layers: &[ExpertWeights], extra: u64) -> Vec<Self> {
        Self::sized_by(Self::buffers_for, layers, extra)
    }

    /// The same, where an expert's matrices take other sizes.
    pub fn sized_by(
        sizes: fn(&ExpertWeights) -> [usize; 3],
        layers: &[ExpertWeights],
        extra: u64,
    ) -> Vec<Self> {
        let mut classes: Vec<Self> = Vec::new();
        for weights in layers {
            let (buffer_bytes, experts) = (sizes(weights), weights.count);
            match classes.iter_mut().find(|class| class.buffer_bytes == buffer_bytes) {
                Some(class) => class.experts += experts,
                None => classes.push(Self { buffer_bytes, slots: FEWEST_SLOTS, experts }),
            }
        }
        Self::grow(&mut classes, extra);
        classes
    }

    /// Adds the slots that `bytes` hold, and returns what they take. Each size gets the same share
    /// of its experts.
    fn grow(classes: &mut [Self], bytes: u64) -> u64 {
        let mut taken = 0;
        while let Some(class) = classes
            .iter_mut()
            .filter(|class| class.slots < class.experts && taken + class.slot_bytes() <= bytes)
            .min_by(|a, b| (a.slots * b.experts).cmp(&(b.slots * a.experts)))
        {
            class.slots += 1;
            taken += class.slot_bytes();
        }
        taken
    }

    pub fn slot_bytes(&self) -> u64 {
        // The list of slots may have room for as many again.
        (self.buffer_bytes.iter().sum::<usize>() + 2 * size_of::<Slot>()) as u64
    }
}

pub struct Slot {
    /// The index of its size.
    pub class: usize,
    /// `None` while its read is in flight.
    pub buffers: [Option<Buffer<u8>>; 3],
    /// The layer and the expert.
    pub owner: Option<(usize, usize)>,
    /// Whether the current layer still needs it, or the next is expected to.
    pub pinned: bool,
    /// Whether it was prefetched and not yet requested. Its first use counts as a miss.
    pub prefetched: bool,
}

impl Slot {
    pub fn allocate(arena: &mut Arena, classes: &[SizeClass]) -> Vec<Self> {
        let indices = (0..classes.len()).flat_map(|at| std::iter::repeat_n(at, classes[at].slots));
        let slot = |class: usize| Self {
            class,
            buffers: classes[class].buffer_bytes.map(|bytes| Some(arena.take(bytes))),
            owner: None,
            pinned: false,
            prefetched: false,
        };
        indices.map(slot).collect()
    }

    pub fn has(&self, parts: Range<usize>) -> bool {
        self.buffers[parts].iter().all(Option::is_some)
    }
}

/// The slots that the plan paid for, and after them those on loan.
pub struct Slots {
    pub list: Vec<Slot>,
    pub classes: Vec<SizeClass>,
    /// Each loan's first slot, and the bytes of all loans up to its end. A loan is a mapping of
    /// its own, so dropping its slots gives the memory back.
    loans: Vec<(usize, u64)>,
}

impl Slots {
    pub fn new(list: Vec<Slot>, classes: &[SizeClass]) -> Self {
        Self { list, classes: classes.to_vec(), loans: Vec::new() }
    }

    fn borrowed(&self) -> u64 {
        self.loans.last().map_or(0, |loan| loan.1)
    }

    /// Adds slots in up to `bytes` of memory that will be asked back, piece by piece.
    pub fn borrow(&mut self, bytes: u64) -> Result<()> {
        let (piece, mut allowed) = ((bytes / 64).max(8 * MIB), 0);
        while allowed < bytes {
            allowed = bytes.min(allowed + piece);
            let (mut added, borrowed) = (self.classes.clone(), self.borrowed());
            let taken = SizeClass::grow(&mut self.classes, allowed - borrowed);
            if taken > 0 {
                for (added, grown) in added.iter_mut().zip(&self.classes) {
                    added.slots = grown.slots - added.slots;
                }
                self.loans.push((self.list.len(), borrowed + taken));
                self.list
                    .extend(Arena::allocate(Pages::Huge, |arena| Slot::allocate(arena, &added))?);
            }
        }
        Ok(())
    }

    /// The slots that must go if only `bytes` may stay on loan.
    pub fn overdue(&self, bytes: u64) -> Range<usize> {
        let first = self.loans.iter().find(|loan| loan.1 > bytes);
        first.map_or(self.list.len(), |loan| loan.0)..self.list.len()
    }

    /// Frees the slots from number `first` on, which `overdue` named.
    pub fn repay(&mut self, first: usize) {
        self.loans.retain(|loan| loan.0 < first);
        self.list.drain(first..).for_each(|slot| self.classes[slot.class].slots -= 1);
    }
}
