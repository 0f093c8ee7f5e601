//! The self-test at load: each kind of kernel runs on a small known input, and the CPU checks its result.
//!
//! The driver compiles the PTX on the user's machine, so no test of ours has seen the code that runs there.

mod attention;
mod experts;
mod products;
mod recurrence;
mod rig;
mod rows;

use std::fmt;

use nibmul_kernels::{CacheType, Format};

use self::rig::Rig;
pub use self::rig::scalar_product;
use crate::{Gpu, KvShape, Result};

/// Kernels that are tried together, in every form that a batch of any size can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    Products(Format),
    /// Norms, gates and sums, alone and within products; copies; and greedy sampling.
    Rows,
    /// Routing, and the products and the sum of experts in this format.
    Experts(Format),
    /// The numbers are those of [`KvShape`].
    Attention {
        size: usize,
        latent: Option<usize>,
        cache_type: CacheType,
        sight: Sight,
    },
    Indexer,
    Compressor,
    /// With heads of this size.
    DeltaNet(usize),
    Convolution,
    /// With keys of this size.
    Scan(usize),
    /// LayerNorm, soft caps, and moving and rotating columns.
    Columns,
    /// Mixing residual streams.
    Streams,
}

/// The positions that attention sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    All,
    Sparse,
    Compressed,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Products(format) => write!(f, "products with {format}"),
            Self::Rows => f.write_str("norms, gates and sampling"),
            Self::Experts(format) => write!(f, "experts in {format}"),
            Self::Attention { size, .. } => write!(f, "attention with heads of {size}"),
            Self::Indexer => f.write_str("the indexer"),
            Self::Compressor => f.write_str("the compressor"),
            Self::DeltaNet(_) => f.write_str("the delta net"),
            Self::Convolution => f.write_str("the convolution"),
            Self::Scan(_) => f.write_str("the recurrent scan"),
            Self::Columns => f.write_str("operations on columns"),
            Self::Streams => f.write_str("the mixing of residual streams"),
        }
    }
}

impl Gpu {
    /// Fails at the first result that is not the CPU's. The 2 MiB or so that this takes are freed again.
    ///
    /// # Panics
    /// Panics if a trial has a shape that its operation would refuse.
    pub fn run_trials(&mut self, trials: &[Trial]) -> Result<()> {
        if trials.is_empty() {
            return Ok(());
        }
        // Small inputs then fill the GPU, and so take the kernels that large ones would.
        let multiprocessors = std::mem::replace(&mut self.info.multiprocessors, 1);
        let outcome = self.with_temporary_memory(|gpu| {
            let mut rig = Rig::new(gpu)?;
            trials.iter().try_for_each(|&trial| {
                rig.begin(trial);
                match trial {
                    Trial::Products(format) => rig.products(format),
                    Trial::Rows => rig.fused_rows().and_then(|()| rig.rows()),
                    Trial::Experts(format) => rig.experts(format),
                    Trial::Attention { size, latent, cache_type, sight } => rig
                        .attention(KvShape { size, latent, cache_type, ..attention::SHAPE }, sight),
                    Trial::Indexer => rig.indexer(),
                    Trial::Compressor => rig.compressor(),
                    Trial::DeltaNet(size) => rig.delta_net(size),
                    Trial::Convolution => rig.convolution(),
                    Trial::Scan(key_size) => rig.scan(key_size),
                    Trial::Columns => rig.columns(),
                    Trial::Streams => rig.streams(),
                }
            })
        });
        self.info.multiprocessors = multiprocessors;
        outcome
    }
}
