//! Grouped-query attention (GQA), shared between threads by KV head and by runs of tokens. The
//! kernel is flash attention: it keeps an online softmax, and never stores all the scores.

use nibmul_kernels::{Activation, Grid, Kernels, KvHead, LatentHead};

use super::buffers::View;
use super::cores::Cores;
use super::heads::HeadPreparer;
use super::sight::Sight;
use crate::device::Batch;
use crate::program::{Attention, AttentionOp, Program};
use crate::sys::{Arena, Buffer};

/// What one thread works in.
pub(super) struct Tile {
    /// Its queries, and as many results.
    floats: Buffer<f32>,
    /// The positions that sparse attention gathers, and the keys that latent attention transposes.
    gathered: Buffer<u16>,
    transposed: Buffer<u16>,
}

impl Tile {
    pub fn new(arena: &mut Arena, program: &Program, context: usize) -> Self {
        let largest = |len: &dyn Fn(&AttentionOp) -> usize| {
            program.attention_ops().map(len).max().unwrap_or(0)
        };
        let transposed = |op: &AttentionOp| {
            op.attention.latent.map_or(0, |_| LatentHead::buffer_len(op.attention.head_size, 1))
        };
        Self {
            floats: arena.take(2 * KvHead::MAX_QUERIES * largest(&|op| op.attention.head_size)),
            gathered: arena.take(largest(&|op| Sight::gathered_len(op, context))),
            transposed: arena.take(largest(&transposed)),
        }
    }
}

/// Some query heads that share a KV head, for a run of one sequence's tokens.
struct Task<'a> {
    sequence: usize,
    first_head: usize,
    first_token: usize,
    first_position: usize,
    out: Grid<'a>,
}

/// The batch, and each token's table for this layer's RoPE if it has one.
#[derive(Clone, Copy)]
pub(super) struct Positions<'a> {
    pub batch: Batch<'a>,
    pub rotations: &'a [f32],
}

impl Cores {
    /// Appends the batch's keys and any values to one layer's `caches`.
    pub fn append_kv(
        &mut self,
        attention: &Attention,
        Positions { batch, rotations }: Positions<'_>,
        (keys, values): (View<'_>, Option<View<'_>>),
        caches: &mut [Buffer<u16>],
    ) {
        let Self { kernels, weights, pool } = self;
        let &Attention { kv_heads, head_size: size, qk_norm, rope, .. } = attention;
        let norm = qk_norm.map(|norm| (weights.vector(norm.key), norm.epsilon));
        let preparer = HeadPreparer { kernels: *kernels, norm, rope, rotations };
        let value_norm = qk_norm.filter(|norm| norm.values);

        for (span, tokens) in batch.span_rows() {
            let append = |(head, buffer): (usize, &mut [u16])| {
                let [key, normed] = &mut [[0.0; LatentHead::MAX_SIZE]; 2];
                let (key, normed) = (&mut key[..size], &mut normed[..size]);
                for (token, position) in tokens.clone().zip(span.position..) {
                    preparer.prepare(token, keys.part(token, head, size), key);
                    match (values.map(|values| values.part(token, head, size)), value_norm) {
                        (None, _) => kernels.append_latent(buffer, position, key),
                        (Some(value), None) => kernels.remember(buffer, position, key, value),
                        (Some(value), Some(norm)) => {
                            normed.copy_from_slice(value);
                            kernels.rms_norm(
                                normed,
                                &[1.0; KvHead::MAX_SIZE][..size],
                                norm.epsilon,
                            );
                            kernels.remember(buffer, position, key, normed);
                        }
                    }
                }
            };
            let cache = &mut caches[span.sequence];
            let head_len = cache.len() / kv_heads;
            let buffers = cache.chunks_mut(head_len).enumerate();
            if span.tokens == 1 { buffers.for_each(append) } else { pool.for_each(buffers, append) }
        }
    }

