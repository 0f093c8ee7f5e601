//! nibmul's kernels for NVIDIA GPUs, and the host code that launches them.
//!
//! The kernels are the PTX in `ptx/`, built from `kernels/`. The driver is loaded when a [`Gpu`] is
//! first opened, so building needs no toolkit. An operation checks its lengths, and panics if they
//! disagree; it then only records its launches, which run when a result is next needed.
//!
//! No safe call reaches memory outside the regions that it was given. The host checks each region's
//! owner and length, and kernels bound the indices that they read from the GPU's memory.
//!
//! This crate serves `nibmul` alone, and its interface may change in any release.

mod attention;
mod bandwidth;
mod context;
mod delta;
mod driver;
mod error;
mod experts;
mod gpu;
mod grids;
mod groups;
mod indexer;
mod launch;
mod link;
mod matrix;
mod modules;
mod multiply;
mod operands;
mod pinned;
mod region;
mod rows;
mod scan;
mod scratch;
mod spans;
mod streams;
mod trial;
mod variants;

/// The kernels' arguments. `build.rs` writes these from their definitions in `kernels/`.
mod raw {
    include!(concat!(env!("OUT_DIR"), "/arguments.rs"));
}

pub use attention::{Attention, AttentionInputs, Compressed, Heads, KvShape};
pub use context::{Info, probe};
pub use delta::{Convolution, DeltaNet, DeltaShape};
pub use error::{Error, Result};
pub use experts::{Balance, ExpertSlots, Gating, HostOutputs, Route, Routing, SharedExpert};
pub use gpu::Gpu;
pub use groups::Columns;
pub use indexer::{Compressor, IndexShape, Indexer};
pub use link::Link;
pub use matrix::Matrix;
pub use multiply::{MOST_PRODUCTS, Product};
pub use operands::{Effect, Source};
pub use pinned::Pinned;
pub use region::{GpuArena, Region};
pub use scan::{Scan, ScanRule};
pub use scratch::{Scratch, ScratchSizes};
pub use spans::Span;
pub use streams::Sinkhorn;
pub use trial::{Sight, Trial, scalar_product};
pub use variants::{Variant, Variants};
