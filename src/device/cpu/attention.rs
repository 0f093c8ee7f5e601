//! Grouped-query attention (GQA), shared between threads by KV head and by runs of tokens. The
//! kernel is flash attention: it keeps an online softmax, and never stores all the scores.

use std::ops::Range;

use nibmul_kernels::{Activation, CacheType, Grid, Kernels, KvHead, LatentHead};

use super::buffers::View;
use super::cores::Cores;
use super::heads::HeadPreparer;
use super::pieces;
use super::sight::Sight;
use crate::device::{Batch, ContextParams};
use crate::program::{Attention, AttentionOp, Program};
use crate::sys::{Arena, Buffer};

/// So many numbers of keys are worth a barrier, as each misses the cache when it is transposed.
const SHARED_KEYS: usize = 1024;

/// What one thread works in.
pub(super) struct Tile {
    /// Its queries, and as many results.
    pub floats: Buffer<f32>,
    /// The positions that sparse attention gathers, and the keys that latent attention transposes.
    gathered: Buffer<u16>,
    pub transposed: Buffer<u16>,
}

impl Tile {
    fn new(arena: &mut Arena, program: &Program, context: usize) -> Self {
        let largest = |len: &dyn Fn(&AttentionOp) -> usize| {
            program.attention_ops().map(len).max().unwrap_or(0)
        };
        let transposed = |op: &AttentionOp| {
            op.attention.latent.map_or(0, |_| LatentHead::buffer_len(op.attention.head_size, 1))
        };
        Self {
            floats: arena.take(2 * KvHead::MAX_QUERIES * largest(&|op| op.attention.head_size + 1)),
            gathered: arena.take(largest(&|op| Sight::gathered_len(op, context))),
            transposed: arena.take(largest(&transposed)),
        }
    }
}

pub(super) struct AttentionScratch {
    /// One for each thread.
    pub tiles: Vec<Tile>,
    /// The results of each piece, when threads share out the positions.
    pub partials: Buffer<f32>,
}

impl AttentionScratch {
    pub fn new(
        arena: &mut Arena,
        program: &Program,
        params: &ContextParams,
        threads: usize,
    ) -> Self {
        let partials =
            program.attention_ops().map(|op| pieces::room(&op.attention, params, threads));
        Self {
            tiles: (0..threads).map(|_| Tile::new(arena, program, params.context)).collect(),
            partials: arena.take(partials.max().unwrap_or(0)),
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
        (caches, kind): (&mut [Buffer<u16>], CacheType),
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
                        (Some(value), None) => {
                            kernels.append_kv(kind, buffer, position, [key, value])
                        }
                        (Some(value), Some(norm)) => {
                            normed.copy_from_slice(value);
                            kernels.rms_norm(
                                normed,
                                &[1.0; KvHead::MAX_SIZE][..size],
                                norm.epsilon,
                            );
                            kernels.append_kv(kind, buffer, position, [key, normed]);
                        }
                    }
                }
            };
            let cache = &mut caches[span.sequence];
            let head_len = cache.len() / kv_heads;
            let heads = cache.chunks_mut(head_len).enumerate();
            if span.tokens * kv_heads * size < SHARED_KEYS {
                heads.for_each(append);
            } else {
                pool.for_each(heads, append);
            }
        }
    }

    /// Attends to one layer's `caches`, as far as each token sees them.
    pub fn attend(
        &mut self,
        sight: Sight<'_>,
        Positions { batch, rotations }: Positions<'_>,
        queries: View<'_>,
        caches: &[Buffer<u16>],
        scratch: &mut AttentionScratch,
        out: &mut [f32],
    ) {
        let Self { kernels, weights, pool } = self;
        let attention @ &Attention { qk_norm, rope, sinks, .. } = &sight.op.attention;
        let norm = qk_norm.map(|norm| (weights.vector(norm.query), norm.epsilon));
        let preparer = HeadPreparer { kernels: *kernels, norm, rope, rotations };
        let sinks = sinks.map(|sinks| weights.vector(sinks));
        let layer = Layer { kernels: *kernels, attention, preparer, sinks, queries, sight, caches };

        if let [span] = *batch.spans
            && layer.attend_by_pieces(pool, span, scratch, out)
        {
            return;
        }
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
        pool.for_each_with(&mut scratch.tiles, tasks, |tile, task| layer.run(tile, task));
    }
}

