//! Launching `kernels/attention.cu`.

use bytemuck::{Pod, Zeroable};
use nibmul_kernels::{KvHead, Pairing};

use crate::launch::Shape;
use crate::{Gpu, Region, Scratch};

const PIECE: usize = 128;
const TILE_QUERIES: usize = 16;
/// Up to this many tokens, several blocks share out the positions that a query sees.
pub(crate) const SPLIT_TOKENS: usize = 8;

/// Consecutive tokens of one sequence. Kernels read positions from here, so one graph serves all.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Its first token's place in the batch.
    pub first: u32,
    pub tokens: u32,
    pub position: u32,
    pub sequence: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub size: usize,
    /// The cache is a ring of at least this many.
    pub positions: usize,
}

impl KvShape {
    fn capacity(&self) -> usize {
        self.positions.next_multiple_of(PIECE)
    }

    /// Of one sequence. They must start as zeros.
    pub fn cache_bytes(&self) -> usize {
        2 * 2 * self.kv_heads * self.capacity() * self.size.next_multiple_of(32)
    }

    /// For the pieces of one token.
    pub(crate) fn partial_words(&self) -> usize {
        self.query_heads * (self.capacity() / PIECE + 1) * (self.size + 4)
    }
}

/// One layer's attention, between its projections.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: KvShape,
    /// That of each sequence in turn.
    pub cache: Region,
    pub scale: f32,
    /// The positions that a token sees, itself included, if not all.
    pub window: Option<usize>,
    /// Of each query and key head.
    pub norms: Option<[Region; 2]>,
    pub epsilon: f32,
    /// The leading dimensions that rotate.
    pub rotated: usize,
    pub pairing: Pairing,
    /// Whether each query is followed by a gate for the head's output.
    pub gated: bool,
}

/// A batch's queries, keys and values, and its tables from `Rope::fill`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs {
    pub projected: [Region; 3],
    pub rotations: Region,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Attend {
    queries: u64,
    keys: u64,
    values: u64,
    out: u64,
    norms: [u64; 2],
    rotations: u64,
    spans: u64,
    cache: u64,
    partials: u64,
    arrivals: u64,
    scale: f32,
    epsilon: f32,
    query_heads: i32,
    kv_heads: i32,
    size: i32,
    capacity: i32,
    window: i32,
    rotated: i32,
    adjacent_pairs: i32,
    gated: i32,
    appends: i32,
    unused: i32,
}

/// The tokens of some spans, and the sequences up to the last that they name.
pub(crate) fn tokens_and_sequences(spans: &[Span]) -> (usize, usize) {
    let most = |end: fn(&Span) -> u32| spans.iter().map(end).max().unwrap_or(0) as usize;
    (most(|span| span.first + span.tokens), most(|span| span.sequence + 1))
}

impl Gpu {
    /// Adds the keys and values to the cache, and attends to it. `spans` are also on the GPU.
    pub fn attend(
        &mut self,
        scratch: &Scratch,
        attention: &Attention,
        (spans, spans_on_gpu): (&[Span], Region),
        inputs: &AttentionInputs,
        out: Region,
    ) {
        let (shape, [queries, keys, values]) = (attention.shape, inputs.projected);
        let KvShape { query_heads, kv_heads, size, .. } = shape;
        assert!(size <= KvHead::MAX_SIZE && size.is_multiple_of(KvHead::SIZE_STEP));
        assert!(attention.rotated <= size && query_heads.is_multiple_of(kv_heads));
        let (tokens, sequences) = tokens_and_sequences(spans);
        let tiles_of =
            |span: &Span| (span.tokens as usize * query_heads / kv_heads).div_ceil(TILE_QUERIES);
        let tiles: usize = spans.iter().map(tiles_of).sum();
        // Then no block needs a key that another block has to prepare.
        let appends = tiles == spans.len() && tokens == spans.len();
        let (split_tokens, splits) = match tokens <= SPLIT_TOKENS {
            true => (tokens, 2 * self.info.multiprocessors / (tiles * kv_heads).max(1)),
            false => (0, 1),
        };

        let (outputs, key_words) = (tokens * query_heads * size, tokens * kv_heads * size);
        let job = Attend {
            queries: queries.holding_words(outputs * if attention.gated { 2 } else { 1 }),
            keys: keys.holding_words(key_words),
            values: values.holding_words(key_words),
            out: out.holding_words(outputs),
            norms: attention
                .norms
                .map_or([0; 2], |norms| norms.map(|norm| norm.holding_words(size))),
            rotations: inputs.rotations.holding_words(tokens * 2 * attention.rotated),
            spans: spans_on_gpu.holding(size_of_val(spans)),
            cache: attention.cache.holding(sequences * shape.cache_bytes()),
            partials: scratch.partials.holding_words(split_tokens * shape.partial_words()),
            arrivals: scratch.arrivals.holding_words(split_tokens * query_heads),
            scale: attention.scale,
            epsilon: attention.epsilon,
            query_heads: query_heads as i32,
            kv_heads: kv_heads as i32,
            size: size as i32,
            capacity: shape.capacity() as i32,
            window: attention.window.unwrap_or(usize::MAX).min(1 << 30) as i32,
            rotated: attention.rotated as i32,
            adjacent_pairs: (attention.pairing == Pairing::Adjacent).into(),
            gated: attention.gated.into(),
            appends: appends.into(),
            unused: 0,
        };
        if !appends {
            self.pending.push(Shape::new(c"append_kv", [tokens, kv_heads, 1], 32), &job);
        }
        let grid = [tiles, kv_heads, splits.clamp(1, shape.capacity() / PIECE)];
        self.pending.push(Shape::new(c"attend", grid, 256), &job);
    }
}
