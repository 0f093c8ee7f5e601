//! Launching `kernels/attention.cu`.

use std::ffi::CStr;

use nibmul_kernels::{CacheType, KvHead, LatentHead, Pairing};

use crate::launch::Shape;
use crate::raw;
use crate::region::Owner;
use crate::spans::Batch;
use crate::{Gpu, Region, Scratch, Span, Variant};

const PIECE: usize = 128;
const TILE_QUERIES: usize = 16;
/// More positions than any context has.
const UNLIMITED: usize = 1 << 30;
/// Larger heads take a kernel of their own.
const USUAL_SIZE: usize = 256;
/// The dimensions that share a scale in an 8-bit cache. Every cache pads its heads to a multiple of this.
pub(crate) const Q8_BLOCK: usize = 32;
/// Up to this many tokens, several blocks share out the positions that a query sees.
pub(crate) const SPLIT_TOKENS: usize = 8;

/// A kernel whose tiles have more queries, and the largest key that it takes.
#[derive(Clone, Copy)]
struct Tall {
    kernel: &'static CStr,
    queries: usize,
    key_size: usize,
}

impl Tall {
    const USUAL: Self = Self { kernel: c"attend_tall", queries: 64, key_size: USUAL_SIZE };
    const Q8: Self = Self { kernel: c"attend_tall_q8", ..Self::USUAL };
    const LATENT: Self =
        Self { kernel: c"attend_latent_tall", queries: 32, key_size: LatentHead::MAX_SIZE };

    /// The size of the kernel's `Shared`: each query's halves, weights, scores and softmax, and the tile.
    fn shared_bytes(&self) -> usize {
        self.queries * (2 * (self.key_size + 32) + 2 * (PIECE + 32) + 4 * (PIECE + 8) + 8) + 48
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub size: usize,
    /// In latent attention, a key's last so many dimensions are also its value.
    pub latent: Option<usize>,
    /// A latent cache must be f16.
    pub cache_type: CacheType,
    /// The cache is a ring of at least this many.
    pub positions: usize,
    /// In compressed attention, the entries that a sequence has room for.
    pub entries: usize,
}

impl KvShape {
    /// The largest head that sparse attention takes, unless it is a latent one.
    pub const MOST_SPARSE_SIZE: usize = USUAL_SIZE;

    fn capacity(&self) -> usize {
        self.positions.next_multiple_of(PIECE)
    }

    fn value_size(&self) -> usize {
        self.latent.unwrap_or(self.size)
    }

    fn is_q8(&self) -> bool {
        self.cache_type == CacheType::Q8_0
    }

    /// The bytes of one sequence's KV cache in one layer: each head's keys, any values, and any scales.
    /// Zero it before use, for the sake of the padding.
    pub fn cache_bytes(&self) -> usize {
        let copies = if self.latent.is_some() { 1 } else { 2 };
        let block_bytes = if self.is_q8() { Q8_BLOCK + 2 } else { 2 * Q8_BLOCK };
        copies * self.kv_heads * self.capacity() * self.size.div_ceil(Q8_BLOCK) * block_bytes
    }

    fn most_pieces(&self) -> usize {
        (self.capacity() + self.entries) / PIECE + 1
    }

    /// The floats that the partial softmaxes of one token take, when blocks share its positions.
    pub(crate) fn partial_words(&self) -> usize {
        self.query_heads * self.most_pieces() * (self.value_size() + 4)
    }

    fn kernel(&self, is_sparse: bool) -> &'static CStr {
        let sizes = [self.size, self.value_size()];
        assert!(sizes.iter().all(|size| size.is_multiple_of(KvHead::SIZE_STEP)));
        assert!(
            self.size <= LatentHead::MAX_SIZE
                && self.value_size() <= KvHead::MAX_SIZE.min(self.size)
        );
        match (self.latent, is_sparse, self.size <= USUAL_SIZE) {
            (Some(_), ..) if self.is_q8() => panic!("a latent cache must be f16"),
            (None, false, true) if self.is_q8() => c"attend_q8",
            (None, false, false) if self.is_q8() => c"attend_wide_q8",
            (None, true, true) if self.is_q8() => c"attend_sparse_q8",
            (None, false, true) => c"attend",
            (None, false, false) => c"attend_wide",
            (None, true, true) => c"attend_sparse",
            (Some(_), false, _) => c"attend_latent",
            (Some(_), true, _) => c"attend_latent_sparse",
            (None, true, false) => panic!("the heads are too large for sparse attention"),
        }
    }
}

