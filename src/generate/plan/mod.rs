//! The memory plan: where every byte will go, worked out from the header before anything is loaded.
//!
//! `account.rs` names the parts of a memory, and `fit.rs` shrinks a workload to a budget. With those,
//! `host.rs` and `gpu.rs` place the weights, and `auto.rs` chooses between them. Sizes come from a dry
//! run of the code that allocates.

mod account;
#[cfg(feature = "cuda")]
mod auto;
mod drafts;
mod fit;
#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod tiers;
mod workload;

use std::sync::Arc;

use nibmul_kernels::Kernels;

pub use self::account::Account;
use self::account::Part;
use self::host::Planner;
pub use self::workload::Workload;
use super::vocabulary::{BYTES_TO_ENCODE, Room, check_ids};
use super::{ModelSpec, Options, draft};
use crate::error::{Error, Result, fail};
use crate::model::MtpBlock;
use crate::setting::Setting;
use crate::size::MIB;
use crate::sys;
use crate::weights::Placement;

const DEFAULT_BATCH: usize = 512;
const PAGED_BATCH: usize = 4096;
/// Code, libraries, the main stack, the chat template, a prompt of ordinary size, and what a
/// download leaves in the allocator. Linux maps code in runs so large that nearly all of it becomes
/// resident, used or not, and unoptimised code is over twice the size.
pub(super) const PROGRAM_BYTES: u64 = if cfg!(debug_assertions) { 34 * MIB } else { 20 * MIB };
/// The part of that which a prompt may use while it is tokenized.
const TEXT_ROOM: u64 = 3 * MIB;
/// Tokenizing a prompt of ordinary text.
const TEXT_ROOM_PER_POSITION: u64 = 6 * BYTES_TO_ENCODE;

#[derive(Clone, Debug)]
pub struct Plan {
    pub kernels: Kernels,
    pub threads: usize,
    pub workload: Workload,
    /// The one asked for or, if the model does not fit without one, the one that we chose.
    pub budget: Option<u64>,
    /// The smallest budget that works with this context and these threads.
    pub minimum: u64,
    /// The host's memory. Under a budget, its total is within that.
    pub host: Account,
    /// Where the weights are on the host. With a GPU, these are only the ones that it lacks.
    pub placement: Placement,
    pub gpu: Option<GpuPlan>,
    /// The block that drafts, and whether the number of its drafts adapts.
    pub mtp: Option<(Arc<MtpBlock>, bool)>,
    /// Why a GPU that the user may have expected is not used.
    pub note: Option<String>,
    reserved: u64,
}

#[derive(Clone, Debug)]
pub struct GpuPlan {
    pub index: usize,
    /// `None` if it was planned without a driver.
    pub card: Option<Card>,
    /// What was asked for or what is free, whichever is less.
    pub budget: u64,
    pub minimum: u64,
    /// The host's minimum when the GPU has only that.
    pub host_minimum: u64,
    /// Whether it reaches into what is usually left to the desktop.
    pub takes_margin: bool,
    /// Whether it has every weight.
    pub is_whole: bool,
    #[cfg(feature = "cuda")]
    pub split: crate::device::cuda::Split,
    /// The experts that its cache holds, or `None` if it has them all.
    pub slots: Option<usize>,
    /// The bytes that the file has for the dense matrices that are on it.
    pub dense_bytes: u64,
    /// Whether the host holds the embeddings.
    pub keeps_table: bool,
    pub account: Account,
}

/// A GPU, as a benchmark's receipt describes it.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Card {
    pub name: String,
    /// The newest CUDA version that the driver supports.
    pub driver: String,
    pub capability: String,
    pub memory_bytes: u64,
    /// From the memory's clock and width.
    pub bytes_per_second: f64,
}

