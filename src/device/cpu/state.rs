//! What the layers remember of each sequence.

use crate::device::{Capacity, Demands, Memory};
use crate::sys::{Arena, Buffer};

/// By layer, then by sequence or snapshot. The list that a layer does not use is empty.
pub(super) struct State {
    pub caches: Vec<Vec<Buffer<u16>>>,
    pub recurrent: Vec<Vec<Buffer<f32>>>,
}

impl State {
    pub fn new(arena: &mut Arena, demands: &Demands, capacity: &Capacity) -> Self {
        let Capacity { context, batch, sequences, snapshots, .. } = *capacity;
        let layer = |memory: &Memory| match memory {
            Memory::Cache(heads) => {
                let len = heads.cache_len(context, batch);
                ((0..sequences).map(|_| arena.take(len)).collect(), vec![])
            }
            Memory::State(net) => {
                (vec![], (0..sequences + snapshots).map(|_| arena.take(net.state_len())).collect())
            }
        };
        let (caches, recurrent) = demands.layers.iter().map(layer).unzip();
        Self { caches, recurrent }
    }

    pub fn clear(&mut self, state: usize) {
        let states = self.recurrent.iter_mut().filter_map(|states| states.get_mut(state));
        states.for_each(|state| state.fill(0.0));
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        for states in self.recurrent.iter_mut().filter(|states| from != to && !states.is_empty()) {
            let [from, to] = states.get_disjoint_mut([from, to]).expect("both were planned for");
            to.copy_from_slice(from);
        }
    }
}