    /// Attends to one layer's `caches`, as far as each token sees them.
    pub fn attend(
        &mut self,
        sight: Sight<'_>,
        Positions { batch, rotations }: Positions<'_>,
        queries: View<'_>,
        caches: &[Buffer<u16>],
        tiles: &mut [Tile],
        out: &mut [f32],
    ) {
        let Self { kernels, weights, pool } = self;
        let attention @ &Attention { qk_norm, rope, sinks, .. } = &sight.op.attention;
        let norm = qk_norm.map(|norm| (weights.vector(norm.query), norm.epsilon));
        let preparer = HeadPreparer { kernels: *kernels, norm, rope, rotations };
        let sinks = sinks.map(|sinks| weights.vector(sinks));
        let layer = Layer { kernels: *kernels, attention, preparer, sinks, queries, sight, caches };

        let threads = pool.threads().div_ceil(batch.spans.len().max(1));
        let mut out = Grid::new(out, attention.heads * attention.value_size());
        let tasks = batch.span_rows().flat_map(|(span, tokens)| {
            let sharing = heads_per_task(attention, span.tokens, threads);
            // Tokens that chose different blocks cannot share the loads of their keys.
            let is_sparse = sight.is_sparse(span.position + span.tokens);
            let run = if is_sparse { 1 } else { KvHead::MAX_QUERIES / sharing };
            let strips = out.take_tokens(span.tokens).strips(sharing * attention.value_size());
            strips.enumerate().flat_map(move |(strip, grid)| {
                grid.runs(run).enumerate().map(move |(index, out)| Task {
                    sequence: span.sequence,
                    first_head: strip * sharing,
                    first_token: tokens.start + index * run,
                    first_position: span.position + index * run,
                    out,
                })
            })
        });
        pool.for_each_with(tiles.iter_mut(), tasks, |tile, task| layer.run(tile, task));
    }
}

/// What all the tasks of one layer share.
struct Layer<'a> {
    kernels: Kernels,
    attention: &'a Attention,
    preparer: HeadPreparer<'a>,
    sinks: Option<&'a [f32]>,
    queries: View<'a>,
    sight: Sight<'a>,
    caches: &'a [Buffer<u16>],
}

impl Layer<'_> {
    fn run(&self, Tile { floats, gathered, transposed }: &mut Tile, task: Task<'_>) {
        let Self { kernels, attention, queries, .. } = *self;
        let Task { sequence, first_head, first_token, first_position, mut out } = task;
        let (size, value_size) = (attention.head_size, attention.value_size());
        let sharing = out.width() / value_size;
        let count = out.tokens() * sharing;
        let (tile, results) = floats[..count * (size + value_size)].split_at_mut(count * size);
        // A gated head's query and gate are neighbours.
        let parts = if attention.gated { 2 } else { 1 };
        let place = |index: usize| (first_token + index / sharing, first_head + index % sharing);

        let mut visible = [const { 0..0 }; KvHead::MAX_QUERIES];
        let mut sinks = [0.0; KvHead::MAX_QUERIES];
        for (index, query) in tile.chunks_mut(size).enumerate() {
            let ((token, head), position) = (place(index), first_position + index / sharing);
            self.preparer.prepare(token, queries.part(token, parts * head, size), query);
            if let Some(temperature) = attention.temperature {
                super::cores::scale(query, temperature.factor(position));
            }
            visible[index] = self.sight.visible(position + 1);
            sinks[index] = self.sinks.map_or(0.0, |sinks| sinks[head]);
        }

        let (cache, scale, visible) = (&self.caches[sequence], attention.scale, &visible[..count]);
        let kv_head = first_head / (attention.heads / attention.kv_heads);
        let head_len = cache.len() / attention.kv_heads;
        let cache = &cache[kv_head * head_len..][..head_len];
        let cache = self.sight.gather(cache, (sequence, first_token, first_position + 1), gathered);
        let sinks = &sinks[..self.sinks.map_or(0, |_| count)];
        if attention.latent.is_some() {
            let head = LatentHead::new(cache, size, value_size);
            kernels.attend_latent(head, tile, visible, (scale, sinks), transposed, results);
        } else if sinks.is_empty() {
            kernels.attend(KvHead::new(cache, size), tile, visible, scale, results);
        } else {
            kernels.attend_with_sinks(
                KvHead::new(cache, size),
                tile,
                visible,
                scale,
                sinks,
                results,
            );
        }

        for (index, result) in results.chunks_mut(value_size).enumerate() {
            let (token, head) = place(index);
            if attention.gated {
                kernels.gate(Activation::Sigmoid, queries.part(token, 2 * head + 1, size), result);
            }
            out.token(token - first_token)[(head - first_head) * value_size..][..value_size]
                .copy_from_slice(result);
        }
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
