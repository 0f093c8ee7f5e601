//! One tier of the expert cache, as pure bookkeeping: which expert each slot holds.
//!
//! The GPU's tier and the RAM's are both this type. Their owners move the bytes.

use super::Policy;
use super::map::Occupancy;

/// One expert of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expert {
    /// Its layer's number among the layers that have experts.
    pub layer: usize,
    pub index: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// The index of its size.
    pub class: usize,
    pub owner: Option<Expert>,
    /// A pinned slot is never a victim.
    pub pinned: bool,
}

/// An expert's new slot, and the expert that lost it.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub slot: usize,
    pub evicted: Option<Expert>,
}

#[derive(Default)]
pub struct Tier {
    slots: Vec<Slot>,
    /// For each layer, the size class of its experts, and the slot of each.
    layers: Vec<(usize, Vec<Option<usize>>)>,
    /// For each size class, the slots that hold no expert.
    empty: Vec<usize>,
    pub(super) occupancy: Occupancy,
    pub evictions: u64,
}

impl Tier {
    /// A tier with no slots yet. Each of the `layers` is a size class and a number of experts.
    pub fn new(layers: impl Iterator<Item = (usize, usize)>) -> Self {
        let layers: Vec<_> = layers.map(|(class, count)| (class, vec![None; count])).collect();
        let classes = layers.iter().map(|(class, _)| class + 1).max().unwrap_or(0);
        let occupancy = Occupancy::new(layers.iter().map(|(_, slots)| slots.len()));
        Self { slots: Vec::new(), layers, empty: vec![0; classes], occupancy, evictions: 0 }
    }

    pub fn add_slots(&mut self, class: usize, count: usize) {
        self.slots.extend(std::iter::repeat_n(Slot { class, owner: None, pinned: false }, count));
        self.empty[class] += count;
    }

    /// Takes away the slots from number `first` on.
    pub fn truncate(&mut self, first: usize) {
        for slot in first..self.slots.len() {
            self.evictions += u64::from(self.vacate(slot).is_some());
            self.empty[self.slots[slot].class] -= 1;
        }
        self.slots.truncate(first);
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub fn class_of(&self, layer: usize) -> usize {
        self.layers[layer].0
    }

    pub fn slot_of(&self, expert: Expert) -> Option<usize> {
        self.layers.get(expert.layer)?.1[expert.index]
    }

    pub fn set_pinned(&mut self, slot: usize, pinned: bool) {
        self.slots[slot].pinned = pinned;
    }

    /// Of the `usable` slots that suit a layer, an empty one, or else the most `expendable`.
    pub fn victim(
        &self,
        layer: usize,
        usable: impl Fn(usize) -> bool,
        expendable: impl Fn(Expert) -> f32,
    ) -> Option<usize> {
        let class = self.class_of(layer);
        let slots = self.slots.iter().enumerate();
        slots
            .filter(|&(at, slot)| slot.class == class && !slot.pinned && usable(at))
            .map(|(at, slot)| (at, slot.owner.map_or(f32::INFINITY, &expendable)))
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(at, _)| at)
    }

    /// Gives a victim's slot to an expert that has none.
    pub fn assign(&mut self, slot: usize, expert: Expert) -> Admission {
        let Slot { class, pinned, .. } = self.slots[slot];
        assert!(!pinned && class == self.class_of(expert.layer) && self.slot_of(expert).is_none());
        let evicted = self.vacate(slot);
        self.evictions += u64::from(evicted.is_some());
        self.empty[class] -= 1;
        self.slots[slot].owner = Some(expert);
        self.layers[expert.layer].1[expert.index] = Some(slot);
        self.occupancy.set(expert, true);
        Admission { slot, evicted }
    }

    /// Empties and unpins a slot, and returns its last owner.
    pub fn vacate(&mut self, slot: usize) -> Option<Expert> {
        let Slot { class, owner, pinned } = &mut self.slots[slot];
        *pinned = false;
        let owner = owner.take()?;
        self.empty[*class] += 1;
        self.layers[owner.layer].1[owner.index] = None;
        self.occupancy.set(owner, false);
        Some(owner)
    }

