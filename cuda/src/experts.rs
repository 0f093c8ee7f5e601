//! Launching `kernels/experts.cu`. A *choice* is one token's use of one expert.

use bytemuck::{Pod, Zeroable};

use crate::launch::Shape;
use crate::{Gpu, Region, Scratch};

/// Some tokens' choices.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub tokens: usize,
    pub experts: usize,
    pub used: usize,
    /// Whether logits become weights through a sigmoid, rather than a softmax.
    pub sigmoid: bool,
    pub logits: Region,
    /// By token, then rank.
    pub chosen: Region,
    pub weights: Region,
}

/// Where one layer's experts are: in slots that follow one another.
#[derive(Clone, Copy, Debug)]
pub struct Bank {
    pub slot_bytes: usize,
    /// Each expert's slot, or -1 to leave its choices alone. Without it, expert `e` is in slot `e`.
    pub slots: Option<Region>,
}

/// The kernels' `Route`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RawRoute {
    logits: u64,
    pub chosen: u64,
    weights: u64,
    experts: i32,
    used: i32,
    sigmoid_gating: i32,
    unused: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Group {
    chosen: u64,
    counts: u64,
    picks: u64,
    tokens: i32,
    used: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Combine {
    outputs: u64,
    weights: u64,
    shared: u64,
    shared_gates: u64,
    total: u64,
    scale: f32,
    width: i32,
    used: i32,
    unused: i32,
}

impl Routing {
    pub const MOST_EXPERTS: usize = 1024;
    pub const MOST_USED: usize = 32;

    pub fn choices(&self) -> usize {
        self.tokens * self.used
    }

    pub(crate) fn raw(&self) -> RawRoute {
        assert!(
            self.experts <= Self::MOST_EXPERTS && self.used <= Self::MOST_USED.min(self.experts)
        );
        RawRoute {
            logits: self.logits.holding_words(self.tokens * self.experts),
            chosen: self.chosen.holding_words(self.choices()),
            weights: self.weights.holding_words(self.choices()),
            experts: self.experts as i32,
            used: self.used as i32,
            sigmoid_gating: self.sigmoid.into(),
            unused: 0,
        }
    }
}

impl Gpu {
    pub(crate) fn route(&mut self, routing: &Routing) {
        self.pending.push(Shape::new(c"route", [routing.tokens, 1, 1], 128), &routing.raw());
    }

    /// Lists each expert's choices in the scratch.
    pub(crate) fn group(&mut self, scratch: &Scratch, routing: &Routing) {
        let job = Group {
            chosen: routing.raw().chosen,
            counts: scratch.counts.holding_words(routing.experts),
            picks: scratch.picks.holding_words(routing.experts * routing.tokens),
            tokens: routing.tokens as i32,
            used: routing.used as i32,
        };
        self.pending.push(Shape::new(c"group", [routing.experts, 1, 1], 32), &job);
    }

    /// `total += scale *` the weighted sum of `outputs`, which has a row of `width` for each choice.
    /// `shared` is one more row for each token, and the logit whose sigmoid weighs it.
    pub fn combine(
        &mut self,
        routing: &Routing,
        (outputs, width): (Region, usize),
        shared: Option<[Region; 2]>,
        (total, scale): (Region, f32),
    ) {
        let tokens = routing.tokens;
        let job = Combine {
            outputs: outputs.holding_words(routing.choices() * width),
            weights: routing.raw().weights,
            shared: shared.map_or(0, |[rows, _]| rows.holding_words(tokens * width)),
            shared_gates: shared.map_or(0, |[_, gates]| gates.holding_words(tokens)),
            total: total.holding_words(tokens * width),
            scale,
            width: width as i32,
            used: routing.used as i32,
            unused: 0,
        };
        self.pending.push(Shape::new(c"combine", [tokens, width.div_ceil(128), 1], 128), &job);
    }
}
