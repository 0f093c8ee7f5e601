//! The parameters of attention, and of the indexer that can make it sparse.

use nibmul_kernels::{CacheType, KvHead};

use super::rope::Rope;
use super::value::Value;
use crate::weights::Vector;

/// Appends the batch's keys and values to KV cache number `cache`, and attends to that cache.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOp {
    pub queries: Value,
    /// `None` if an earlier layer has filled the cache, which this one only reads.
    pub keys: Option<Value>,
    /// `None` then too, and in latent attention.
    pub values: Option<Value>,
    /// For sparse attention, the blocks that an [`IndexerOp`] chose. No other position is seen.
    pub blocks: Option<Value>,
    pub compressed: Option<Compressed>,
    pub attention: Attention,
    pub cache: usize,
    pub out: Value,
}

/// Latent attention with a window may also see one entry for each earlier `ratio` positions. Any
/// `blocks` then choose among those entries.
#[derive(Clone, Copy, Debug)]
pub struct Compressed {
    /// For each token, an entry. Only that of a token that finishes a block is kept.
    pub entries: Value,
    pub ratio: usize,
    /// The number of its cache of pooled keys.
    pub cache: usize,
}

impl AttentionOp {
    /// The entries that a token sees if it has `end` positions up to and including its own.
    pub fn visible_entries(&self, end: usize) -> usize {
        let most = self.blocks.map_or(usize::MAX, |blocks| blocks.width - 1);
        self.compressed.map_or(0, |compressed| most.min(end / compressed.ratio))
    }
}

/// Causal grouped-query attention (GQA), without its projections.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// In multi-head latent attention (MLA), a key's last so many dimensions are also its value.
    pub latent: Option<usize>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Comes before RoPE.
    pub qk_norm: Option<QkNorm>,
    pub rope: Option<Rope>,
    pub temperature: Option<Temperature>,
    /// For sliding-window attention (SWA), the positions that a token sees, itself included.
    pub window: Option<usize>,
    /// Attention sinks: for each head, one more score, whose value is zero.
    pub sinks: Option<Vector>,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's output.
    pub gated: bool,
}

/// An RMSNorm of each query head and each key head.
#[derive(Clone, Copy, Debug)]
pub struct QkNorm {
    pub query: Vector,
    pub key: Vector,
    /// Whether each value head has one too, without weights.
    pub values: bool,
    pub epsilon: f32,
}

/// Sharpens the softmax as the context grows, as in Llama 4: a query is multiplied by
/// `1 + scale * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub scale: f32,
    pub period: usize,
}

impl Temperature {
    pub fn factor(&self, position: usize) -> f32 {
        1.0 + self.scale * libm::logf((1 + position / self.period) as f32)
    }
}

impl Attention {
    /// Attention with nothing added to it, not even RoPE.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize, scale: f32) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            latent: None,
            scale,
            qk_norm: None,
            rope: None,
            temperature: None,
            window: None,
            sinks: None,
            gated: false,
        }
    }

    /// The widths of its queries, keys and values.
    pub fn qkv_widths(&self) -> [usize; 3] {
        let query_heads = if self.gated { 2 * self.heads } else { self.heads };
        [query_heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size)
    }

    /// The size of a value, and so of each head's result.
    pub fn value_size(&self) -> usize {
        self.latent.unwrap_or(self.head_size)
    }

    /// How its KV cache is stored, if `wanted` was asked for. A latent one is compressed already.
    pub fn cache_type(&self, wanted: CacheType) -> CacheType {
        if self.latent.is_some() { CacheType::F16 } else { wanted }
    }

    /// The positions in its KV cache. A sliding window also keeps what a batch's first token sees.
    pub fn cached_positions(&self, context: usize, batch: usize) -> usize {
        self.window.map_or(context, |window| context.min(window + batch))
    }
}

/// Chooses the blocks of positions that each token attends to, as in Qwen's sparse attention.
///
/// A whole block has one *pooled key*: the mean of its keys, normalized and then rotated to its first
/// position. Its score is the sum, over the query heads, of the ReLUs of their products with that.
/// Keys from a [`Compress`](super::Compress) are pooled already, and their mean only scales them.
#[derive(Clone, Copy, Debug)]
pub struct IndexerOp {
    pub queries: Value,
    pub key: Value,
    /// For each token, the weight of each head in that sum.
    pub weights: Option<Value>,
    pub indexer: Indexer,
    /// The number of its cache of pooled keys.
    pub cache: usize,
    /// The number of its recurrent state, which is the sum of the unfinished block's keys.
    pub state: usize,
    /// Integers: the best whole blocks in ascending order, and then the token's own, repeated.
    pub out: Value,
}

#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    pub heads: usize,
    pub head_size: usize,
    /// The most whole blocks that a token sees. It also sees the unfinished one.
    pub top_blocks: usize,
    pub norm: Option<QkNorm>,
    pub rope: Option<Rope>,
}

impl Indexer {
    /// The positions in a block.
    pub const BLOCK: usize = KvHead::BLOCK;

    /// The RoPE of the pooled keys.
    pub fn key_rope(&self) -> Option<Rope> {
        self.rope.map(|rope| Rope { position_step: Self::BLOCK, ..rope })
    }

    /// The positions that are seen by a token that has `end` up to and including its own.
    pub fn visible_positions(top_blocks: usize, end: usize) -> usize {
        end.min(top_blocks * Self::BLOCK + end % Self::BLOCK)
    }
}
