//! Attention, shared between threads by key head and by runs of tokens.

use nibmul_kernels::{Activation, KvHead, Rope};

use super::activations::View;
use super::{Activations, Cpu};
use crate::device::Heads;

/// One thread's queries, and as many results.
pub(super) const TILE_LEN: usize = 2 * KvHead::MAX_QUERIES * KvHead::MAX_SIZE;

impl Cpu {
    /// Adds the batch's keys and values to one layer's `cache`, and attends to it.
    pub fn attend(
        &mut self,
        heads: &Heads,
        cache: &mut [u16],
        [queries, keys, values]: [View<'_>; 3],
        out: &mut Activations,
    ) {
        let Self { kernels, weights, pool, scratch, epsilon, rotary, position, .. } = self;
        let (size, tokens, head_len) = (heads.size, queries.tokens(), cache.len() / heads.keys);
        let table_len = 2 * rotary.dimensions;
        // Kind 0 is a query and 1 a key.
        let prepare = |kind: usize, token: usize, raw: &[f32], head: &mut [f32]| {
            head.copy_from_slice(raw);
            if let Some(norms) = heads.norms {
                kernels.rms_norm(head, weights.vector(norms[kind]), *epsilon);
            }
            if heads.rotated {
                let table = &scratch.rotations[token * table_len..][..table_len];
                kernels.rotate(Rope::new(rotary.pairing, table), head);
            }
        };

        let remember = |(head, buffer): (usize, &mut [u16])| {
            let key = &mut [0.0; KvHead::MAX_SIZE][..size];
            for token in 0..tokens {
                prepare(1, token, keys.part(token, head, size), key);
                kernels.remember(buffer, *position + token, key, values.part(token, head, size));
            }
        };
        let buffers = cache.chunks_mut(head_len).enumerate();
        if tokens == 1 {
            buffers.for_each(remember)
        } else {
            pool.for_each(buffers, remember)
        }

        let sharing = heads_per_task(heads, tokens, pool.threads());
        let run = KvHead::MAX_QUERIES / sharing;
        let strips = out.grid(tokens, heads.queries * size).strips(sharing * size).enumerate();
        let tasks = strips.flat_map(|(strip, grid)| {
            grid.runs(run).enumerate().map(move |(index, out)| (strip * sharing, index * run, out))
        });
        // A gated head's query and gate are neighbours.
        let parts = if heads.gated { 2 } else { 1 };
        let tiles = scratch.tiles.chunks_mut(TILE_LEN);
        pool.for_each_with(tiles, tasks, |tile, (first_head, first_token, mut out)| {
            let count = out.tokens() * sharing;
            let (tile, results) = tile[..2 * count * size].split_at_mut(count * size);
            let place =
                |index: usize| (first_token + index / sharing, first_head + index % sharing);
            let mut visible = [const { 0..0 }; KvHead::MAX_QUERIES];
            for (index, query) in tile.chunks_mut(size).enumerate() {
                let (token, head) = place(index);
                prepare(0, token, queries.part(token, parts * head, size), query);
                let end = *position + token + 1;
                visible[index] = heads.window.map_or(0, |window| end.saturating_sub(window))..end;
            }
            let key_head = first_head / (heads.queries / heads.keys);
            let cached = KvHead::new(&cache[key_head * head_len..][..head_len], size);
            kernels.attend(cached, tile, &visible[..count], heads.scale, results);
            for (index, result) in results.chunks_mut(size).enumerate() {
                let (token, head) = place(index);
                if heads.gated {
                    kernels.gate(
                        Activation::Sigmoid,
                        queries.part(token, 2 * head + 1, size),
                        result,
                    );
                }
                out.token(token - first_token)[(head - first_head) * size..][..size]
                    .copy_from_slice(result);
            }
        });
    }
}

/// The query heads that read a key together: all that share it, unless threads would go idle.
fn heads_per_task(heads: &Heads, tokens: usize, threads: usize) -> usize {
    let group = heads.queries / heads.keys;
    let suits = |&sharing: &usize| {
        let tasks = heads.queries / sharing * tokens.div_ceil(KvHead::MAX_QUERIES / sharing);
        group.is_multiple_of(sharing) && tasks >= threads
    };
    (1..=group.min(KvHead::MAX_QUERIES)).rev().find(suits).unwrap_or(1)
}
