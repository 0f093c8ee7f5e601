//! A finished list of operations, and what can be read off it.

use std::ops::Range;

use nibmul_kernels::Activation;

use super::attention::{Attention, AttentionOp, Indexer};
use super::moe::Moe;
use super::ngrams::NgramHash;
use super::ops::{Embed, Linear, Lookup, Norm, Op};
use super::rope::Rope;
use super::value::{Value, ValueIds};

/// A forward pass. It serves prefill and decode, on any device.
pub struct Program {
    ops: Vec<Op>,
    ids: ValueIds,
    /// For each value, the operation that writes it, and those that read it.
    writers: Vec<usize>,
    readers: Vec<Vec<usize>>,
    /// These operations run on every token of a batch. They end with the last that needs to.
    pub all_tokens: Range<usize>,
    /// These run only on the *outputs*: the tokens whose logits may be asked for.
    pub outputs_only: Range<usize>,
    /// These run on a few outputs at a time, because logits are wide.
    pub head: Range<usize>,
    /// The last hidden state, which is the head's input.
    pub hidden: Value,
    pub logits: Value,
    pub ngram_hash: Option<NgramHash>,
}

impl Program {
    pub(super) fn new(
        ops: Vec<Op>,
        ids: ValueIds,
        (head_start, hidden): (usize, Value),
        logits: Value,
        ngram_hash: Option<NgramHash>,
    ) -> Self {
        let (mut writers, mut readers) = (vec![0; ids.0], vec![Vec::new(); ids.0]);
        for (index, op) in ops.iter().enumerate() {
            op.outputs().iter().for_each(|value| writers[value.id] = index);
            op.inputs().iter().for_each(|value| readers[value.id].push(index));
        }
        let in_head = |value: &Value| writers[value.id] >= head_start;
        let stands_alone = |op: &Op| {
            let sees_positions = op.needs_all_tokens() || op.reads_positions();
            !sees_positions && op.inputs().iter().all(|value| *value == hidden || in_head(value))
        };
        assert!(in_head(&logits) && ops[head_start..].iter().all(stands_alone), "a wrong head");

        let cut = 1 + ops.iter().rposition(Op::needs_all_tokens).unwrap_or(0);
        let (all_tokens, outputs_only, head) = (0..cut, cut..head_start, head_start..ops.len());
        Self {
            ops,
            ids,
            writers,
            readers,
            all_tokens,
            outputs_only,
            head,
            hidden,
            logits,
            ngram_hash,
        }
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// For a device that needs temporary values besides the program's own.
    pub fn unused_ids(&self) -> ValueIds {
        self.ids.clone()
    }

    /// The index of the operation that writes `value`.
    pub fn writer(&self, value: Value) -> usize {
        self.writers[value.id]
    }

    /// The operations that read `value`, once for each of their inputs that it is.
    pub fn readers(&self, value: Value) -> impl ExactSizeIterator<Item = &Op> {
        self.readers[value.id].iter().map(|&index| &self.ops[index])
    }

    /// Whether `value` is the hidden state or the logits, which outlive the operations.
    pub fn is_result(&self, value: Value) -> bool {
        value == self.hidden || value == self.logits
    }

    /// Whether only one operation needs `value`, so that fusing with that one need not store it.
    pub fn is_read_once(&self, value: Value) -> bool {
        self.readers(value).len() == 1 && !self.is_result(value)
    }

    /// If `ops` start with two products of one input, and a `Gate` that alone reads both: the gate's
    /// product, the other, the activation and the result.
    pub fn glu(&self, ops: &[Op]) -> Option<(Linear, Linear, Activation, Value)> {
        let &[Op::Linear(a), Op::Linear(b), Op::Gate { activation, gate, x, out }, ..] = ops else {
            return None;
        };
        let is_glu =
            a.x == b.x && [a, b].iter().all(|it| it.groups() == 1) && (gate, x) == (a.out, b.out);
        (is_glu && self.is_read_once(gate) && self.is_read_once(x))
            .then_some((a, b, activation, out))
    }

    pub fn embed(&self) -> &Embed {
        let Op::Embed(embed) = &self.ops[0] else {
            unreachable!("the first operation has no earlier value to read")
        };
        embed
    }

    /// The value that comes with the batch, if there is one.
    pub fn input(&self) -> Option<Value> {
        if let Op::Input { out } = self.ops[1] { Some(out) } else { None }
    }

    /// The norm of the hidden state, unless that is several streams or is normed already.
    pub fn final_norm(&self) -> Option<Norm> {
        let Op::RmsNorm { x, norm, groups: 1, .. } = self.ops[self.head.start] else { return None };
        (x.width == self.embed().out.width).then_some(norm)
    }

    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        self.ops.iter().filter_map(|op| if let Op::Lookup(op) = op { Some(op) } else { None })
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.ops.iter().filter_map(|op| if let Op::Linear(op) = op { Some(op) } else { None })
    }

