//! Grouped-query attention (GQA), shared between threads by KV head and by runs of tokens. The
//! kernel is flash attention: it keeps an online softmax, and never stores all the scores.

use nibmul_kernels::{Activation, Grid, KvHead, Rope};

use super::buffers::View;
use super::cores::Cores;
use crate::device::Batch;
use crate::program::Attention;
use crate::sys::Buffer;

/// The floats that one thread needs for its queries, and for as many results.
pub(super) const TILE_LEN: usize = 2 * KvHead::MAX_QUERIES * KvHead::MAX_SIZE;

/// Some query heads that share a KV head, for a run of one sequence's tokens.
struct Task<'a> {
    sequence: usize,
    first_head: usize,
    first_token: usize,
    first_position: usize,
    out: Grid<'a>,
}

pub(super) struct Inputs<'a> {
    pub batch: Batch<'a>,
    pub qkv: [View<'a>; 3],
    /// Each token's table for this layer's RoPE, if it has one.
    pub rotations: &'a [f32],
}

impl Cores {
    /// Appends the batch's keys and values to one layer's `caches`, and attends to them.
    pub fn attend(
        &mut self,
        attention: &Attention,
        Inputs { batch, qkv: [queries, keys, values], rotations }: Inputs<'_>,
        caches: &mut [Buffer<u16>],
        tiles: &mut [f32],
        out: &mut [f32],
    ) {
        let Self { kernels, weights, pool } = self;
        let &Attention { heads, kv_heads, head_size: size, qk_norm, rope, .. } = attention;
        let head_len = caches[0].len() / kv_heads;
        let query_norm = qk_norm.map(|norm| (weights.vector(norm.query), norm.epsilon));
        let key_norm = qk_norm.map(|norm| (weights.vector(norm.key), norm.epsilon));
        let norm_and_rotate = |norm, token: usize, raw: &[f32], head: &mut [f32]| {
            head.copy_from_slice(raw);
            if let Some((weight, epsilon)) = norm {
                kernels.rms_norm(head, weight, epsilon);
            }
            if let Some(rope) = rope {
                let table = &rotations[token * rope.table_len()..][..rope.table_len()];
                kernels.rotate(Rope::new(rope.pairing, table), head);
            }
        };

        for (span, tokens) in batch.span_rows() {
            let append = |(head, buffer): (usize, &mut [u16])| {
                let key = &mut [0.0; KvHead::MAX_SIZE][..size];
                for (token, position) in tokens.clone().zip(span.position..) {
                    norm_and_rotate(key_norm, token, keys.part(token, head, size), key);
                    kernels.remember(buffer, position, key, values.part(token, head, size));
                }
            };
            let buffers = caches[span.sequence].chunks_mut(head_len).enumerate();
            if span.tokens == 1 { buffers.for_each(append) } else { pool.for_each(buffers, append) }
        }

        let threads = pool.threads().div_ceil(batch.spans.len());
        let mut out = Grid::new(out, heads * size);
        let tasks = batch.span_rows().flat_map(move |(span, tokens)| {
            let sharing = heads_per_task(attention, span.tokens, threads);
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
        let parts = if attention.gated { 2 } else { 1 };
        let tiles = tiles.chunks_mut(TILE_LEN);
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
                norm_and_rotate(query_norm, token, queries.part(token, parts * head, size), query);
                let end = first_position + token - first_token + 1;
                visible[index] =
                    attention.window.map_or(0, |window| end.saturating_sub(window))..end;
            }
            let kv_head = first_head / (heads / kv_heads);
            let cached = KvHead::new(&caches[sequence][kv_head * head_len..][..head_len], size);
            kernels.attend(cached, tile, &visible[..count], attention.scale, results);
            for (index, result) in results.chunks_mut(size).enumerate() {
                let (token, head) = place(index);
                if attention.gated {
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
fn heads_per_task(attention: &Attention, tokens: usize, threads: usize) -> usize {
    let group = attention.heads / attention.kv_heads;
    let suits = |&sharing: &usize| {
        let tasks = attention.heads / sharing * tokens.div_ceil(KvHead::MAX_QUERIES / sharing);
        group.is_multiple_of(sharing) && tasks >= threads
    };
    (1..=group.min(KvHead::MAX_QUERIES)).rev().find(suits).unwrap_or(1)
}
