//! The expert cache's memory: slots that hold one expert each.

use std::ops::Range;

use super::tier::{Slot, Tier};
use crate::error::Result;
use crate::size::MIB;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::{ExpertWeights, disk};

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

    /// `None` if there are no `classes`.
    pub fn total_slots(classes: &[Self]) -> Option<usize> {
        classes.iter().map(|class| class.slots).reduce(|a, b| a + b)
    }

    pub fn slot_bytes(&self) -> u64 {
        // The lists of slots may have room for as many again.
        (self.buffer_bytes.iter().sum::<usize>() + 2 * size_of::<(Slot, Buffers)>()) as u64
    }

    /// An empty tier with the slots of each of the `classes` in turn, which are `sized_by` these `sizes`.
    pub fn tier(
        sizes: fn(&ExpertWeights) -> [usize; 3],
        layers: &[ExpertWeights],
        classes: &[Self],
    ) -> Tier {
        let mut tier = Tier::new(layers.iter().map(|weights| {
            let class = classes.iter().position(|class| class.buffer_bytes == sizes(weights));
            (class.expect("every layer has a size class"), weights.count)
        }));
        classes.iter().enumerate().for_each(|(at, class)| tier.add_slots(at, class.slots));
        tier
    }
}

/// The memory of one slot in RAM.
pub struct Buffers {
    /// The gate, up and down matrices. Each is `None` while its read is in flight.
    pub parts: [Option<Buffer<u8>>; 3],
    /// Whether its expert was prefetched and not yet requested. Its first use counts as a miss.
    pub prefetched: bool,
}

impl Buffers {
    pub fn allocate(arena: &mut Arena, classes: &[SizeClass]) -> Vec<Self> {
        let slots = classes.iter().flat_map(|class| std::iter::repeat_n(class, class.slots));
        let buffers = |class: &SizeClass| Self {
            parts: class.buffer_bytes.map(|bytes| Some(arena.take(bytes))),
            prefetched: false,
        };
        slots.map(buffers).collect()
    }

    pub fn has(&self, parts: Range<usize>) -> bool {
        self.parts[parts].iter().all(Option::is_some)
    }
}

/// The slots that the plan paid for, and after them those on loan.
pub struct Slots {
    pub list: Vec<Buffers>,
    pub classes: Vec<SizeClass>,
    /// Each loan's first slot, and the bytes of all loans up to its end. A loan is a mapping of
    /// its own, so dropping its slots gives the memory back.
    loans: Vec<(usize, u64)>,
}

impl Slots {
    pub fn new(list: Vec<Buffers>, classes: &[SizeClass]) -> Self {
        Self { list, classes: classes.to_vec(), loans: Vec::new() }
    }

    fn borrowed(&self) -> u64 {
        self.loans.last().map_or(0, |loan| loan.1)
    }

    /// Adds slots in up to `bytes` of memory that will be asked back, piece by piece.
    pub fn borrow(&mut self, bytes: u64, tier: &mut Tier) -> Result<()> {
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
                self.list.extend(Arena::allocate(Pages::Huge, |arena| {
                    Buffers::allocate(arena, &added)
                })?);
                added.iter().enumerate().for_each(|(at, class)| tier.add_slots(at, class.slots));
            }
        }
        Ok(())
    }

    /// The first of the slots that must go if only `bytes` may stay on loan.
    pub fn first_overdue(&self, bytes: u64) -> Option<usize> {
        self.loans.iter().find(|loan| loan.1 > bytes).map(|loan| loan.0)
    }

    /// Frees the slots from that one on.
    pub fn repay(&mut self, first: usize, tier: &mut Tier) {
        self.loans.retain(|loan| loan.0 < first);
        tier.slots()[first..].iter().for_each(|slot| self.classes[slot.class].slots -= 1);
        tier.truncate(first);
        self.list.truncate(first);
    }
}
