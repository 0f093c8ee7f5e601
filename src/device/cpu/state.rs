//! What the layers remember of each sequence.

use nibmul_kernels::KvHead;

use crate::device::{Capacity, Demands, Heads, Memory, Span};
use crate::sys::{self, Arena, Buffer};

/// By layer, then by sequence or snapshot. The list that a layer does not use is empty.
pub(super) struct State {
    pub caches: Vec<Vec<Buffer<u16>>>,
    pub recurrent: Vec<Vec<Buffer<f32>>>,
    heads: Vec<Option<Heads>>,
    /// The most positions that each sequence has ever held.
    reached: Vec<usize>,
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
        let heads = demands.layers.iter().map(|memory| match memory {
            Memory::Cache(heads) => Some(heads.clone()),
            Memory::State(_) => None,
        });
        Self { caches, recurrent, heads: heads.collect(), reached: vec![0; sequences] }
    }

    /// Notes the positions that a batch will write. Returns whether they take more memory.
    pub fn reach(&mut self, spans: &[Span]) -> bool {
        let mut grew = false;
        for span in spans {
            let reached = &mut self.reached[span.sequence];
            let before = KvHead::buffer_len(1, *reached);
            *reached = (span.position + span.tokens).max(*reached);
            grew |= KvHead::buffer_len(1, *reached) > before;
        }
        grew
    }

    /// The bytes of the caches that no position has reached. The system has not had to supply them.
    pub fn untouched_bytes(&self) -> u64 {
        // A head's keys and its values each fill from their start, and share a page at either end.
        let shared_pages = 4 * sys::page_bytes();
        let layer = |(caches, heads): (&Vec<Buffer<u16>>, &Option<Heads>)| {
            let &Heads { keys, size, .. } = heads.as_ref()?;
            let untouched = |(cache, &reached): (&Buffer<u16>, _)| {
                let halves = (cache.len() / keys).saturating_sub(KvHead::buffer_len(size, reached));
                (keys * (2 * halves).saturating_sub(shared_pages)) as u64
            };
            Some(caches.iter().zip(&self.reached).map(untouched).sum::<u64>())
        };
        self.caches.iter().zip(&self.heads).filter_map(layer).sum()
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use nibmul_kernels::Kernels;

    use super::*;
    use crate::sys::Pages;

    #[test]
    fn what_is_called_untouched_has_no_written_page() {
        let (keys, size, context) = (3, 208, 3000);
        let heads = Heads {
            queries: 3,
            keys,
            size,
            scale: 1.0,
            rotated: false,
            window: None,
            norms: None,
            gated: false,
        };
        let len = heads.cache_len(context, 1);
        let caches = |arena: &mut Arena| {
            arena.take::<u8>(100);
            vec![(0..2).map(|_| arena.take(len)).collect()]
        };
        let mut state = State {
            caches: Arena::allocate(Pages::Small, caches).unwrap(),
            recurrent: vec![],
            heads: vec![Some(heads)],
            reached: vec![0; 2],
        };
        let ones = vec![1.0; size];
        for (sequence, position, tokens, grows) in [
            (0, 0, 1, true),
            (0, 1, 255, false),
            (1, 0, 257, true),
            (1, 5, 1, false),
            (0, 256, 2744, true),
        ] {
            assert_eq!(state.reach(&[Span { sequence, position, tokens, outputs: 0 }]), grows);
            for head in state.caches[0][sequence].chunks_mut(len / keys) {
                (position..position + tokens)
                    .for_each(|at| Kernels::best().remember(head, at, &ones, &ones));
            }
            let written = state.caches[0].iter().flat_map(|cache| cache.iter().step_by(16));
            let page = |half: &u16| std::ptr::from_ref(half).addr() / sys::page_bytes();
            let pages: BTreeSet<_> = written.filter(|&&half| half != 0).map(page).collect();
            let claimed = pages.len() * sys::page_bytes() + state.untouched_bytes() as usize;
            assert!(claimed <= 4 * len && claimed > 2 * len, "{claimed} of {}", 4 * len);
        }
    }
}