impl Plan {
    /// `longest_prompt`, if it is known, spares the memory of a batch that would never be full.
    pub fn new(spec: &ModelSpec, options: &Options, longest_prompt: Option<usize>) -> Result<Self> {
        Self::for_machine(spec, options, longest_prompt, sys::available_memory())
    }

    fn for_machine(
        spec: &ModelSpec,
        options: &Options,
        longest_prompt: Option<usize>,
        available: Option<u64>,
    ) -> Result<Self> {
        options.check()?;
        let context = options.context_for(&spec.model);
        if let Some(window) = spec.model.ignored_window.filter(|&window| context > window) {
            fail!(
                Unsupported,
                "nibmul does not implement attention.sliding_window for {}: use {} or less",
                spec.model.architecture,
                Setting::ContextOf(window)
            );
        }
        let useful =
            longest_prompt.map_or(context, |tokens| tokens.max(draft::MAX_BATCH).min(context));
        let sequences = options.sharing.sequences;
        let wanted = Workload {
            context,
            batch: options.batch.unwrap_or(DEFAULT_BATCH).min(useful).max(sequences),
            draft_rows: if options.draft { draft::MAX_BATCH } else { 0 },
            cache_type: options.kv_cache_type()?,
            splits_positions: true,
            sequences,
            snapshots: options.sharing.max_snapshots,
            recurrent: spec.model.program.recurrent_ops().next().is_some(),
        };
        let (kernels, threads) =
            (options.kernel_set()?, options.threads.unwrap_or_else(sys::cores));
        let paged_batch = options.batch.unwrap_or(PAGED_BATCH).min(useful);
        let planner =
            Planner { spec, options, available, kernels, threads, wanted, paged_batch, mtp: None };
        planner.with_drafts(planner.on_chosen_device())
    }

    /// The part of the host's budget that its account has no use for yet.
    fn unassigned_bytes(&self) -> Option<u64> {
        self.budget.map(|budget| budget - self.host.total())
    }

