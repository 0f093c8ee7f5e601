//! What the GPU makes of a program. A launch costs as much as a small product, so it fuses a lot.

use std::ops::Range;

use nibmul_cuda::{Effect, MOST_PRODUCTS};

use crate::program::{
    Access, Experts, Linear, Moe, Norm, Op, Program, Route, Routing, Value, ValueIds,
};
use crate::weights::Dense;

pub enum Step {
    /// An operation that is never fused, or a routing that was not.
    Plain(Op),
    /// Products of one source. The same launch can `route` by one of them.
    Multiply { source: Source, products: Vec<Product>, route: Option<Route> },
    /// The plain form of a norm, a scale, a sum and a gate.
    Elementwise { source: Source, row_gates: Option<Value>, target: Target<()> },
    /// Runs each token's experts. `hidden` and `outputs` have a part for each expert that it uses.
    Experts { source: Source, routing: Routing, moe: Moe, hidden: Value, outputs: Value },
    /// Adds those outputs up, after any shared expert's output and its gate.
    Combine {
        routing: Routing,
        moe: Moe,
        outputs: Value,
        shared: Option<(Value, Option<Value>)>,
        target: Target<()>,
    },
}

/// A value as a kernel reads it. Kernels can apply a norm as they read, which is then never stored.
#[derive(Clone, Copy)]
pub struct Source {
    pub x: Value,
    pub norm: Option<Norm>,
}

/// Where a kernel's results go.
#[derive(Clone, Copy)]
pub struct Target<G> {
    pub effect: Effect<G>,
    /// The value that `out` must hold beforehand, for an effect that reads it.
    before: Option<Value>,
    pub out: Value,
}

pub struct Product {
    pub matrix: Dense,
    pub target: Target<Dense>,
}

impl Product {
    /// The gate, if there is one, and then the matrix.
    pub fn matrices(&self) -> impl Iterator<Item = &Dense> {
        let gate = if let Effect::Gate(gate, _) = &self.target.effect { Some(gate) } else { None };
        gate.into_iter().chain([&self.matrix])
    }
}

impl<G> Target<G> {
    fn store(factor: f32, out: Value) -> Self {
        Self { effect: Effect::Store(factor), before: None, out }
    }

    fn add_to(total: Value, scale: f32, out: Value) -> Self {
        Self { effect: Effect::Add(scale), before: Some(total), out }
    }

    fn note(&self, access: &mut Access) {
        match self.before {
            Some(before) => access.update = Some((before, self.out)),
            None => access.writes.push(self.out),
        }
    }
}

impl crate::program::Step for Step {
    fn access(&self) -> Access {
        let of = |reads, writes| Access { reads, writes, update: None };
        match *self {
            Self::Plain(op) => of(op.inputs(), op.outputs()),
            Self::Multiply { source, ref products, route } => {
                let routing = route.map_or(vec![], |route| Op::Route(route).outputs());
                let counts = route.and_then(|route| route.counts);
                let mut access = of([source.x].into_iter().chain(counts).collect(), routing);
                products.iter().for_each(|product| product.target.note(&mut access));
                access
            }
            Self::Elementwise { source, row_gates, target } => {
                let mut access = of([source.x].into_iter().chain(row_gates).collect(), vec![]);
                target.note(&mut access);
                access
            }
            Self::Experts { source, routing, hidden, outputs, .. } => {
                of(vec![source.x, routing.ids], vec![hidden, outputs])
            }
            Self::Combine { routing, outputs, shared, target, .. } => {
                let mut access = of(vec![routing.ids, routing.weights, outputs], vec![]);
                if let Some((shared, gate)) = shared {
                    access.reads.extend([shared].into_iter().chain(gate));
                }
                target.note(&mut access);
                access
            }
        }
    }
}

/// Turns operations into steps, for [`Schedule::new`](crate::program::Schedule::new).
pub struct Lowering<'a> {
    program: &'a Program,
    fuses: bool,
    temporaries: ValueIds,
}

impl<'a> Lowering<'a> {
    pub fn new(program: &'a Program, fuses: bool) -> Self {
        Self { program, fuses, temporaries: program.unused_ids() }
    }

