//! Each sequence's KV caches and recurrent states.

use nibmul_kernels::KvHead;

use crate::device::{ContextParams, Span};
use crate::program::{Attention, DeltaNet, Program};
use crate::sys::{self, Arena, Buffer};

pub(super) struct State {
    /// For each attention layer, the f16 keys and values of each sequence, one KV head after another.
    pub kv_caches: Vec<Vec<Buffer<u16>>>,
    /// For each delta net, the state of each sequence and then of each snapshot. A state is the
    /// convolution's last inputs, followed by each head's matrix.
    pub recurrent: Vec<Vec<Buffer<f32>>>,
    /// The number and the size of the KV heads in each attention layer.
    heads: Vec<(usize, usize)>,
    /// The most positions that each sequence has ever held.
    reached: Vec<usize>,
}

impl State {
    pub fn new(arena: &mut Arena, program: &Program, params: &ContextParams) -> Self {
        let ContextParams { context, batch, sequences, snapshots, .. } = *params;
        let kv_caches = |layer: &Attention| {
            let head = KvHead::buffer_len(layer.head_size, layer.cached_positions(context, batch));
            (0..sequences).map(|_| arena.take(layer.kv_heads * head)).collect()
        };
        let kv_caches = program.attentions().map(kv_caches).collect();
        let states = |net: &DeltaNet| {
            let len = net.conv_state_len() + net.value_heads * net.head_size * net.head_size;
            (0..sequences + snapshots).map(|_| arena.take(len)).collect()
        };
        Self {
            kv_caches,
            recurrent: program.delta_nets().map(states).collect(),
            heads: program.attentions().map(|layer| (layer.kv_heads, layer.head_size)).collect(),
            reached: vec![0; sequences],
        }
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
        let layer = |(caches, &(heads, size)): (&Vec<Buffer<u16>>, &(usize, usize))| {
            let untouched = |(cache, &reached): (&Buffer<u16>, _)| {
                let halves =
                    (cache.len() / heads).saturating_sub(KvHead::buffer_len(size, reached));
                (heads * (2 * halves).saturating_sub(shared_pages)) as u64
            };
            caches.iter().zip(&self.reached).map(untouched).sum::<u64>()
        };
        self.kv_caches.iter().zip(&self.heads).map(layer).sum()
    }

    pub fn clear(&mut self, state: usize) {
        self.recurrent.iter_mut().for_each(|states| states[state].fill(0.0));
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        for states in self.recurrent.iter_mut().filter(|_| from != to) {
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
        let len = keys * KvHead::buffer_len(size, context);
        let caches = |arena: &mut Arena| {
            arena.take::<u8>(100);
            vec![(0..2).map(|_| arena.take(len)).collect()]
        };
        let mut state = State {
            kv_caches: Arena::allocate(Pages::Small, caches).unwrap(),
            recurrent: vec![],
            heads: vec![(keys, size)],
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
            for head in state.kv_caches[0][sequence].chunks_mut(len / keys) {
                (position..position + tokens)
                    .for_each(|at| Kernels::best().remember(head, at, &ones, &ones));
            }
            let written = state.kv_caches[0].iter().flat_map(|cache| cache.iter().step_by(16));
            let page = |half: &u16| std::ptr::from_ref(half).addr() / sys::page_bytes();
            let pages: BTreeSet<_> = written.filter(|&&half| half != 0).map(page).collect();
            let claimed = pages.len() * sys::page_bytes() + state.untouched_bytes() as usize;
            assert!(claimed <= 4 * len && claimed > 2 * len, "{claimed} of {}", 4 * len);
        }
    }
}
