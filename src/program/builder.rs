//! Recording a program, one operation at a time.

use nibmul_kernels::Activation;

use super::attention::{Attention, AttentionOp, Compressed, Indexer, IndexerOp};
use super::list::Program;
use super::moe::{Experts, Moe, Route, Router, Routing};
use super::ngrams::NgramHash;
use super::ops::{Concat, Embed, Inject, Linear, Lookup, LookupKind, Norm, Op};
use super::recurrent::{Compress, Compressor, Convolution, DeltaNet, DeltaNetOp, Scan, ScanOp};
use super::rope::Rope;
use super::streams::{Remix, STREAMS, Sinkhorn, StreamWeights};
use super::value::{Columns, Value, ValueIds};
use crate::weights::{Dense, ExpertWeights, Extent, Vector};

/// Each method appends one [`Op`], and returns what that writes.
///
/// A method panics if the widths disagree. That is a mistake in an architecture, and never in a
/// file: the tensors' shapes are checked before they get here.
#[derive(Default)]
pub struct ProgramBuilder {
    ops: Vec<Op>,
    ids: ValueIds,
    kv_caches: usize,
    pooled_caches: usize,
    recurrent_states: usize,
    ngram_hash: Option<NgramHash>,
    /// The index of the head's first operation, and its input.
    head: Option<(usize, Value)>,
}

impl ProgramBuilder {
    fn push(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.ids.fresh(width);
        self.ops.push(op(out));
        out
    }

    pub fn embed(&mut self, table: Extent, scale: f32) -> Value {
        assert!(self.ops.is_empty(), "a program has one embedding, at its start");
        self.push(table.columns, |out| Op::Embed(Embed { table, scale, out }))
    }

    pub fn input(&mut self, width: usize) -> Value {
        assert!(matches!(self.ops[..], [Op::Embed(_)]), "an input follows the embedding");
        self.push(width, |out| Op::Input { out })
    }

    /// With a `hash`, that chooses the rows. Otherwise they are the tokens' own.
    pub fn lookup(&mut self, table: Extent, hash: Option<NgramHash>, scale: f32) -> Value {
        let Some(hash) = hash else {
            return self.push_lookup(table, LookupKind::Token, scale, table.columns);
        };
        let width = hash.heads.len() * table.columns;
        assert!(self.ngram_hash.replace(hash).is_none(), "a program has at most one hash");
        self.push_lookup(table, LookupKind::Ngrams, scale, width)
    }

    /// For each of so many `experts`, how often a token's row of the `table` names it.
    pub fn count_experts(&mut self, table: Extent, experts: usize) -> Value {
        self.push_lookup(table, LookupKind::Counts, 1.0, experts)
    }

    fn push_lookup(&mut self, table: Extent, kind: LookupKind, scale: f32, width: usize) -> Value {
        let is_early = matches!(self.ops.last(), Some(Op::Embed(_) | Op::Lookup(_)));
        assert!(is_early, "lookups follow the embedding");
        self.push(width, |out| Op::Lookup(Lookup { table, kind, scale, out }))
    }

    pub fn layer_norm(&mut self, x: Value, norm: Norm, biases: Vector) -> Value {
        self.push(x.width, |out| Op::LayerNorm { x, norm, biases, out })
    }

    pub fn rms_norm(&mut self, x: Value, norm: Norm, groups: usize) -> Value {
        assert!(x.width.is_multiple_of(groups));
        self.push(x.width, |out| Op::RmsNorm { x, norm, groups, out })
    }

    /// If `x` is several times as wide as the matrix, that is a stack with a part for each group.
    pub fn linear(&mut self, x: Value, matrix: Dense) -> Value {
        let Extent { rows, columns, .. } = matrix.extent;
        assert!(x.width.is_multiple_of(columns) && rows.is_multiple_of(x.width / columns));
        assert!(x.width == columns || matrix.bias.is_none());
        self.push(matrix.extent.rows, |out| Op::Linear(Linear { x, matrix, out }))
    }

