//! The self-test of the kernels that a model needs, which a GPU must pass before it is used.

use std::sync::{Mutex, PoisonError};

use nibmul_cuda::{Gpu, Result, Sight, Trial};
use nibmul_kernels::CacheType;

use super::CudaProgram;
use crate::program::{Attention, AttentionOp, Op};

/// The trials that each GPU has passed. A server plans and loads many times.
static PASSED: Mutex<Vec<(usize, Trial)>> = Mutex::new(Vec::new());

fn attention_trial(op: &AttentionOp, wanted: CacheType) -> Trial {
    let sight = match (op.compressed, op.blocks) {
        (Some(_), _) => Sight::Compressed,
        (None, Some(_)) => Sight::Sparse,
        (None, None) => Sight::All,
    };
    let Attention { head_size: size, latent, .. } = op.attention;
    Trial::Attention { size, latent, cache_type: op.attention.cache_type(wanted), sight }
}

fn trials_of(op: &Op, cache_type: CacheType) -> Vec<Trial> {
    vec![match op {
        Op::Embed(_) | Op::Lookup(_) | Op::Input { .. } => return vec![],
        Op::RmsNorm { .. }
        | Op::Scale { .. }
        | Op::Add { .. }
        | Op::Gate { .. }
        | Op::GateTokens { .. }
        | Op::Route(_) => Trial::Rows,
        Op::Linear(linear) if linear.groups() == 1 => Trial::Products(linear.matrix.extent.format),
        // A stack of matrices runs as experts.
        Op::Linear(stack) => Trial::Experts(stack.matrix.extent.format),
        Op::Experts(experts) => {
            return experts.moe.weights.expert(0).map(|it| Trial::Experts(it.format)).into();
        }
        Op::LayerNorm { .. }
        | Op::ScaleBy { .. }
        | Op::SoftCap { .. }
        | Op::Concat(_)
        | Op::Rotate { .. } => Trial::Columns,
        Op::Mean { .. }
        | Op::Inject(_)
        | Op::Similarity { .. }
        | Op::StreamWeights(_)
        | Op::Remix(_) => Trial::Streams,
        Op::Attention(op) => attention_trial(op, cache_type),
        Op::Indexer(_) => Trial::Indexer,
        Op::Compress(_) => Trial::Compressor,
        Op::DeltaNet(op) => Trial::DeltaNet(op.net.head_size),
        Op::Convolution(_) => Trial::Convolution,
        Op::Scan(op) => Trial::Scan(op.scan.key_size),
    }]
}

impl CudaProgram<'_> {
    fn untried(&self, index: usize, cache_type: CacheType) -> Vec<Trial> {
        let (passed, mut trials) = (PASSED.lock().unwrap_or_else(PoisonError::into_inner), vec![]);
        for trial in self.program.ops().iter().flat_map(|op| trials_of(op, cache_type)) {
            if !trials.contains(&trial) && !passed.contains(&(index, trial)) {
                trials.push(trial);
            }
        }
        trials
    }

    /// Whether GPU number `index` has passed this model's self-test already.
    pub fn has_passed(&self, index: usize, cache_type: CacheType) -> bool {
        self.untried(index, cache_type).is_empty()
    }

    /// Opens that GPU, unless it fails the self-test.
    pub fn open_tested(&self, index: usize, cache_type: CacheType) -> Result<Gpu> {
        let (mut gpu, trials) = (Gpu::open(index)?, self.untried(index, cache_type));
        gpu.run_trials(&trials)?;
        let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
        passed.extend(trials.into_iter().map(|trial| (index, trial)));
        Ok(gpu)
    }
}
