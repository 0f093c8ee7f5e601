//! Where the states and the activations lie in the GPU's memory.

use std::collections::BTreeSet;
use std::ops::Range;

use nibmul_cuda::{
    DeltaShape, GpuArena, IndexShape, KvShape, Matrix, Region, Scratch, ScratchSizes,
};

use crate::device::ContextParams;
use crate::device::journal::Journal;
use crate::program::{
    Attention, AttentionOp, DeltaNet, Indexer, Layout, Linear, Op, Program, Value,
};
use crate::weights::{Catalog, Extent};

pub fn kv_shape(op: &AttentionOp, params: &ContextParams) -> KvShape {
    let positions = op.attention.cached_positions(params.context, params.batch);
    let entries = op.compressed.map_or(0, |compressed| params.context / compressed.ratio);
    let Attention { heads: query_heads, kv_heads, head_size: size, latent, .. } = op.attention;
    let cache_type = op.attention.cache_type(params.cache_type);
    KvShape { query_heads, kv_heads, size, latent, cache_type, positions, entries }
}

pub fn index_shape(indexer: &Indexer, context: usize) -> IndexShape {
    let &Indexer { heads, head_size: size, top_blocks, .. } = indexer;
    IndexShape { heads, size, top_blocks, blocks: context / Indexer::BLOCK }
}

pub fn delta_shape(net: &DeltaNet) -> DeltaShape {
    DeltaShape { key_heads: net.key_heads, value_heads: net.value_heads, size: net.head_size }
}

pub fn matrix_bytes(extent: &Extent) -> usize {
    Matrix::bytes(extent.format, extent.rows, extent.columns)
}

pub fn matrix_in(region: Region, extent: &Extent) -> Matrix {
    Matrix::new(extent.format, extent.rows, extent.columns, region)
}

/// The sequences' KV caches and recurrent states. They must be zeroed before use.
pub struct State {
    /// For each attention layer, the cache of each sequence in turn. If that is a ring, those of
    /// the snapshots follow.
    pub kv_caches: Vec<Region>,
    /// Each such layer's region again, and the bytes of one ring in it.
    rings: Vec<(Region, usize)>,
    /// The same for every KV cache and every cache of pooled keys.
    caches: Vec<(Region, usize)>,
    /// For each indexer or compressed attention, the pooled keys of each sequence in turn.
    pub pooled_keys: Vec<Region>,
    /// Each sequence's or snapshot's state in turn, with all its recurrent operations together.
    pub recurrent: Region,
    /// The floats in one such state, and where each operation's part of it starts.
    pub words: usize,
    starts: Vec<usize>,
}

impl State {
    pub fn new(arena: &mut GpuArena, program: &Program, params: &ContextParams) -> Self {
        let (mut kv_caches, mut rings, mut all_caches) = (Vec::new(), Vec::new(), Vec::new());
        for op in program.attention_ops().filter(|op| op.keys.is_some()) {
            let (bytes, count) =
                (kv_shape(op, params).cache_bytes(), params.kv_caches(&op.attention));
            let caches = arena.take(bytes.saturating_mul(count));
            kv_caches.push(caches);
            all_caches.push((caches, bytes));
            rings.extend((count > params.sequences).then_some((caches, bytes)));
        }
        let mut pooled_keys = Vec::new();
        for (ratio, size) in program.pooled_caches() {
            let bytes = 2 * (params.context / ratio) * size;
            let caches = arena.take(bytes.saturating_mul(params.sequences));
            pooled_keys.push(caches);
            all_caches.push((caches, bytes));
        }
        let (mut starts, mut words) = (Vec::new(), 0);
        for op in program.recurrent_ops() {
            starts.push(words);
            words += match op {
                Op::DeltaNet(op) => delta_shape(&op.net).state_words(),
                op => op.state_len().unwrap_or(0),
            };
        }
        let recurrent = arena.take_words((params.sequences + params.snapshots) * words);
        Self { kv_caches, rings, caches: all_caches, pooled_keys, recurrent, words, starts }
    }

    /// One sequence's KV caches and pooled keys.
    pub fn caches_of(&self, sequence: usize) -> impl Iterator<Item = Region> {
        let own =
            move |&(all, len): &(Region, usize)| all.slice(sequence * len..(sequence + 1) * len);
        self.caches.iter().map(own)
    }