/// How query and key heads are normalized and rotated.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The weights of the RMSNorms of each query head and each key head.
    pub norms: Option<[Region; 2]>,
    pub epsilon: f32,
    /// The leading dimensions that rotate.
    pub rotated: usize,
    pub pairing: Pairing,
}

impl Heads {
    /// `rotations` are the tables of so many `tokens` from `Rope::fill`.
    pub(crate) fn raw(
        &self,
        owner: Owner,
        size: usize,
        rotations: Region,
        tokens: usize,
    ) -> raw::Heads {
        assert!(self.rotated <= size);
        raw::Heads {
            rotations: owner.words(rotations, tokens * 2 * self.rotated),
            epsilon: self.epsilon,
            size: size as i32,
            rotated: self.rotated as i32,
            adjacent_pairs: (self.pairing == Pairing::Adjacent).into(),
        }
    }

    pub(crate) fn raw_norms(&self, owner: Owner, size: usize) -> [u64; 2] {
        self.norms.map_or([0; 2], |norms| norms.map(|norm| owner.words(norm, size)))
    }
}

/// One layer's attention, between its projections.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: KvShape,
    /// The KV cache of each sequence in turn.
    pub cache: Region,
    pub scale: f32,
    /// The positions that a token sees, itself included, if not all.
    pub window: Option<usize>,
    pub heads: Heads,
    /// Whether each value head has an RMSNorm, without weights.
    pub norms_values: bool,
    /// The `scale` and `period` in a query's factor, `1 + scale * ln(1 + floor(position / period))`.
    pub temperature: Option<(f32, usize)>,
    /// For each head, one more score, whose value is zero.
    pub sinks: Option<Region>,
    /// Whether each query is followed by a gate for the head's output.
    pub gated: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs {
    pub queries: Region,
    /// Without keys, nothing is added to the cache. Latent attention needs no values.
    pub keys: Option<Region>,
    pub values: Option<Region>,
    /// For sparse attention, the output of [`Gpu::choose_blocks`], and its `top_blocks`.
    pub blocks: Option<(Region, usize)>,
    /// The batch's tables from `Rope::fill`.
    pub rotations: Region,
    pub compressed: Option<Compressed>,
}

/// What a latent attention with a window sees besides that. Any blocks then choose among these.
#[derive(Clone, Copy, Debug)]
pub struct Compressed {
    /// For each token, an entry. Only that of a token that finishes `ratio` positions is kept.
    pub entries: Region,
    pub ratio: usize,
    /// Each sequence's [`KvShape::entries`] in turn, as halves.
    pub cache: Region,
}

impl Gpu {
    /// The launch with tall tiles, if there are enough of them to give each multiprocessor one.
    fn tall_shape(&self, shape: &KvShape) -> Option<Shape> {
        let tall = match shape.latent {
            Some(_) => Tall::LATENT,
            None if shape.is_q8() => Tall::Q8,
            None => Tall::USUAL,
        };
        let queries = |span: &Span| span.tokens as usize * shape.query_heads / shape.kv_heads;
        let spans = self.spans.list();
        let whole_tiles: usize = spans.iter().map(|span| queries(span) / tall.queries).sum();
        let tiles = spans.iter().map(|span| queries(span).div_ceil(tall.queries)).sum();
        let fills = whole_tiles * shape.kv_heads >= self.info.multiprocessors;
        let launch = Shape::new(tall.kernel, [tiles, shape.kv_heads, 1], 256);
        let fits = shape.size <= tall.key_size && tall.shared_bytes() <= self.shared_room();
        (fills && fits && !self.variants.has(Variant::ShortTiles))
            .then(|| Shape { shared_bytes: tall.shared_bytes(), ..launch })
    }

