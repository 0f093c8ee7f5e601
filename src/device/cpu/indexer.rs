//! The indexer of sparse attention: pooling each block's keys, and choosing each token's blocks.

use half::f16;
use half::slice::HalfFloatSliceExt;
use nibmul_kernels::{Encoding, Format, Grid, Input, Kernels, KvHead, Matrix};

use super::attention::Positions;
use super::buffers::View;
use super::cores::{self, Cores};
use super::heads::HeadPreparer;
use crate::device::Batch;
use crate::program::{Indexer, Program};
use crate::sys::{Arena, Buffer};

/// The blocks that are scored at a time.
const RUN: usize = 256;

/// What one thread works in.
pub(super) struct Ranking {
    queries: Buffer<f32>,
    /// For each head, its products with a run of pooled keys.
    products: Buffer<f32>,
    /// For each block, a number that sorts it before every worse one. The low half is its index.
    ranks: Buffer<u64>,
}

impl Ranking {
    pub fn new(arena: &mut Arena, program: &Program, context: usize) -> Self {
        let largest =
            |len: &dyn Fn(&Indexer) -> usize| program.indexers().map(len).max().unwrap_or(0);
        Self {
            queries: arena.take(largest(&|indexer| indexer.heads * indexer.head_size)),
            products: arena.take(largest(&|indexer| indexer.heads * RUN)),
            ranks: arena.take(largest(&|_| context / Indexer::BLOCK)),
        }
    }

    /// Writes the indices of the best of the `pooled` keys for its queries, in ascending order.
    fn choose(
        &mut self,
        kernels: Kernels,
        (indexer, weights): (&Indexer, Option<&[f32]>),
        pooled: &[f16],
        best: &mut [u32],
    ) {
        let &Indexer { heads, head_size: size, .. } = indexer;
        let queries =
            Input::new(Encoding::F32, size, bytemuck::cast_slice(&self.queries[..heads * size]));
        let ranks = &mut self.ranks[..pooled.len() / size];
        for (run, (keys, ranks)) in pooled.chunks(RUN * size).zip(ranks.chunks_mut(RUN)).enumerate()
        {
            let (len, keys) =
                (ranks.len(), Matrix::new(Format::F16, size, bytemuck::cast_slice(keys)));
            let products = &mut self.products[..heads * len];
            kernels.matmul(keys, queries, Grid::new(products, len));
            for (index, rank) in ranks.iter_mut().enumerate() {
                let products = products[index..].iter().step_by(len).enumerate();
                let weigh = |(head, x)| x * weights.map_or(1.0, |weights| weights[head]);
                let score =
                    products.filter(|&(_, &x)| x > 0.0).map(weigh).fold(0.0, |sum, x: f32| sum + x);
                *rank = u64::from(!sort_key(score)) << 32 | (run * RUN + index) as u64;
            }
        }
        ranks.select_nth_unstable(best.len());
        best.iter_mut().zip(&*ranks).for_each(|(block, &rank)| *block = rank as u32);
        best.sort_unstable();
    }
}

/// An integer that sorts as `x` does. A NaN comes last, whatever sign this CPU gave it.
fn sort_key(x: f32) -> u32 {
    match x.to_bits() {
        _ if x.is_nan() => 0,
        bits if x.is_sign_negative() => !bits,
        bits => bits | 1 << 31,
    }
}

impl Cores {
    /// Adds the batch's `keys` to each sequence's running sum, and caches every block that they finish.
    pub fn pool_keys(
        &self,
        indexer: &Indexer,
        Positions { batch, rotations }: Positions<'_>,
        keys: View<'_>,
        sums: &mut [Buffer<f32>],
        caches: &mut [Buffer<f16>],
    ) {
        let (kernels, size) = (self.kernels, indexer.head_size);
        let norm = indexer.norm.map(|norm| (self.weights.vector(norm.key), norm.epsilon));
        let preparer = HeadPreparer { kernels, norm, rope: indexer.key_rope(), rotations };
        let pooled = &mut [0.0; KvHead::MAX_SIZE][..size];
        for (span, tokens) in batch.span_rows() {
            let (sum, cache) = (&mut sums[span.sequence], &mut caches[span.sequence]);
            for (token, position) in tokens.zip(span.position..) {
                kernels.add_scaled(sum, 1.0, keys.part(token, 0, size));
                if (position + 1).is_multiple_of(Indexer::BLOCK) {
                    cores::scale(sum, 1.0 / Indexer::BLOCK as f32);
                    preparer.prepare(token, sum, pooled);
                    cache[position / Indexer::BLOCK * size..][..size]
                        .convert_from_f32_slice(pooled);
                    sum.fill(0.0);
                }
            }
        }
    }

    /// Caches the `entries` of the tokens that finish a block of `ratio` positions.
    pub fn append_entries(
        &self,
        batch: Batch<'_>,
        entries: View<'_>,
        ratio: usize,
        caches: &mut [Buffer<f16>],
    ) {
        for (span, tokens) in batch.span_rows() {
            let cache = bytemuck::cast_slice_mut(&mut caches[span.sequence]);
            for (token, end) in tokens.zip(span.position + 1..).filter(|(_, end)| end % ratio == 0)
            {
                self.kernels.append_latent(
                    cache,
                    end / ratio - 1,
                    entries.part(token, 0, entries.width),
                );
            }
        }
    }

    /// Writes each token's blocks, as [`IndexerOp::out`](crate::program::IndexerOp::out) has them.
    pub fn choose_blocks(
        &mut self,
        indexer: &Indexer,
        Positions { batch, rotations }: Positions<'_>,
        (queries, head_weights): (View<'_>, Option<View<'_>>),
        caches: &[Buffer<f16>],
        rankings: &mut [Ranking],
        out: &mut [u32],
    ) {
        let Self { kernels, weights, pool } = self;
        let &Indexer { heads, head_size: size, top_blocks, norm, rope } = indexer;
        let norm = norm.map(|norm| (weights.vector(norm.query), norm.epsilon));
        let preparer = HeadPreparer { kernels: *kernels, norm, rope, rotations };
        let sequences =
            batch.spans.iter().flat_map(|span| std::iter::repeat_n(span.sequence, span.tokens));
        let tokens =
            out.chunks_mut(top_blocks + 1).zip(sequences.zip(batch.positions())).enumerate();
        pool.for_each_with(rankings, tokens, |ranking, (token, (blocks, (sequence, position)))| {
            let (own, whole) = (position / Indexer::BLOCK, (position + 1) / Indexer::BLOCK);
            blocks.iter_mut().zip(0..).for_each(|(block, index)| *block = index.min(own as u32));
            if whole > top_blocks {
                for (head, query) in ranking.queries.chunks_mut(size).take(heads).enumerate() {
                    preparer.prepare(token, queries.part(token, head, size), query);
                }
                let pooled = &caches[sequence][..whole * size];
                let head_weights = head_weights.map(|all| all.part(token, 0, heads));
                ranking.choose(
                    *kernels,
                    (indexer, head_weights),
                    pooled,
                    &mut blocks[..top_blocks],
                );
                blocks[top_blocks] = own as u32;
            }
        });
    }
}