    /// `cpu`, or `cuda:N`.
    pub fn device_name(&self) -> String {
        self.gpu.as_ref().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.index))
    }

    /// The experts that the device's cache holds, or `None` if none is paged.
    pub fn cache_slots(&self) -> Option<usize> {
        self.gpu.as_ref().map_or(self.placement.slots(), |gpu| gpu.slots)
    }

    /// The part of the host's budget that the plan has no use for.
    pub fn spare_bytes(&self) -> u64 {
        self.budget.map_or(0, |budget| budget.saturating_sub(self.host.total()))
    }

    /// What requests may have of the memory above the minimum: much if no weight needs it, and
    /// little if it comes out of a cache. It is 0 without a budget.
    pub fn share_of_spare(&self) -> u64 {
        match self.budget.filter(|_| self.is_short_of_memory()) {
            Some(budget) => budget.saturating_sub(self.minimum) / 16,
            None => self.spare_bytes() / 4,
        }
    }

    /// Whether more of the host's memory would hold more of the weights.
    pub fn is_short_of_memory(&self) -> bool {
        self.placement.slots().is_some() || self.placement.streamed_bytes() > 0
    }

    /// Whether this runs about as fast as `modest`, a plan that asks less of the same memory. It may
    /// have a quarter less of an expert cache, but pages nothing that `modest` holds for good.
    pub fn keeps_pace_with(&self, modest: &Self) -> bool {
        let is_near = |mine: usize, theirs: usize| 4 * mine >= 3 * theirs;
        let keeps_experts =
            [Self::cache_slots, |plan: &Self| plan.placement.slots()].iter().all(|slots| {
                slots(self)
                    .is_none_or(|mine| slots(modest).is_some_and(|theirs| is_near(mine, theirs)))
            });
        let on_gpu = |plan: &Self| plan.gpu.as_ref().map(|gpu| gpu.dense_bytes);
        self.device_name() == modest.device_name()
            && self.budget.is_some() == modest.budget.is_some()
            && self.placement.streamed_bytes() <= modest.placement.streamed_bytes()
            && self.workload.snapshots >= modest.workload.snapshots
            && is_near(self.workload.batch, modest.workload.batch)
            && on_gpu(self) >= on_gpu(modest)
            && self.gpu.as_ref().is_none_or(|gpu| !gpu.takes_margin)
            && self.mtp.is_some() >= modest.mtp.is_some()
            && keeps_experts
    }

    /// The room for text once the model is loaded.
    pub fn room(&self) -> Option<Room> {
        let bytes = TEXT_ROOM + TEXT_ROOM_PER_POSITION * self.workload.context as u64;
        self.budget.map(|budget| Room { budget, bytes: bytes.saturating_add(self.reserved) })
    }

    /// The room for text before then, when nearly all of the budget is free.
    pub fn room_before_loading(&self, spec: &ModelSpec) -> Option<Room> {
        let taken = spec.idle_bytes() + self.host.bytes_of(Part::GpuDriver) - TEXT_ROOM;
        self.budget.map(|budget| Room { budget, bytes: budget - taken })
    }

    /// Refuses a prompt that cannot be run.
    pub fn check_prompt(&self, tokens: &[u32], vocabulary_len: usize) -> Result<()> {
        if tokens.len() > self.workload.context {
            return Err(Error::ContextExceeded {
                tokens: tokens.len(),
                context: self.workload.context,
            });
        }
        if tokens.is_empty() {
            fail!(InvalidInput, "the prompt is empty");
        }
        check_ids(tokens, vocabulary_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::{Gguf, Metadata, Strings, TensorInfo};

    /// The header of a one-layer model with 384 MiB of feed-forward weights.
    fn spec() -> ModelSpec {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", "llama");
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", "gpt-2");
        metadata.set("tokenizer.ggml.tokens", Strings::from_iter(["a", "b", "ab"]));
        metadata.set("tokenizer.ggml.merges", Strings::from_iter(["a b"]));
        metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5);
        let sizes = [
            ("block_count", 1),
            ("embedding_length", 2048),
            ("feed_forward_length", 16_384),
            ("attention.head_count", 16),
        ];
        sizes
            .into_iter()
            .for_each(|(key, size): (_, u32)| _ = metadata.set(format!("llama.{key}"), size));
        let rows = [
            ("token_embd", 3),
            ("output_norm", 1),
            ("blk.0.attn_norm", 1),
            ("blk.0.ffn_norm", 1),
            ("blk.0.attn_q", 2048),
            ("blk.0.attn_k", 2048),
            ("blk.0.attn_v", 2048),
            ("blk.0.attn_output", 2048),
            ("blk.0.ffn_gate", 16_384),
            ("blk.0.ffn_up", 16_384),
        ];
        let shapes = rows
            .map(|(name, rows)| (name, vec![2048, rows]))
            .into_iter()
            .chain([("blk.0.ffn_down", vec![16_384, 2048])]);
        let tensor = |(name, shape)| {
            TensorInfo::new(format!("{name}.weight"), shape, nibmul_kernels::Format::F32.into())
                .unwrap()
        };
        ModelSpec::new(Gguf {
            metadata,
            tensors: shapes.map(tensor).collect(),
            shards: vec!["model".into()],
        })
        .unwrap()
    }

    #[test]
    fn without_a_budget_only_a_model_that_does_not_fit_is_paged() {
        let spec = spec();
        let plan = |available| Plan::for_machine(&spec, &Options::default(), None, available);
        assert_eq!(plan(None).unwrap().budget, None);
        assert_eq!(plan(Some(4000 * MIB)).unwrap().budget, None);
        let paged = plan(Some(400 * MIB)).unwrap();
        assert!(paged.budget == Some(360 * MIB) && paged.placement.streamed_bytes() > 0);
        assert!(plan(Some(10 * MIB)).unwrap_err().to_string().contains("this machine has free"));
    }
}
