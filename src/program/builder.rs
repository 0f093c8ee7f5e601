//! Recording a program, one operation at a time.

use nibmul_kernels::Activation;

use super::list::Program;
use super::ops::{
    Attention, AttentionOp, DeltaNet, DeltaNetOp, Embed, Experts, Gating, Linear, Moe, Norm, Op,
    Route, Routing, Value, ValueIds,
};
use crate::weights::{Dense, ExpertWeights, Extent};

/// Each method appends one [`Op`], and returns what that writes.
///
/// A method panics if the widths disagree. That is a mistake in an architecture, and never in a
/// file: the tensors' shapes are checked before they get here.
#[derive(Default)]
pub struct ProgramBuilder {
    ops: Vec<Op>,
    ids: ValueIds,
    kv_caches: usize,
    recurrent_states: usize,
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

    pub fn rms_norm(&mut self, x: Value, norm: Norm) -> Value {
        self.push(x.width, |out| Op::RmsNorm { x, norm, out })
    }

    pub fn linear(&mut self, x: Value, matrix: Dense) -> Value {
        assert_eq!(x.width, matrix.extent.columns);
        self.push(matrix.extent.rows, |out| Op::Linear(Linear { x, matrix, out }))
    }

    /// A factor of 1 records nothing.
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        if factor == 1.0 { x } else { self.push(x.width, |out| Op::Scale { x, factor, out }) }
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

    pub fn attention(&mut self, qkv: [Value; 3], attention: Attention) -> Value {
        assert_eq!(qkv.map(|value| value.width), attention.qkv_widths());
        let (cache, width) = (self.kv_caches, attention.heads * attention.head_size);
        self.kv_caches += 1;
        self.push(width, |out| Op::Attention(AttentionOp { qkv, attention, cache, out }))
    }

    pub fn delta_net(&mut self, inputs: [Value; 4], net: DeltaNet) -> Value {
        assert_eq!(inputs.map(|value| value.width), net.input_widths());
        let (state, width) = (self.recurrent_states, net.value_heads * net.head_size);
        self.recurrent_states += 1;
        self.push(width, |out| Op::DeltaNet(DeltaNetOp { inputs, net, state, out }))
    }

    pub fn route(&mut self, logits: Value, used: usize, gating: Gating) -> Routing {
        assert!((1..=logits.width).contains(&used));
        let out = Routing { ids: self.ids.fresh(used), weights: self.ids.fresh(used) };
        self.ops.push(Op::Route(Route { logits, gating, out }));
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
        Program::new(self.ops, self.ids, head_start, hidden, logits)
    }
}