    /// A factor of 1 records nothing.
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        if factor == 1.0 { x } else { self.push(x.width, |out| Op::Scale { x, factor, out }) }
    }

    pub fn scale_by(&mut self, x: Value, factor: Vector) -> Value {
        self.push(x.width, |out| Op::ScaleBy { x, factor, out })
    }

    pub fn soft_cap(&mut self, x: Value, cap: f32) -> Value {
        self.push(x.width, |out| Op::SoftCap { x, cap, out })
    }

    pub fn add(&mut self, x: Value, y: Value, scale: f32) -> Value {
        assert_eq!(x.width, y.width);
        self.push(x.width, |out| Op::Add { x, y, scale, out })
    }

    pub fn gate(&mut self, activation: Activation, gate: Value, x: Value) -> Value {
        assert_eq!(gate.width, x.width);
        self.push(x.width, |out| Op::Gate { activation, gate, x, out })
    }

    pub fn gate_tokens(&mut self, gate: Value, x: Value) -> Value {
        assert_eq!(gate.width, 1);
        self.push(x.width, |out| Op::GateTokens { gate, x, out })
    }

    /// `x * sigmoid(x)`.
    pub fn silu(&mut self, x: Value) -> Value {
        self.gate(Activation::Sigmoid, x, x)
    }

    /// Some columns of each of a value's `groups`.
    pub fn slice(&mut self, groups: usize, columns: Columns) -> Value {
        self.concat(groups, columns, None)
    }

    /// All of `first`, and then all of `second`.
    pub fn join(&mut self, first: Value, second: Value) -> Value {
        self.concat(1, first.columns(0, first.width), second.columns(0, second.width))
    }

    pub fn concat(
        &mut self,
        groups: usize,
        first: Columns,
        second: impl Into<Option<Columns>>,
    ) -> Value {
        let second = second.into();
        for Columns { x, start, len } in [first].into_iter().chain(second) {
            assert!(x.width.is_multiple_of(groups) && start + len <= x.width / groups && len > 0);
        }
        let width = groups * (first.len + second.map_or(0, |second| second.len));
        self.push(width, |out| Op::Concat(Concat { groups, first, second, out }))
    }

    pub fn mean(&mut self, x: Value, groups: usize) -> Value {
        assert!(x.width.is_multiple_of(groups));
        self.push(x.width / groups, |out| Op::Mean { x, out })
    }

    pub fn inject(&mut self, total: Option<Value>, gates: Value, y: Value, scale: f32) -> Value {
        let width = gates.width * y.width;
        assert!(total.is_none_or(|total| total.width == width));
        self.push(width, |out| Op::Inject(Inject { total, gates, y, scale, out }))
    }

    pub fn similarity(&mut self, x: Value, y: Value, groups: usize) -> Value {
        assert!(x.width == y.width && x.width.is_multiple_of(groups));
        self.push(groups, |out| Op::Similarity { x, y, out })
    }

    pub fn stream_weights(&mut self, logits: Value, sinkhorn: Sinkhorn) -> Value {
        assert!([STREAMS, StreamWeights::ALL].contains(&logits.width));
        self.push(logits.width, |out| Op::StreamWeights(StreamWeights { logits, sinkhorn, out }))
    }

    pub fn remix(&mut self, streams: Value, weights: Value, block: Option<Value>) -> Value {
        let fits = |block: Value| STREAMS * block.width == streams.width;
        assert!(block.is_none_or(|block| fits(block) && weights.width == StreamWeights::ALL));
        let width = block.map_or(streams.width / STREAMS, |_| streams.width);
        self.push(width, |out| Op::Remix(Remix { streams, weights, block, out }))
    }

    pub fn rotate(&mut self, x: Value, rope: Rope, groups: usize) -> Value {
        assert!(x.width.is_multiple_of(groups) && rope.dimensions <= x.width / groups);
        self.push(x.width, |out| Op::Rotate { x, rope, groups, out })
    }

    /// With the `blocks` of an indexer, the attention is sparse.
    pub fn attention(
        &mut self,
        [queries, keys, values]: [Value; 3],
        attention: Attention,
        blocks: Option<Value>,
    ) -> Value {
        assert_eq!([queries.width, keys.width, values.width], attention.qkv_widths());
        assert!(attention.latent.is_none() && (blocks.is_none() || attention.window.is_none()));
        let cache = next(&mut self.kv_caches);
        self.attend(queries, [Some(keys), Some(values), blocks], None, attention, cache)
    }

    /// Attention whose values are the ends of its keys. It may also see `compressed` entries, of
    /// which there is one for so many positions.
    pub fn latent_attention(
        &mut self,
        [queries, keys]: [Value; 2],
        attention: Attention,
        blocks: Option<Value>,
        compressed: Option<(Value, usize)>,
    ) -> Value {
        assert_eq!([queries.width, keys.width], attention.qkv_widths()[..2]);
        assert!(attention.latent.is_some() && !attention.gated);
        match compressed {
            Some((entries, ratio)) => {
                assert!(entries.width == attention.head_size && attention.window.is_some());
                assert!(blocks.is_none() || ratio == Indexer::BLOCK);
            }
            None => assert!(blocks.is_none() || attention.window.is_none()),
        }
        let compressed = compressed.map(|(entries, ratio)| Compressed {
            entries,
            ratio,
            cache: next(&mut self.pooled_caches),
        });
        let cache = next(&mut self.kv_caches);
        self.attend(queries, [Some(keys), None, blocks], compressed, attention, cache)
    }

    /// The last attention so far that passes a test.
    pub fn last_attention(&self, test: impl Fn(&Attention) -> bool) -> Option<AttentionOp> {
        self.ops.iter().rev().find_map(|op| match op {
            Op::Attention(op) if test(&op.attention) => Some(*op),
            _ => None,
        })
    }

    /// Attends to the KV cache of an `earlier` layer, with its parameters, and appends nothing.
    pub fn attend_again(&mut self, queries: Value, earlier: AttentionOp) -> Value {
        assert_eq!(queries.width, earlier.queries.width);
        self.attend(queries, [None; 3], None, earlier.attention, earlier.cache)
    }

    fn attend(
        &mut self,
        queries: Value,
        [keys, values, blocks]: [Option<Value>; 3],
        compressed: Option<Compressed>,
        attention: Attention,
        cache: usize,
    ) -> Value {
        self.push(attention.heads * attention.value_size(), |out| {
            Op::Attention(AttentionOp {
                queries,
                keys,
                values,
                blocks,
                compressed,
                attention,
                cache,
                out,
            })
        })
    }

    pub fn indexer(
        &mut self,
        [queries, key]: [Value; 2],
        weights: Option<Value>,
        indexer: Indexer,
    ) -> Value {
        assert!(weights.is_none_or(|weights| weights.width == indexer.heads));
        assert!(key.width == indexer.head_size && queries.width == indexer.heads * key.width);
        let (cache, state) = (next(&mut self.pooled_caches), next(&mut self.recurrent_states));
        self.push(indexer.top_blocks + 1, |out| {
            Op::Indexer(IndexerOp { queries, key, weights, indexer, cache, state, out })
        })
    }

    pub fn delta_net(&mut self, inputs: [Value; 4], net: DeltaNet) -> Value {
        assert_eq!(inputs.map(|value| value.width), net.input_widths());
        let (state, width) = (next(&mut self.recurrent_states), net.value_heads * net.head_size);
        self.push(width, |out| Op::DeltaNet(DeltaNetOp { inputs, net, state, out }))
    }

    pub fn scan(&mut self, inputs: [Value; 5], scan: Scan) -> Value {
        assert_eq!(inputs.map(|value| value.width), scan.input_widths());
        let state = next(&mut self.recurrent_states);
        self.push(inputs[2].width, |out| Op::Scan(ScanOp { inputs, scan, state, out }))
    }

    pub fn compress(&mut self, [values, gates]: [Value; 2], compressor: Compressor) -> Value {
        assert!(values.width == gates.width && values.width.is_multiple_of(compressor.series));
        let (state, width) = (next(&mut self.recurrent_states), values.width / compressor.series);
        self.push(width, |out| Op::Compress(Compress { values, gates, compressor, state, out }))
    }

    pub fn convolution(
        &mut self,
        x: Value,
        (taps, biases): (Vector, Option<Vector>),
        dilation: usize,
    ) -> Value {
        let state = next(&mut self.recurrent_states);
        self.push(x.width, |out| {
            Op::Convolution(Convolution { x, taps, biases, dilation, state, out })
        })
    }

    pub fn route(
        &mut self,
        logits: Value,
        counts: Option<Value>,
        used: usize,
        router: Router,
    ) -> Routing {
        assert!(counts.is_none_or(|counts| counts.width == logits.width));
        assert!((1..=logits.width).contains(&used));
        let out = Routing { ids: self.ids.fresh(used), weights: self.ids.fresh(used) };
        self.ops.push(Op::Route(Route { logits, counts, router, out }));
        out
    }

    pub fn experts(
        &mut self,
        x: Value,
        routing: Routing,
        (weights, activation): (ExpertWeights, Activation),
        shared: Option<Value>,
    ) -> Value {
        let width = weights.down.first.rows;
        assert_eq!(x.width, weights.gate.first.columns);
        assert!(shared.is_none_or(|shared| shared.width == width));
        let moe = Moe { weights, used: routing.ids.width, activation };
        self.push(width, |out| Op::Experts(Experts { x, routing, moe, shared, out }))
    }

    /// Starts the head: the operations that turn `hidden`, and no other value, into logits.
    pub fn start_head(&mut self, hidden: Value) {
        self.head = Some((self.ops.len(), hidden));
    }

    pub fn finish(self, logits: Value) -> Program {
        let (head_start, hidden) = self.head.expect("a program ends with a head");
        Program::new(self.ops, self.ids, (head_start, hidden), logits, self.ngram_hash)
    }
}

/// Returns a counter, and advances it.
fn next(counter: &mut usize) -> usize {
    std::mem::replace(counter, *counter + 1)
}
