//! The memory that operations use between their inputs and their outputs.

use nibmul_kernels::{Encoding, Format};

use crate::attention::{KvShape, SPLIT_TOKENS};
use crate::indexer::RANKED_TOKENS;
use crate::matrix::CHUNK;
use crate::{Gpu, GpuArena, Region, Result};

/// The size of the kernels' `Encoded`.
const ENCODED_CHUNK_BYTES: usize = 304;

pub(crate) fn encoded_bytes(rows: usize, columns: usize) -> usize {
    rows * columns.div_ceil(CHUNK) * ENCODED_CHUNK_BYTES
}

/// The most that any operation will be given.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchSizes<'a> {
    /// Those of the matrices, if not all.
    pub formats: Option<&'a [Format]>,
    pub tokens: usize,
    /// Of a product's input, and of one that passes through a norm.
    pub columns: usize,
    pub normed_columns: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub expert_hidden: usize,
    pub attention: &'a [KvShape],
    /// The blocks of positions that an indexer ranks.
    pub ranked_blocks: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    /// A batch in each form that matrices take it in.
    pub(crate) small: Region,
    pub(crate) large: Region,
    pub(crate) normed: Region,
    /// The choices of each expert.
    pub(crate) counts: Region,
    pub(crate) picks: Region,
    /// Attention or an indexer has these to itself, so they lie over the three forms of the batch.
    pub(crate) partials: Region,
    /// Counters, which are zero between launches.
    pub(crate) arrivals: Region,
}

impl Scratch {
    /// It must pass through [`Gpu::prepare`] before it is used.
    pub fn new(arena: &mut GpuArena, sizes: &ScratchSizes<'_>) -> Self {
        let tokens = sizes.tokens;
        let encoded = encoded_bytes(tokens, sizes.columns)
            .max(encoded_bytes(tokens * sizes.experts_used, sizes.expert_hidden));
        let for_attention = |words: fn(&KvShape) -> usize| {
            tokens.min(SPLIT_TOKENS) * sizes.attention.iter().map(words).max().unwrap_or(1)
        };
        let formats = sizes.formats.unwrap_or(Format::ALL);
        let if_needed = |encoding, bytes: usize| {
            let needed = formats.iter().any(|format| format.encoding() == encoding);
            if needed { bytes.next_multiple_of(GpuArena::ALIGNMENT) } else { 0 }
        };
        let small_end = if_needed(Encoding::Q8x32, encoded);
        let large_end = small_end + if_needed(Encoding::Q8x256, encoded);
        let end = large_end + if_needed(Encoding::F32, 4 * tokens * sizes.normed_columns);
        let scores = tokens.min(RANKED_TOKENS) * sizes.ranked_blocks;
        let shared = arena.take(end.max(4 * for_attention(KvShape::partial_words).max(scores)));
        Self {
            small: shared.slice(0..small_end),
            large: shared.slice(small_end..large_end),
            normed: shared.slice(large_end..end),
            counts: arena.take_words(sizes.experts),
            picks: arena.take_words(sizes.experts * tokens),
            partials: shared,
            arrivals: arena.take_words(for_attention(|shape| shape.query_heads)),
        }
    }
}

impl Gpu {
    pub fn prepare(&mut self, scratch: &Scratch) -> Result<()> {
        self.zero(scratch.arrivals)
    }
}
