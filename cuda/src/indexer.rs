//! Launching `kernels/indexer.cu`.

use nibmul_kernels::KvHead;

use crate::launch::Shape;
use crate::raw;
use crate::spans::Batch;
use crate::{Gpu, Heads, Region, Scratch};

/// The most tokens whose blocks are ranked at the same time.
pub(crate) const RANKED_TOKENS: usize = 128;
/// The most floats in one token's queries.
const MOST_QUERY_WORDS: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub struct IndexShape {
    pub heads: usize,
    pub size: usize,
    /// The whole blocks that a sequence can have, and that a token may choose.
    pub blocks: usize,
    pub top_blocks: usize,
}

impl IndexShape {
    pub fn is_supported(&self) -> bool {
        self.heads * self.size <= MOST_QUERY_WORDS
            && self.size <= KvHead::MAX_SIZE
            && self.size.is_multiple_of(KvHead::SIZE_STEP)
    }

    /// The bytes of one sequence's pooled keys.
    pub fn cache_bytes(&self) -> usize {
        2 * self.blocks * self.size
    }
}

/// One layer's indexer, after its projections.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    pub shape: IndexShape,
    pub heads: Heads,
    /// The pooled keys of each sequence in turn.
    pub cache: Region,
    /// Starts with the sum of the keys in the first sequence's unfinished block, which starts as
    /// zeros. Each next one is `stride` floats further on.
    pub sums: Region,
    pub stride: usize,
}

/// Pools each `ratio` positions by a softmax of their gates, channel by channel.
#[derive(Clone, Copy, Debug)]
pub struct Compressor {
    pub size: usize,
    pub ratio: usize,
    /// With two series of channels, a pool takes the first from the pool before it.
    pub series: usize,
    pub biases: Region,
    /// Starts with the first sequence's state. Each next one is `stride` floats further on.
    pub states: Region,
    pub stride: usize,
}

impl Gpu {
    /// Pools the batch's keys, and writes each token's best whole blocks in ascending order, and
    /// then its own. The queries and the keys each come with their tables from `Rope::fill`.
    pub fn choose_blocks(
        &mut self,
        scratch: &Scratch,
        indexer: &Indexer,
        [(queries, query_tables), (keys, key_tables)]: [(Region, Region); 2],
        head_weights: Option<Region>,
        out: Region,
    ) {
        let owner = self.owner;
        let IndexShape { heads, size, blocks, top_blocks } = indexer.shape;
        assert!(indexer.shape.is_supported() && self.spans.batch().end / KvHead::BLOCK <= blocks);
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        let ranked = tokens.min(RANKED_TOKENS);
        let [query_norm, key_norm] = indexer.heads.raw_norms(owner, size);
        let job = raw::Index {
            query_heads: indexer.heads.raw(owner, size, query_tables, tokens),
            key_heads: indexer.heads.raw(owner, size, key_tables, tokens),
            queries: owner.words(queries, tokens * heads * size),
            keys: owner.words(keys, tokens * size),
            query_norm,
            key_norm,
            weights: owner.words(head_weights, tokens * heads),
            spans: batch.address,
            sums: owner.words(indexer.sums, sequences.saturating_sub(1) * indexer.stride + size),
            sequence_len: indexer.stride as u64,
            pooled: owner.bytes(indexer.cache, sequences * indexer.shape.cache_bytes()),
            scores: owner.words(scratch.partials, ranked * blocks),
            out: owner.words(out, tokens * (top_blocks + 1)),
            heads: heads as i32,
            top_pools: top_blocks as i32,
            capacity: blocks as i32,
            tokens: tokens as i32,
        };
        self.pending.push(Shape::new(c"pool_keys", [batch.spans, 1, 1], 256), &job);
        self.pending.push(Shape::new(c"choose_blocks", [ranked, 1, 1], 256), &job);
    }

    /// Writes its pool for each token that finishes one, and zeros for the others.
    pub fn compress(
        &mut self,
        &Compressor { size, ratio, series, biases, states, stride }: &Compressor,
        values_and_gates: [Region; 2],
        out: Region,
    ) {
        let owner = self.owner;
        assert!((1..=2).contains(&series) && ratio > 0);
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        let [values, gates] = values_and_gates.map(|all| owner.words(all, tokens * series * size));
        let state_words = sequences.saturating_sub(1) * stride + 3 * (series + 1) * size;
        let job = raw::Compress {
            values,
            gates,
            biases: owner.words(biases, ratio * series * size),
            out: owner.words(out, tokens * size),
            spans: batch.address,
            states: owner.words(states, state_words),
            sequence_len: stride as u64,
            size: size as i32,
            series: series as i32,
            ratio: ratio as i32,
            unused: 0,
        };
        self.pending.push(Shape::new(c"compress", [size.div_ceil(128), batch.spans, 1], 128), &job);
    }
}