    /// The matrices whose products choose experts.
    pub fn routers(&self) -> impl Iterator<Item = &Linear> {
        let routes = |op: &Op| matches!(op, Op::Route(_));
        self.linears().filter(move |linear| self.readers(linear.out).any(routes))
    }

    pub fn attention_ops(&self) -> impl Iterator<Item = &AttentionOp> {
        self.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op) } else { None })
    }

    /// One for each KV cache, in order.
    pub fn kv_caches(&self) -> impl Iterator<Item = &Attention> {
        self.attention_ops().filter(|op| op.keys.is_some()).map(|op| &op.attention)
    }

    /// Whether an operation needs their positions when only the outputs are left.
    pub fn outputs_need_positions(&self) -> bool {
        self.ops[self.outputs_only.clone()].iter().any(Op::reads_positions)
    }

    /// For each cache of pooled keys in order, the positions that a key stands for, and its size.
    pub fn pooled_caches(&self) -> impl Iterator<Item = (usize, usize)> {
        self.ops.iter().filter_map(|op| match op {
            Op::Indexer(op) => Some((Indexer::BLOCK, op.key.width)),
            Op::Attention(op) => op.compressed.map(|it| (it.ratio, it.entries.width)),
            _ => None,
        })
    }

    pub fn indexers(&self) -> impl Iterator<Item = &Indexer> {
        self.ops.iter().filter_map(|op| match op {
            Op::Indexer(op) => Some(&op.indexer),
            _ => None,
        })
    }

    /// The operation of each recurrent state, in order.
    pub fn recurrent_ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(|op| op.is_recurrent())
    }

    pub fn moes(&self) -> impl Iterator<Item = &Moe> {
        self.ops.iter().filter_map(|op| match op {
            Op::Experts(op) => Some(&op.moe),
            _ => None,
        })
    }

    /// The largest `size` of any mixture of experts, or 0 for a dense model.
    pub fn largest_moe(&self, size: impl Fn(&Moe) -> usize) -> usize {
        self.moes().map(size).max().unwrap_or(0)
    }

    /// The width of the widest value that is multiplied by a matrix.
    pub fn widest_matmul_input(&self) -> usize {
        let dense = self.linears().map(|linear| linear.x.width);
        dense.fold(self.largest_moe(|moe| moe.weights.gate.first.columns), usize::max)
    }

    /// Each kind of RoPE that some layer uses, once.
    pub fn ropes(&self) -> Vec<Rope> {
        let mut ropes = Vec::new();
        let of_indexers = self.indexers().flat_map(|indexer| [indexer.rope, indexer.key_rope()]);
        let alone = |op: &Op| if let Op::Rotate { rope, .. } = *op { Some(rope) } else { None };
        let of_attention = self.kv_caches().map(|attention| attention.rope);
        for rope in of_attention.chain(of_indexers).chain(self.ops.iter().map(alone)).flatten() {
            if !ropes.contains(&rope) {
                ropes.push(rope);
            }
        }
        ropes
    }

    /// The fewest positions that a layer with a sliding window sees.
    pub fn smallest_window(&self) -> Option<usize> {
        self.kv_caches().filter_map(|attention| attention.window).min()
    }
}
