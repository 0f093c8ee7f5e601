//! Attention, shared between threads by key head and by runs of tokens.

use nibmul_kernels::{Activation, Grid, KvHead, Rope};

use super::activations::places;
use super::{Activations, Cores, View};
use crate::device::{Heads, Span};
use crate::sys::Buffer;

/// One thread's queries, and as many results.
pub(super) const TILE_LEN: usize = 2 * KvHead::MAX_QUERIES * KvHead::MAX_SIZE;

/// Some query heads that share a key head, for a run of one sequence's tokens.
struct Task<'a> {
    sequence: usize,
    first_head: usize,
    first_token: usize,
    first_position: usize,
    out: Grid<'a>,
}

impl Cores {
    /// Adds the batch's keys and values to one layer's `caches`, and attends to them.
    pub fn attend(
        &mut self,
        heads: &Heads,
        spans: &[Span],
        caches: &mut [Buffer<u16>],
        [queries, keys, values]: [View<'_>; 3],
        out: &mut Activations,
    ) {
        let Self { kernels, weights, pool, scratch, epsilon, rotary, .. } = self;
        let (size, head_len) = (heads.size, caches[0].len() / heads.keys);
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

        for (span, tokens) in places(spans) {
            let remember = |(head, buffer): (usize, &mut [u16])| {
                let key = &mut [0.0; KvHead::MAX_SIZE][..size];
                for (token, position) in tokens.clone().zip(span.position..) {
                    prepare(1, token, keys.part(token, head, size), key);
                    kernels.remember(buffer, position, key, values.part(token, head, size));
                }
            };
            let buffers = caches[span.sequence].chunks_mut(head_len).enumerate();
            if span.tokens == 1 {
                buffers.for_each(remember)
            } else {
                pool.for_each(buffers, remember)
            }
        }

        let threads = pool.threads().div_ceil(spans.len());
        let mut out = out.grid(queries.tokens(), heads.queries * size);
        let tasks = places(spans).flat_map(move |(span, tokens)| {
            let sharing = heads_per_task(heads, span.tokens, threads);
            let run = KvHead::MAX_QUERIES / sharing;
            let strips = out.take_tokens(span.tokens).strips(sharing * size).enumerate();
            strips.flat_map(move |(strip, grid)| {
                grid.runs(run).enumerate().map(move |(index, out)| Task {
                    sequence: span.sequence,
                    first_head: strip * sharing,
                    first_token: tokens.start + index * run,
                    first_position: span.position + index * run,
                    out,
                })
            })
        });
        // A gated head's query and gate are neighbours.
        let parts = if heads.gated { 2 } else { 1 };
        let tiles = scratch.tiles.chunks_mut(TILE_LEN);
        pool.for_each_with(tiles, tasks, |tile, task| {
            let Task { sequence, first_head, first_token, first_position, mut out } = task;
            let sharing = out.width() / size;
            let count = out.tokens() * sharing;
            let (tile, results) = tile[..2 * count * size].split_at_mut(count * size);
            let place =
                |index: usize| (first_token + index / sharing, first_head + index % sharing);
            let mut visible = [const { 0..0 }; KvHead::MAX_QUERIES];
            for (index, query) in tile.chunks_mut(size).enumerate() {
                let (token, head) = place(index);
                prepare(0, token, queries.part(token, parts * head, size), query);
                let end = first_position + token - first_token + 1;
                visible[index] = heads.window.map_or(0, |window| end.saturating_sub(window))..end;
            }
            let key_head = first_head / (heads.queries / heads.keys);
            let cached = KvHead::new(&caches[sequence][key_head * head_len..][..head_len], size);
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
