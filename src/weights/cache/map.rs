//! Where each expert is, for a thread that watches while the model runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Expert;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Gpu,
    Ram,
    Disk,
}

/// For each layer, which of its experts have a slot in one tier. All clones see every change.
#[derive(Clone, Debug, Default)]
pub struct Occupancy(Arc<[Vec<AtomicBool>]>);

impl Occupancy {
    pub(super) fn new(counts: impl Iterator<Item = usize>) -> Self {
        Self(counts.map(|count| (0..count).map(|_| false.into()).collect()).collect())
    }

    pub(super) fn set(&self, expert: Expert, has_slot: bool) {
        self.0[expert.layer][expert.index].store(has_slot, Relaxed);
    }

    pub(super) fn has(&self, expert: Expert) -> bool {
        self.0.get(expert.layer).is_some_and(|layer| layer[expert.index].load(Relaxed))
    }
}

#[derive(Clone, Debug, Default)]
pub struct ExpertMap {
    pub(super) gpu: Occupancy,
    /// `None` if the host holds every expert for good.
    pub(super) ram: Option<Occupancy>,
}

impl ExpertMap {
    /// The fastest place that has the expert. One that is being read counts as there.
    pub fn place_of(&self, expert: Expert) -> Place {
        match &self.ram {
            _ if self.gpu.has(expert) => Place::Gpu,
            Some(ram) if !ram.has(expert) => Place::Disk,
            _ => Place::Ram,
        }
    }
}
