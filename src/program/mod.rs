//! A forward pass as a list of coarse operations with named inputs and outputs.
//!
//! An architecture records the list once, when the model is opened. The scratch memory, the KV
//! cache, the order of weight streaming and the memory plan are all derived from it, and each
//! device turns it into a [`Schedule`] of its own.

mod attention;
mod builder;
mod list;
mod moe;
mod ngrams;
mod ops;
mod recurrent;
mod rope;
mod schedule;
mod streams;
mod value;

pub use attention::{Attention, AttentionOp, Compressed, Indexer, IndexerOp, QkNorm, Temperature};
pub use builder::ProgramBuilder;
pub use list::Program;
pub use moe::{Balance, Experts, Gating, Moe, Route, Router, Routing};
pub use ngrams::NgramHash;
pub use ops::{Concat, Embed, Inject, Linear, Lookup, LookupKind, Norm, Op};
pub use recurrent::{
    Compress, Compressor, Convolution, DeltaNet, DeltaNetOp, Scan, ScanOp, ScanRule,
};
pub use rope::{Rope, RopeTables, Yarn};
pub use schedule::{Access, Layout, Schedule, Scheduled, Step};
pub use streams::{Remix, STREAMS, Sinkhorn, StreamWeights};
pub use value::{Columns, Value, ValueIds};
