//! What the CPU makes of a program: which neighbours it fuses, and when it asks for experts.

use std::collections::BTreeMap;
use std::ops::Range;

use nibmul_kernels::Activation;

use super::matmul::MOST_MATRICES;
use crate::program::{
    Access, Convolution, DeltaNetOp, Experts, Inject, Linear, Moe, Norm, Op, Program, Route,
    Router, Value, ValueIds,
};
use crate::weights::Dense;

pub enum Step {
    /// An operation that needs nothing more than its inputs and outputs.
    Plain(Op),
    /// Products of one input, which is quantized once. All threads meet once, at the end.
    Linears(Vec<Linear>),
    /// Two products and the `Gate` after them, which meets them while they are still in the cache.
    Glu {
        gate: Linear,
        up: Linear,
        activation: Activation,
        out: Value,
    },
    /// The convolution works in place of the first input.
    DeltaNet {
        op: DeltaNetOp,
        convolved: Value,
    },
    Request(Request),
    Prefetch(Prefetch),
}

impl Step {
    /// Its operation, if that has a recurrent state.
    pub fn recurrent_op(&self) -> Option<Op> {
        match *self {
            Self::DeltaNet { op, .. } => Some(Op::DeltaNet(op)),
            Self::Plain(ref op) if op.is_recurrent() => Some(*op),
            _ => None,
        }
    }
}

/// Tells the expert cache what an `Experts` operation will need, as soon as that is known.
pub struct Request {
    pub ids: Value,
    pub moe: Moe,
    /// Whether the experts will run on the outputs only, although this step sees all tokens.
    pub outputs_only: bool,
    /// Whether other matrices are multiplied first, which takes long enough to read some experts.
    pub starts_reads: bool,
}

/// Runs the next layer's router early, on the residual as it is now. A layer changes the residual
/// only a little, so the answer is a good forecast of what to read while this layer computes.
pub struct Prefetch {
    pub residual: Value,
    pub norm: Option<Norm>,
    /// Its input and output are temporary values.
    pub logits: Linear,
    pub router: Router,
    pub moe: Moe,
    pub outputs_only: bool,
}

impl crate::program::Step for Step {
    fn access(&self) -> Access {
        let access = |reads, writes, update| Access { reads, writes, update };
        match self {
            &Self::Plain(op) => match op {
                Op::Scale { x, out, .. }
                | Op::ScaleBy { x, out, .. }
                | Op::SoftCap { x, out, .. }
                | Op::Rotate { x, out, .. }
                | Op::Convolution(Convolution { x, out, .. }) => {
                    access(vec![], vec![], Some((x, out)))
                }
                Op::Inject(Inject { total: Some(total), gates, y, out, .. }) => {
                    access(vec![gates, y], vec![], Some((total, out)))
                }
                Op::Add { x, y: other, out, .. }
                | Op::Gate { x, gate: other, out, .. }
                | Op::GateTokens { x, gate: other, out } => {
                    access(vec![other], vec![], Some((x, out)))
                }
                Op::Experts(Experts { x, routing, shared: Some(shared), out, .. }) => {
                    access(vec![x, routing.weights], vec![], Some((shared, out)))
                }
                _ => access(op.inputs(), op.outputs(), None),
            },
            Self::Linears(linears) => {
                access(vec![linears[0].x], linears.iter().map(|linear| linear.out).collect(), None)
            }
            Self::Glu { gate, out, .. } => access(vec![gate.x], vec![gate.out, *out], None),
            Self::DeltaNet { op, convolved } => {
                access(op.inputs[1..].into(), vec![op.out], Some((op.inputs[0], *convolved)))
            }
            Self::Request(request) => access(vec![request.ids], vec![], None),
            Self::Prefetch(Prefetch { residual, logits, .. }) => {
                access(vec![*residual], vec![logits.x, logits.out], None)
            }
        }
    }
}

/// Turns operations into steps, for [`Schedule::new`](crate::program::Schedule::new).
pub struct Lowering<'a> {
    program: &'a Program,
    fuses: bool,
    temporaries: ValueIds,
    /// The requests and prefetches, by the index of the operation that they follow.
    after: BTreeMap<usize, Vec<Step>>,
}