    /// For a tier that a miss need not enter. The expert gets an empty slot, or that of one whose
    /// chance of being chosen is lower by more than the `margin`.
    pub fn admit(&mut self, policy: &Policy, expert: Expert, margin: f32) -> Option<Admission> {
        let least = policy.lasting_chance(expert) - margin;
        // Most misses are rare experts, and are turned down without a look at every slot.
        if least <= 0.0 && self.empty[self.class_of(expert.layer)] == 0 {
            return None;
        }
        let slot = self.victim(expert.layer, |_| true, |owner| -policy.lasting_chance(owner))?;
        let is_better = self.slots[slot].owner.is_none_or(|it| policy.lasting_chance(it) < least);
        is_better.then(|| self.assign(slot, expert))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const LAYERS: usize = 3;
    const EXPERTS: usize = 5;

    fn assert_consistent(tier: &Tier) {
        for (layer, index) in (0..LAYERS).flat_map(|layer| (0..EXPERTS).map(move |at| (layer, at)))
        {
            let expert = Expert { layer, index };
            let owned = (0..tier.slots.len()).filter(|&at| tier.slots[at].owner == Some(expert));
            assert_eq!(Vec::from_iter(owned), Vec::from_iter(tier.slot_of(expert)));
            assert_eq!(tier.occupancy.has(expert), tier.slot_of(expert).is_some());
            assert!(tier.slot_of(expert).is_none_or(|at| tier.slots[at].class == layer % 2));
        }
        for (class, &empty) in tier.empty.iter().enumerate() {
            let is_empty = |slot: &&Slot| slot.class == class && slot.owner.is_none();
            assert_eq!(tier.slots.iter().filter(is_empty).count(), empty);
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_order_of_events_gives_an_expert_two_slots_or_evicts_wrongly(
            events in prop::collection::vec((0..10, 0..LAYERS, 0..EXPERTS, 0.0..0.05f32), 0..200),
        ) {
            let mut tier = Tier::new((0..LAYERS).map(|layer| (layer % 2, EXPERTS)));
            let (mut policy, mut evictions) = (Policy::new(LAYERS, EXPERTS), 0);
            for (event, layer, index, margin) in events {
                let (expert, before) = (Expert { layer, index }, tier.slots.clone());
                policy.observe(layer, &[index as u32]);
                let open = || before.iter().filter(|slot| slot.class == layer % 2 && !slot.pinned);
                match (event, tier.slot_of(expert)) {
                    (0, _) => tier.add_slots(layer % 2, 1 + index % 2),
                    (1, Some(slot)) => {
                        evictions += before[slot..].iter().filter(|slot| slot.owner.is_some()).count();
                        tier.truncate(slot);
                    }
                    (2, Some(slot)) => prop_assert_eq!(tier.vacate(slot), Some(expert)),
                    (_, Some(slot)) => tier.set_pinned(slot, event < 5),
                    (..6, None) => {
                        let wait = |expert| policy.expected_wait(expert);
                        let victim = tier.victim(layer, |_| true, wait);
                        prop_assert_eq!(victim.is_some(), open().next().is_some());
                        if let Some(evicted) = victim.and_then(|slot| tier.assign(slot, expert).evicted) {
                            evictions += 1;
                            prop_assert!(open().all(|slot| slot.owner.is_some_and(|it| wait(it) <= wait(evicted))));
                        }
                    }
                    (_, None) => {
                        let chance = |owner: Option<_>| owner.map_or(f32::MIN, |it| policy.lasting_chance(it));
                        let worst = open().map(|slot| chance(slot.owner)).fold(f32::MAX, f32::min);
                        let admission = tier.admit(&policy, expert, margin);
                        prop_assert_eq!(admission.is_some(), worst < policy.lasting_chance(expert) - margin);
                        prop_assert!(admission.is_none_or(|it| chance(it.evicted) == worst));
                        evictions += admission.iter().filter(|it| it.evicted.is_some()).count();
                    }
                }
                assert_consistent(&tier);
                prop_assert_eq!(tier.evictions, evictions as u64);
            }
        }
    }
}
