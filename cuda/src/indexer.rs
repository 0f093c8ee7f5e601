//! Launching `kernels/indexer.cu`.

use bytemuck::{Pod, Zeroable};
use nibmul_kernels::KvHead;

use crate::attention::{RawHeads, tokens_and_sequences};
use crate::launch::Shape;
use crate::{Gpu, Heads, Region, Scratch, Span};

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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Index {
    query_and_key_heads: [RawHeads; 2],
    queries: u64,
    keys: u64,
    norms: [u64; 2],
    spans: u64,
    sums: u64,
    sequence_len: u64,
    pooled: u64,
    scores: u64,
    out: u64,
    heads: i32,
    top_pools: i32,
    capacity: i32,
    tokens: i32,
}

impl Gpu {
    /// Pools the batch's keys, and writes each token's best whole blocks in ascending order, and
    /// then its own. The queries and the keys each come with their tables from `Rope::fill`.
    pub fn choose_blocks(
        &mut self,
        scratch: &Scratch,
        indexer: &Indexer,
        (spans, spans_on_gpu): (&[Span], Region),
        [(queries, query_tables), (keys, key_tables)]: [(Region, Region); 2],
        out: Region,
    ) {
        let IndexShape { heads, size, blocks, top_blocks } = indexer.shape;
        assert!(indexer.shape.is_supported());
        let (tokens, sequences) = tokens_and_sequences(spans);
        let ranked = tokens.min(RANKED_TOKENS);
        let job = Index {
            query_and_key_heads: [query_tables, key_tables]
                .map(|tables| indexer.heads.raw(size, tables, tokens)),
            queries: queries.holding_words(tokens * heads * size),
            keys: keys.holding_words(tokens * size),
            norms: indexer.heads.raw_norms(size),
            spans: spans_on_gpu.holding(size_of_val(spans)),
            sums: indexer.sums.holding_words(sequences.saturating_sub(1) * indexer.stride + size),
            sequence_len: indexer.stride as u64,
            pooled: indexer.cache.holding(sequences * indexer.shape.cache_bytes()),
            scores: scratch.partials.holding_words(ranked * blocks),
            out: out.holding_words(tokens * (top_blocks + 1)),
            heads: heads as i32,
            top_pools: top_blocks as i32,
            capacity: blocks as i32,
            tokens: tokens as i32,
        };
        self.pending.push(Shape::new(c"pool_keys", [spans.len(), 1, 1], 256), &job);
        self.pending.push(Shape::new(c"choose_blocks", [ranked, 1, 1], 256), &job);
    }
}