    /// Appends the steps for the first one or more of some operations, and returns how many.
    pub fn lower(&mut self, indices: Range<usize>, steps: &mut Vec<Step>) -> usize {
        let ops = &self.program.ops()[indices];
        let ops = if self.fuses { ops } else { &ops[..1] };
        let elementwise =
            |source, row_gates, target| Step::Elementwise { source, row_gates, target };
        let step = match *ops {
            [Op::Linear(first), ..] if first.groups() == 1 => {
                return self.multiply(first.x, ops, steps);
            }
            [Op::GateTokens { gate, x, out }, Op::Experts(experts), ..]
                if experts.shared == Some(out) && self.program.is_read_once(out) =>
            {
                return 1 + self.experts(experts, Some((x, Some(gate))), &ops[2..], steps);
            }
            [Op::Experts(experts), ..] => {
                let shared = experts.shared.map(|shared| (shared, None));
                return self.experts(experts, shared, &ops[1..], steps);
            }
            [Op::RmsNorm { out, groups: 1, .. }, ..] if self.is_normed_by_readers(out) => return 1,
            [Op::RmsNorm { x, norm, groups: 1, out }, ..] => {
                elementwise(Source { x, norm: Some(norm) }, None, Target::store(1.0, out))
            }
            [Op::Scale { x, factor, out }, ..] => {
                elementwise(self.source(x), None, Target::store(factor, out))
            }
            [Op::Add { x, y, scale, out }, ..] => {
                elementwise(self.source(y), None, Target::add_to(x, scale, out))
            }
            [Op::Gate { activation, gate, x, out }, ..] => {
                let target =
                    Target { effect: Effect::Gate((), activation), before: Some(gate), out };
                elementwise(self.source(x), None, target)
            }
            [Op::GateTokens { gate, x, out }, ..] => {
                elementwise(self.source(x), Some(gate), Target::store(1.0, out))
            }
            [op, ..] => Step::Plain(op),
            [] => unreachable!("a schedule asks only while operations are left"),
        };
        steps.push(step);
        1
    }

    /// Whether everything that reads the output of a norm takes it as a [`Source`].
    fn is_normed_by_readers(&self, normed: Value) -> bool {
        let takes_source = |op: &Op| match op {
            Op::Linear(linear) => linear.groups() == 1,
            Op::Experts(experts) => experts.shared != Some(normed),
            Op::Add { x, .. } => *x != normed,
            _ => false,
        };
        self.fuses
            && !self.program.is_result(normed)
            && self.program.readers(normed).all(takes_source)
    }

    fn source(&self, value: Value) -> Source {
        match self.program.ops()[self.program.writer(value)] {
            Op::RmsNorm { x, norm, groups: 1, .. } if self.is_normed_by_readers(value) => {
                Source { x, norm: Some(norm) }
            }
            _ => Source { x: value, norm: None },
        }
    }

    /// The target of a kernel that computes `value`, and how many of the `next` operations it does too.
    fn target<G>(&self, value: Value, next: &[Op], may_add: bool) -> (Target<G>, usize) {
        match *next {
            _ if !self.program.is_read_once(value) => (Target::store(1.0, value), 0),
            [Op::Scale { x, factor, out }, ..] if x == value => (Target::store(factor, out), 1),
            [Op::Add { x, y, scale, out }, ..] if y == value && may_add => {
                (Target::add_to(x, scale, out), 1)
            }
            _ => (Target::store(1.0, value), 0),
        }
    }

    /// Takes the leading products of `x`, and a routing by one of them.
    fn multiply(&self, x: Value, ops: &[Op], steps: &mut Vec<Step>) -> usize {
        let (mut products, mut route, mut taken) = (Vec::<Product>::new(), None, 0);
        // The other products of a launch must not see a total that is being added to.
        while products.first().is_none_or(|first| first.target.before.is_none()) {
            let rest = &ops[taken..];
            let is_product = |value| products.iter().any(|product| product.target.out == value);
            match *rest {
                [Op::Linear(linear), ..]
                    if linear.x == x && linear.groups() == 1 && products.len() < MOST_PRODUCTS =>
                {
                    let (product, count) = self.product(linear, rest, products.is_empty());
                    products.push(product);
                    taken += count;
                }
                [Op::Route(next), ..] if route.is_none() && is_product(next.logits) => {
                    route = Some(next);
                    taken += 1;
                }
                _ => break,
            }
        }
        steps.push(Step::Multiply { source: self.source(x), products, route });
        taken
    }

    /// The product that `ops` start with, and how many of them it does.
    fn product(&self, first: Linear, ops: &[Op], may_add: bool) -> (Product, usize) {
        if let Some((gate, up, activation, out)) = self.program.glu(ops) {
            let target =
                Target { effect: Effect::Gate(gate.matrix, activation), before: None, out };
            return (Product { matrix: up.matrix, target }, 3);
        }
        let (target, fused) = self.target(first.out, &ops[1..], may_add);
        (Product { matrix: first.matrix, target }, 1 + fused)
    }

    fn experts(
        &mut self,
        Experts { x, routing, moe, out, .. }: Experts,
        shared: Option<(Value, Option<Value>)>,
        next: &[Op],
        steps: &mut Vec<Step>,
    ) -> usize {
        let down = moe.weights.down.first;
        let [hidden, outputs] =
            [down.columns, down.rows].map(|n| self.temporaries.fresh(moe.used * n));
        let (target, fused) = self.target(out, next, true);
        steps.push(Step::Experts { source: self.source(x), routing, moe, hidden, outputs });
        steps.push(Step::Combine { routing, moe, outputs, shared, target });
        1 + fused
    }
}
