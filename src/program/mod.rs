//! A forward pass as a list of coarse operations with named inputs and outputs.
//!
//! An architecture records the list once, when the model is opened. The scratch memory, the KV
//! cache, the order of weight streaming and the memory plan are all derived from it, and each
//! device turns it into a [`Schedule`] of its own.

mod builder;
mod list;
mod ops;
mod rope;
mod schedule;

pub use builder::ProgramBuilder;
pub use list::Program;
pub use ops::{
    Attention, AttentionOp, DeltaNet, DeltaNetOp, Embed, Experts, Gating, Linear, Moe, Norm, Op,
    QkNorm, Route, Routing, Value, ValueIds,
};
pub use rope::{Rope, RopeTables, Yarn};
pub use schedule::{Access, Layout, Schedule, Scheduled, Step};
