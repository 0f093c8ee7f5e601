//! Launching `kernels/experts.cu`. A *choice* is one token's use of one expert.

use bytemuck::Zeroable;

use crate::launch::Shape;
use crate::raw;
use crate::region::Owner;
use crate::{Effect, Gpu, Region, Scratch};

/// The experts that some tokens chose.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub tokens: usize,
    pub experts: usize,
    pub used: usize,
    /// The experts' ids, by token and then by rank. Their weights lie in the same order.
    pub chosen: Region,
    pub weights: Region,
}

/// Top-k routing: the step from a router's logits to a [`Routing`].
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub logits: Region,
    pub gating: Gating,
    /// If there are any, experts compete by these, which also multiply their weights.
    pub counts: Option<Region>,
    /// Multiplies the logits first.
    pub logit_scale: f32,
    /// Without this, the largest logits win.
    pub balance: Option<Balance>,
    /// What the chosen experts' weights sum to.
    pub weight_sum: f32,
    pub out: Routing,
}

/// How logits become weights. The kernels number these in the same order.
#[derive(Clone, Copy, Debug)]
pub enum Gating {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Experts compete by their weight plus a `bias`, within the groups whose two best sum to the most.
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    pub bias: Region,
    pub groups: usize,
    pub groups_used: usize,
}

/// The output of an expert that every token uses.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub outputs: Region,
    /// For each token, the logit whose sigmoid multiplies its output.
    pub gates: Option<Region>,
}

/// The outputs of the choices that the host computed.
#[derive(Clone, Copy, Debug)]
pub struct HostOutputs {
    /// For each choice, its row of `outputs`, or -1 if the GPU computed it.
    pub rows: Region,
    pub outputs: Region,
}

/// Where one layer's experts are: in slots that follow one another.
#[derive(Clone, Copy, Debug)]
pub struct ExpertSlots {
    pub all: Region,
    pub slot_bytes: usize,
    /// Each expert's slot, or -1 to leave its choices alone. Without it, expert `e` is in slot `e`.
    pub slot_of: Option<Region>,
}

impl Routing {
    pub const MOST_EXPERTS: usize = 1024;
    pub const MOST_USED: usize = 32;
    pub const MOST_GROUPS: usize = 32;

    pub fn choices(&self) -> usize {
        self.tokens * self.used
    }

    pub(crate) fn chosen_address(&self, owner: Owner) -> u64 {
        owner.words(self.chosen, self.choices())
    }
}

impl Route {
    pub(crate) fn raw(&self, owner: Owner) -> raw::Route {
        let Routing { tokens, experts, used, weights, .. } = self.out;
        assert!(experts <= Routing::MOST_EXPERTS && used <= Routing::MOST_USED.min(experts));
        let (groups, groups_used) = self.balance.map_or((1, 1), |it| (it.groups, it.groups_used));
        assert!(groups <= Routing::MOST_GROUPS && experts.is_multiple_of(groups));
        raw::Route {
            bias: self.balance.map_or(0, |balance| owner.words(balance.bias, experts)),
            logit_scale: self.logit_scale,
            weight_sum: self.weight_sum,
            groups: groups as i32,
            groups_used: groups_used as i32,
            logits: owner.words(self.logits, tokens * experts),
            chosen: self.out.chosen_address(owner),
            weights: owner.words(weights, self.out.choices()),
            experts: experts as i32,
            used: used as i32,
            gating: self.gating as i32,
            counts: owner.words(self.counts, tokens * experts),
            unused: 0,
        }
    }
}

impl Gpu {
    pub fn route(&mut self, route: &Route) {
        let owner = self.owner;
        self.pending.push(Shape::new(c"route", [route.out.tokens, 1, 1], 128), &route.raw(owner));
    }

    /// Lists each expert's choices in the scratch.
    pub(crate) fn group(&mut self, scratch: &Scratch, routing: &Routing) {
        let owner = self.owner;
        let job = raw::Group {
            chosen: routing.chosen_address(owner),
            counts: owner.words(scratch.counts, routing.experts),
            picks: owner.words(scratch.picks, routing.experts * routing.tokens),
            tokens: routing.tokens as i32,
            used: routing.used as i32,
        };
        self.pending.push(Shape::new(c"group", [routing.experts, 1, 1], 32), &job);
    }

    /// Changes the slots of some experts in a `table`, which may first be `cleared` to all -1.
    pub fn set_slots(&mut self, table: Region, cleared: bool, changes: &[(usize, Option<usize>)]) {
        let (owner, len) = (self.owner, table.bytes / 4);
        let mut job = raw::SetSlots { table: owner.words(table, len), ..Zeroable::zeroed() };
        job.cleared = if cleared { len as i32 } else { 0 };
        for changes in changes.chunks(job.experts.len()) {
            for (at, &(expert, slot)) in changes.iter().enumerate() {
                assert!(expert < len);
                (job.experts[at], job.slots[at]) =
                    (expert as i32, slot.map_or(-1, |slot| slot as i32));
            }
            job.count = changes.len() as i32;
            self.pending.push(Shape::new(c"set_slots", [1; 3], 128), &job);
            job.cleared = 0;
        }
    }

    /// Applies `effect` to `out` with the sum of any `shared` expert and the weighted `outputs`,
    /// which have a row of `width` for each choice, unless it is `from_host`.
    pub fn combine(
        &mut self,
        routing: &Routing,
        (outputs, width): (Region, usize),
        from_host: Option<HostOutputs>,
        shared: Option<SharedExpert>,
        (effect, out): (Effect<()>, Region),
    ) {
        let owner = self.owner;
        let (tokens, (effect, scale)) = (routing.tokens, effect.raw());
        let shared_gates = shared.and_then(|shared| shared.gates);
        let job = raw::Combine {
            outputs: owner.words(outputs, routing.choices() * width),
            weights: owner.words(routing.weights, routing.choices()),
            host_rows: owner.words(from_host.map(|it| it.rows), routing.choices()),
            host_outputs: owner.words(from_host.map(|it| it.outputs), routing.choices() * width),
            shared: shared.map_or(0, |shared| owner.words(shared.outputs, tokens * width)),
            shared_gates: owner.words(shared_gates, tokens),
            out: owner.words(out, tokens * width),
            effect,
            scale,
            width: width as i32,
            used: routing.used as i32,
        };
        self.pending.push(Shape::new(c"combine", [tokens, width.div_ceil(128), 1], 128), &job);
    }
}