    /// Adds the keys and values to the cache, and attends to it.
    pub fn attend(
        &mut self,
        scratch: &Scratch,
        attention: &Attention,
        inputs: &AttentionInputs,
        out: Region,
    ) {
        let owner = self.owner;
        let (shape, AttentionInputs { queries, keys, values, blocks, rotations, compressed }) =
            (attention.shape, *inputs);
        let KvShape { query_heads, kv_heads, size, latent, .. } = shape;
        assert!(query_heads.is_multiple_of(kv_heads) && attention.window != Some(0));
        let (spans, end) = (self.spans.list(), self.spans.batch().end);
        let seen = |span: &Span| {
            attention.window.map_or(end, |window| end.min(window + span.tokens as usize - 1))
        };
        assert!(spans.iter().all(|span| seen(span) <= shape.capacity()));
        assert!(compressed.is_none_or(|it| end / it.ratio <= shape.entries));
        assert_eq!(values.is_some(), keys.is_some() && latent.is_none());
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        // In sparse attention, no tile has the queries of two tokens.
        let is_sparse = blocks.is_some() || compressed.is_some();
        let stride =
            (query_heads / kv_heads).next_multiple_of(if is_sparse { TILE_QUERIES } else { 1 });
        let tiles_of = |span: &Span| (span.tokens as usize * stride).div_ceil(TILE_QUERIES);
        let tiles: usize = spans.iter().map(tiles_of).sum();
        let is_plain = self.variants.has(Variant::PlainAttention);
        // Then no block needs a key that another block has to prepare.
        let appends =
            keys.is_some() && !is_sparse && !is_plain && tiles == batch.spans && tokens == tiles;
        let (split_tokens, splits) = match tokens <= SPLIT_TOKENS {
            true => (tokens, 2 * self.info.multiprocessors / (tiles * kv_heads).max(1)),
            false => (0, 1),
        };

        let (all_heads, key_words) = (tokens * query_heads, tokens * kv_heads * size);
        let (temperature, period) = attention.temperature.unwrap_or((0.0, 1));
        let [query_norm, key_norm] = attention.heads.raw_norms(owner, size);
        let window = attention.window.unwrap_or(usize::MAX).min(UNLIMITED) as i32;
        assert!(compressed.is_none() || (latent.is_some() && size.is_multiple_of(32)));
        let job = raw::Attend {
            heads: attention.heads.raw(owner, size, rotations, tokens),
            queries: owner.words(queries, all_heads * size * if attention.gated { 2 } else { 1 }),
            keys: owner.words(keys, key_words),
            values: owner.words(values, key_words),
            out: owner.words(out, all_heads * shape.value_size()),
            query_norm,
            key_norm,
            sinks: owner.words(attention.sinks, query_heads),
            blocks: blocks.map_or(0, |(blocks, top)| owner.words(blocks, tokens * (top + 1))),
            spans: batch.address,
            cache: owner.bytes(attention.cache, sequences * shape.cache_bytes()),
            new_entries: compressed.map_or(0, |it| owner.words(it.entries, key_words)),
            entries: compressed
                .map_or(0, |it| owner.bytes(it.cache, 2 * sequences * shape.entries * size)),
            partials: owner.words(scratch.partials, split_tokens * shape.partial_words()),
            arrivals: owner.words(scratch.arrivals, split_tokens * query_heads),
            scale: attention.scale,
            temperature,
            temperature_period: period as i32,
            query_heads: query_heads as i32,
            kv_heads: kv_heads as i32,
            value_size: shape.value_size() as i32,
            capacity: shape.capacity() as i32,
            window: compressed.map_or(window, |_| UNLIMITED as i32),
            ratio: compressed.map_or(1, |it| it.ratio as i32),
            entry_capacity: shape.entries as i32,
            recent: window,
            most_pieces: shape.most_pieces() as i32,
            top_blocks: blocks.map_or(UNLIMITED, |(_, top)| top) as i32,
            gated: attention.gated.into(),
            latent: latent.is_some().into(),
            norms_values: attention.norms_values.into(),
            appends: appends.into(),
            is_q8: shape.is_q8().into(),
        };
        if keys.is_some() && !appends {
            self.pending.push(Shape::new(c"append_kv", [tokens, kv_heads, 1], 32), &job);
        }
        let grid = [tiles, kv_heads, splits.clamp(1, shape.most_pieces() - 1)];
        let short = Shape::new(shape.kernel(is_sparse), grid, 256);
        let launch = match self.tall_shape(&shape) {
            _ if is_plain => Shape::variant(c"plain_attend", [tokens, query_heads, 1], 32),
            Some(tall) if !is_sparse && tokens > SPLIT_TOKENS => tall,
            _ => short,
        };
        self.pending.push(launch, &job);
    }
}