    /// All that a snapshot holds of one sequence, or all of one snapshot.
    pub fn parts_of(&self, number: usize) -> impl Iterator<Item = Region> {
        let ring =
            move |&(all, bytes): &(Region, usize)| all.slice(number * bytes..(number + 1) * bytes);
        self.rings.iter().map(ring).chain([self.recurrent_state(number)])
    }

    pub fn recurrent_state(&self, number: usize) -> Region {
        self.recurrent.rows(number..number + 1, self.words)
    }

    /// All the states, from the first one's part for recurrent operation number `layer` on.
    pub fn starting_at_layer(&self, layer: usize) -> Region {
        self.recurrent.slice(4 * self.starts[layer]..self.recurrent.bytes())
    }
}

/// All the memory that lasts only for one pass.
pub struct Workspace {
    buffers: Vec<Region>,
    layout: Layout,
    /// The rows that the steps are now running on.
    pub rows: Range<usize>,
    /// Room for a batch's header, followed by the buffer of its embeddings, so that one copy
    /// fills both. The number says at which word the embeddings start.
    pub input: (Region, usize),
    /// One token for each row of logits.
    pub argmax: Region,
    /// A stack of matrices runs as experts that every token chooses in order. For each number of
    /// groups, this has room for those choices.
    pub group_tables: Vec<(usize, Region)>,
    /// What the [`Journal`] keeps.
    pub journaled: Region,
    pub scratch: Scratch,
}

impl Workspace {
    pub fn new(
        arena: &mut GpuArena,
        program: &Program,
        catalog: &Catalog,
        layout: &Layout,
        params: &ContextParams,
        header_words: usize,
    ) -> Self {
        let header_words = header_words.next_multiple_of(GpuArena::ALIGNMENT / 4);
        let (mut buffers, mut input) = (Vec::new(), Region::default());
        for (index, words) in layout.buffer_lens(params.batch, params.logit_rows).enumerate() {
            if index == layout.buffer_of(program.embed().out) {
                input = arena.take_words(header_words + words);
                buffers.push(input.slice(4 * header_words..input.bytes()));
            } else {
                buffers.push(arena.take_words(words));
            }
        }
        let norm_width =
            |op: &Op| if let Op::RmsNorm { x, groups: 1, .. } = op { x.width } else { 0 };
        let stacks = || program.linears().filter(|linear| linear.groups() > 1);
        let group_counts = BTreeSet::from_iter(stacks().map(Linear::groups));
        let padded_width =
            |stack: &Linear| stack.groups() * Matrix::padded_columns(stack.matrix.extent.columns);
        let sizes = ScratchSizes {
            formats: Some(&Vec::from_iter(catalog.matrices().map(|extent| extent.format))),
            tokens: params.batch,
            columns: stacks().map(padded_width).fold(program.widest_matmul_input(), usize::max),
            normed_columns: program.ops().iter().map(norm_width).max().unwrap_or(0),
            experts: group_counts
                .iter()
                .copied()
                .fold(program.largest_moe(|moe| moe.weights.count), usize::max),
            experts_used: program.largest_moe(|moe| moe.used),
            expert_hidden: program.largest_moe(|moe| moe.weights.down.first.columns),
            attention: &Vec::from_iter(program.attention_ops().map(|op| kv_shape(op, params))),
            ranked_blocks: program.indexers().next().map_or(0, |_| params.context / Indexer::BLOCK),
        };
        Self {
            buffers,
            layout: layout.clone(),
            rows: 0..0,
            input: (input, header_words),
            argmax: arena.take_words(params.logit_rows),
            group_tables: group_counts
                .iter()
                .map(|&groups| (groups, arena.take_words(params.batch * groups)))
                .collect(),
            journaled: arena.take_words(Journal::new(program, params).floats),
            scratch: Scratch::new(arena, &sizes),
        }
    }

    /// Where the current rows of a value are.
    pub fn region(&self, value: Value) -> Region {
        self.buffers[self.layout.buffer_of(value)].rows(self.layout.floats(value, &self.rows), 1)
    }
}