/// What all the tasks of one layer share.
pub(super) struct Layer<'a> {
    pub kernels: Kernels,
    pub attention: &'a Attention,
    preparer: HeadPreparer<'a>,
    pub sinks: Option<&'a [f32]>,
    queries: View<'a>,
    pub sight: Sight<'a>,
    caches: &'a [Buffer<u16>],
}

impl Layer<'_> {
    /// A gated head's query and gate are neighbours.
    fn raw_query(&self, token: usize, head: usize, part: usize) -> &[f32] {
        let parts = if self.attention.gated { 2 } else { 1 };
        self.queries.part(token, parts * head + part, self.attention.head_size)
    }

    /// Writes one head's query, ready to meet the keys, and returns the positions that it sees.
    pub fn prepare(
        &self,
        token: usize,
        position: usize,
        head: usize,
        query: &mut [f32],
    ) -> Range<usize> {
        self.preparer.prepare(token, self.raw_query(token, head, 0), query);
        if let Some(temperature) = self.attention.temperature {
            super::cores::scale(query, temperature.factor(position));
        }
        self.sight.visible(position + 1)
    }

    /// The cache that a query `head` reads.
    pub fn cache(&self, sequence: usize, head: usize) -> &[u16] {
        let (cache, Attention { heads, kv_heads, .. }) = (&self.caches[sequence], self.attention);
        let head_len = cache.len() / kv_heads;
        &cache[head / (heads / kv_heads) * head_len..][..head_len]
    }

    /// Applies any gate to one head's `result`.
    pub fn gate(&self, token: usize, head: usize, result: &mut [f32]) {
        if self.attention.gated {
            self.kernels.gate(Activation::Sigmoid, self.raw_query(token, head, 1), result);
        }
    }

    fn run(&self, Tile { floats, gathered, transposed }: &mut Tile, task: Task<'_>) {
        let Self { kernels, attention, .. } = *self;
        let Task { sequence, first_head, first_token, first_position, mut out } = task;
        let (size, value_size) = (attention.head_size, attention.value_size());
        let sharing = out.width() / value_size;
        let count = out.tokens() * sharing;
        let (tile, results) = floats[..count * (size + value_size)].split_at_mut(count * size);
        let place = |index: usize| (first_token + index / sharing, first_head + index % sharing);

        let mut visible = [const { 0..0 }; KvHead::MAX_QUERIES];
        let mut sinks = [0.0; KvHead::MAX_QUERIES];
        for (index, query) in tile.chunks_mut(size).enumerate() {
            let (token, head) = place(index);
            visible[index] = self.prepare(token, first_position + index / sharing, head, query);
            sinks[index] = self.sinks.map_or(0.0, |sinks| sinks[head]);
        }

        let (cache, scale, visible) =
            (self.cache(sequence, first_head), attention.scale, &visible[..count]);
        let cache = self.sight.gather(cache, (sequence, first_token, first_position + 1), gathered);
        let sinks = &sinks[..self.sinks.map_or(0, |_| count)];
        let plain_head = || KvHead::of_type(self.sight.kind, cache, size);
        if attention.latent.is_some() {
            let head = LatentHead::new(cache, size, value_size);
            kernels.attend_latent(head, tile, visible, (scale, sinks), transposed, results);
        } else if sinks.is_empty() {
            kernels.attend(plain_head(), tile, visible, scale, results);
        } else {
            kernels.attend_with_sinks(plain_head(), tile, visible, scale, sinks, results);
        }

        for (index, result) in results.chunks_mut(value_size).enumerate() {
            let (token, head) = place(index);
            self.gate(token, head, result);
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
