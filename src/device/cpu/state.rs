//! Each sequence's KV caches and recurrent states.

use half::f16;
use nibmul_kernels::{CacheType, KvHead};

use super::sight::head_len;
use crate::device::{ContextParams, Pool, Span};
use crate::program::{Attention, Op, Program};
use crate::sys::{self, Arena, Buffer};

pub(super) struct State {
    /// For each attention layer, the keys and values of each sequence, one KV head after
    /// another. A layer whose cache is a ring then has those of each snapshot.
    pub kv_caches: Vec<Vec<Buffer<u16>>>,
    /// For each indexer or compressed attention, the pooled keys of each sequence.
    pub pooled_keys: Vec<Vec<Buffer<f16>>>,
    /// For each recurrent operation, the state of each sequence and then of each snapshot. A delta
    /// net's is its convolution's last inputs, followed by each head's matrix.
    pub recurrent: Vec<Vec<Buffer<f32>>>,
    pub cache_type: CacheType,
    /// The layer of each KV cache.
    layers: Vec<Attention>,
    /// The most positions that each sequence has ever held.
    reached: Vec<usize>,
}

fn take_each<T: bytemuck::Pod>(arena: &mut Arena, count: usize, len: usize) -> Vec<Buffer<T>> {
    (0..count).map(|_| arena.take(len)).collect()
}

impl State {
    pub fn new(arena: &mut Arena, program: &Program, params: &ContextParams) -> Self {
        let ContextParams { context, batch, sequences, snapshots, cache_type, .. } = *params;
        let kv_caches = |layer: &Attention| {
            let len = layer.kv_heads
                * head_len(layer, cache_type, layer.cached_positions(context, batch));
            take_each(arena, params.kv_caches(layer), len)
        };
        let kv_caches = program.kv_caches().map(kv_caches).collect();
        let pooled_keys = |(ratio, size)| take_each(arena, sequences, context / ratio * size);
        let pooled_keys = program.pooled_caches().map(pooled_keys).collect();
        let states = |len| take_each(arena, sequences + snapshots, len);
        Self {
            kv_caches,
            pooled_keys,
            recurrent: program.ops().iter().filter_map(Op::state_len).map(states).collect(),
            cache_type,
            layers: program.kv_caches().copied().collect(),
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
        let layer = |(caches, layer): (&Vec<Buffer<u16>>, &Attention)| {
            let heads = layer.kv_heads;
            let untouched = |(cache, &reached): (&Buffer<u16>, _)| {
                let halves =
                    (cache.len() / heads).saturating_sub(head_len(layer, self.cache_type, reached));
                (heads * (2 * halves).saturating_sub(shared_pages)) as u64
            };
            caches.iter().zip(&self.reached).map(untouched).sum::<u64>()
        };
        self.kv_caches.iter().zip(&self.layers).map(layer).sum()
    }

    pub fn clear(&mut self, state: usize) {
        self.recurrent.iter_mut().for_each(|states| states[state].fill(0.0));
    }

    pub fn copy(&mut self, pool: &mut Pool, from: usize, to: usize) {
        if from == to {
            return;
        }
        // The pages beyond what a sequence has reached may be lent to the expert cache.
        let positions = self.reached.get(to).copied().unwrap_or_else(|| self.reached[from]);
        for (caches, layer) in self.kv_caches.iter_mut().zip(&self.layers) {
            if caches.len() > self.reached.len() {
                copy_positions(caches, (layer, self.cache_type), [from, to], positions);
            }
        }
        pool.for_each(self.recurrent.iter_mut(), |states| copy_between(states, from, to));
    }

    pub fn copy_kv(&mut self, from: usize, to: usize, positions: usize) {
        for (caches, layer) in self.kv_caches.iter_mut().zip(&self.layers) {
            copy_positions(caches, (layer, self.cache_type), [from, to], positions);
        }
        self.pooled_keys.iter_mut().for_each(|keys| copy_between(keys, from, to));
    }
}

/// Each head's keys, and any values, are a run of their own that fills from its start.
fn copy_positions(
    caches: &mut [Buffer<u16>],
    (layer, kind): (&Attention, CacheType),
    pair: [usize; 2],
    count: usize,
) {
    let [from, to] = caches.get_disjoint_mut(pair).expect("both were planned for");
    let runs_per_head = if layer.latent.is_some() { 1 } else { 2 };
    let run = from.len() / layer.kv_heads / runs_per_head;
    let len = run.min(head_len(layer, kind, count) / runs_per_head);
    for (to, from) in to.chunks_mut(run).zip(from.chunks(run)) {
        to[..len].copy_from_slice(&from[..len]);
    }
}

fn copy_between<T: Copy>(buffers: &mut [Buffer<T>], from: usize, to: usize) {
    let [from, to] = buffers.get_disjoint_mut([from, to]).expect("both were planned for");
    to.copy_from_slice(from);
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
            pooled_keys: vec![],
            recurrent: vec![],
            cache_type: CacheType::F16,
            layers: vec![Attention::plain(keys, keys, size, 1.0)],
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
            assert_eq!(
                state.reach(&[Span { sequence, position, tokens, ..Span::default() }]),
                grows
            );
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