impl<'a> Lowering<'a> {
    pub fn new(program: &'a Program, fuses: bool) -> Self {
        let mut lowering =
            Self { program, fuses, temporaries: program.unused_ids(), after: BTreeMap::new() };
        lowering.place_reads_of_experts();
        lowering
    }

    /// Appends the steps for the first one or more of some operations, and returns how many.
    pub fn lower(&mut self, indices: Range<usize>, steps: &mut Vec<Step>) -> usize {
        let ops = &self.program.ops()[indices.clone()];
        let (step, taken) = match ops[0] {
            Op::Linear(first) => self.products(first, if self.fuses { ops } else { &ops[..1] }),
            Op::DeltaNet(op) => {
                (Step::DeltaNet { op, convolved: self.temporaries.fresh(op.net.channels()) }, 1)
            }
            op => (Step::Plain(op), 1),
        };
        steps.push(step);
        steps.extend(indices.take(taken).filter_map(|index| self.after.remove(&index)).flatten());
        taken
    }

    fn products(&self, first: Linear, ops: &[Op]) -> (Step, usize) {
        if let Some((gate, up, activation, out)) = self.program.glu(ops) {
            return (Step::Glu { gate, up, activation, out }, 3);
        }
        let shares_input = |index: usize| match ops.get(index)? {
            Op::Linear(linear) if linear.x == first.x && linear.groups() == first.groups() => {
                self.program.glu(&ops[index..]).is_none().then_some(*linear)
            }
            _ => None,
        };
        let linears: Vec<_> = (0..MOST_MATRICES).map_while(shares_input).collect();
        let taken = linears.len();
        (Step::Linears(linears), taken)
    }

    /// The cache serves one layer at a time, so a request follows its router and the last experts.
    fn place_reads_of_experts(&mut self) {
        let (program, ops) = (self.program, self.program.ops());
        // The last experts, and the point at which they lacked nothing but their weights.
        let (mut last, mut last_ready) = (0, None);
        for (index, op) in ops.iter().enumerate() {
            let Op::Experts(experts) = op else { continue };
            let drops_rows_after =
                |at| program.all_tokens.contains(&at) && !program.all_tokens.contains(&index);
            if let Some(at) = last_ready.filter(|_| self.fuses && !program.head.contains(&index))
                && let Some(prefetch) = self.prefetch(experts, at, drops_rows_after(at))
            {
                self.after.entry(at).or_default().push(Step::Prefetch(prefetch));
            }
            let at = program.writer(experts.routing.ids).max(last);
            self.after.entry(at).or_default().push(Step::Request(Request {
                ids: experts.routing.ids,
                moe: experts.moe,
                outputs_only: drops_rows_after(at),
                starts_reads: ops[at + 1..index].iter().any(|op| matches!(op, Op::Linear(_))),
            }));
            (last, last_ready) = (index, Some(at.max(program.writer(experts.x))));
        }
    }

    /// A forecast of the choice of `experts`, from what is known after operation number `at`.
    fn prefetch(&mut self, experts: &Experts, at: usize, outputs_only: bool) -> Option<Prefetch> {
        let program = self.program;
        let source = |value| program.ops()[program.writer(value)];
        let Op::Route(Route { logits, router, counts: None, .. }) = source(experts.routing.ids)
        else {
            return None;
        };
        let Op::Linear(linear @ Linear { x, matrix, .. }) = source(logits) else { return None };
        if linear.groups() > 1 {
            return None;
        }
        let (mut residual, norm) = match source(x) {
            Op::RmsNorm { x, norm, groups: 1, .. } => (x, Some(norm)),
            _ => (x, None),
        };
        while program.writer(residual) > at {
            let (Op::Add { x, .. } | Op::ScaleBy { x, .. }) = source(residual) else { return None };
            residual = x;
        }
        let logits = self.temporary_linear(matrix);
        Some(Prefetch { residual, norm, logits, router, moe: experts.moe, outputs_only })
    }

    fn temporary_linear(&mut self, matrix: Dense) -> Linear {
        let [x, out] =
            [matrix.extent.columns, matrix.extent.rows].map(|n| self.temporaries.fresh(n));
        Linear { x, matrix, out }
    }
}
