//! Where every byte will go, worked out from the header before anything is loaded.

use nibmul_kernels::Kernels;

use super::fit::Weighing;
use super::options::Choice;
use super::vocabulary::{BYTES_TO_ENCODE, Room, check_ids};
use super::{Blueprint, Options, Sharing, draft, sample};
use crate::device::{Capacity, Cpu};
use crate::error::{Error, Result, fail};
use crate::size::MIB;
use crate::sys;
use crate::weights::{Placement, SizeClass, Weights};

const DEFAULT_BATCH: usize = 512;
/// Code, libraries, the main stack, the chat template, a prompt of ordinary size, and what a
/// download leaves in the allocator. Linux maps code in runs so large that nearly all of it becomes
/// resident, used or not, and unoptimised code is over twice the size.
pub(super) const PROGRAM_BYTES: u64 = if cfg!(debug_assertions) { 34 * MIB } else { 20 * MIB };
/// The part of that which a prompt may use while it is tokenized.
const TEXT_ROOM: u64 = 3 * MIB;
/// A sequence's history and answer, as tokens and as text.
const BYTES_PER_POSITION: u64 = 64;
/// Tokenizing a prompt of ordinary text.
const TEXT_ROOM_PER_POSITION: u64 = 6 * BYTES_TO_ENCODE;

#[derive(Clone, Debug)]
pub struct Plan {
    pub kernels: Kernels,
    pub threads: usize,
    pub context: usize,
    pub batch: usize,
    pub draft: bool,
    pub sequences: usize,
    /// For each sequence, to reuse prompts.
    pub snapshots: usize,
    /// The one asked for or, if the model does not fit without one, the one that we chose.
    pub budget: Option<u64>,
    /// The smallest budget that works with this context and these threads.
    pub minimum: u64,
    /// Of the weights on the host. With a GPU it is not used.
    pub placement: Placement,
    pub gpu: Option<GpuPlan>,
    /// Why a GPU that the user may have expected is not used.
    pub note: Option<String>,
    pub(super) reserved: u64,
    pub(super) server_bytes: u64,
    /// For NVIDIA's driver, if it is loaded.
    pub(super) driver_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct GpuPlan {
    pub index: usize,
    /// `None` if it was planned without a driver.
    pub card: Option<Card>,
    /// What was asked for or what is free, whichever is less.
    pub budget: u64,
    pub minimum: u64,
    /// Empty if every expert is resident.
    pub classes: Vec<SizeClass>,
    /// Whether the host holds the embeddings.
    pub keeps_table: bool,
    pub parts: Vec<(&'static str, u64)>,
    pub host_parts: Vec<(&'static str, u64)>,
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

impl GpuPlan {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.1).sum()
    }
}

impl Plan {
    /// `longest_prompt`, if it is known, spares the memory of a batch that would never be full.
    pub fn new(
        blueprint: &Blueprint,
        options: &Options,
        longest_prompt: Option<usize>,
    ) -> Result<Self> {
        Self::for_machine(blueprint, options, longest_prompt, sys::available_memory())
    }

    fn for_machine(
        blueprint: &Blueprint,
        options: &Options,
        longest_prompt: Option<usize>,
        available: Option<u64>,
    ) -> Result<Self> {
        options.check()?;
        let context = options.context_for(&blueprint.model);
        let Sharing { sequences, snapshots, server_bytes, .. } = options.sharing;
        if let Some(window) = blueprint.model.ignored_window.filter(|&window| context > window) {
            fail!(
                Unsupported,
                "nibmul does not implement attention.sliding_window for {}: use --ctx {window} or less",
                blueprint.model.architecture
            );
        }
        let useful =
            longest_prompt.map_or(context, |tokens| tokens.max(draft::MAX_BATCH).min(context));
        let plan = Self {
            kernels: options.kernel_set()?,
            threads: options.threads.unwrap_or_else(sys::cores),
            context,
            batch: options.batch.unwrap_or(DEFAULT_BATCH).min(useful).max(sequences),
            draft: options.draft,
            sequences,
            snapshots: snapshots.1,
            budget: options.memory,
            minimum: 0,
            placement: Placement::all_resident(&blueprint.catalog),
            gpu: None,
            note: None,
            reserved: options.reserved,
            server_bytes,
            driver_bytes: 0,
        };
        match options.device_choice()? {
            #[cfg(feature = "cuda")]
            Choice::Cuda(index) => plan.on_gpu(blueprint, options, available, index),
            #[cfg(feature = "cuda")]
            Choice::Auto => plan.on_best_device(blueprint, options, available),
            Choice::Cpu => plan.on_cpu(blueprint, options, available),
        }
    }

    pub(super) fn on_cpu(
        mut self,
        blueprint: &Blueprint,
        options: &Options,
        available: Option<u64>,
    ) -> Result<Self> {
        let resident = self.placement.bytes();
        let weighing = Weighing {
            fixed: &|plan, batch| {
                plan.fixed_parts(blueprint, batch).iter().map(|part| part.1).sum()
            },
            least: Placement::smallest(&blueprint.catalog).bytes().min(resident),
            resident,
        };
        if let Some(bytes) = self.fit_host(options, available, &weighing, "")? {
            self.placement = Placement::within(&blueprint.catalog, bytes);
        }
        Ok(self)
    }

    /// `cpu`, or `cuda:N`.
    pub fn device_name(&self) -> String {
        self.gpu.as_ref().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.index))
    }

    /// The experts that the device's cache holds, or `None` if none is paged.
    pub fn cache_slots(&self) -> Option<usize> {
        let classes = self.gpu.as_ref().map_or(&self.placement.classes, |gpu| &gpu.classes);
        (!classes.is_empty()).then(|| classes.iter().map(|class| class.slots).sum())
    }

    /// The outputs whose logits are computed in one pass over the head.
    pub fn logit_rows(&self) -> usize {
        self.capacity(self.batch).logit_rows
    }

    /// What a device must make room for, with batches of this size.
    pub fn capacity(&self, batch: usize) -> Capacity {
        let drafted = if self.draft { batch.min(draft::MAX_BATCH) } else { 1 };
        Capacity {
            context: self.context,
            batch,
            logit_rows: (batch / 32).min(16).max(drafted).max(self.sequences),
            sequences: self.sequences,
            snapshots: self.sequences * self.snapshots_per_sequence(),
        }
    }

    /// Drafting takes one of its own.
    pub fn snapshots_per_sequence(&self) -> usize {
        self.snapshots + usize::from(self.draft)
    }

    /// What the host holds whichever device computes.
    pub(super) fn common_parts(&self, blueprint: &Blueprint) -> Vec<(&'static str, u64)> {
        let Blueprint { model, header_bytes, .. } = blueprint;
        let sequence = BYTES_PER_POSITION * self.context as u64
            + (sample::BYTES_PER_TOKEN * model.vocabulary_len()) as u64;
        let text = TEXT_ROOM_PER_POSITION * self.context as u64 + self.sequences as u64 * sequence;
        let mut parts = vec![
            ("program", PROGRAM_BYTES + self.server_bytes + self.reserved.min(1 << 60)),
            ("text", header_bytes + text),
        ];
        parts.extend((self.driver_bytes > 0).then_some(("gpu_driver", self.driver_bytes)));
        parts
    }

    fn fixed_parts(&self, blueprint: &Blueprint, batch: usize) -> Vec<(&'static str, u64)> {
        let (demands, capacity) = (blueprint.model.demands(), self.capacity(batch));
        let scratch = Cpu::scratch_bytes(&demands, &capacity, self.threads);
        let own = [
            ("kv_cache", Cpu::state_bytes(&demands, &capacity)),
            ("scratch", scratch + Weights::fixed_bytes(&blueprint.catalog)),
        ];
        [&self.common_parts(blueprint)[..], &own].concat()
    }

    /// The bytes of each part on the host. Under a budget their sum is within it.
    pub fn parts(&self, blueprint: &Blueprint) -> Vec<(&'static str, u64)> {
        if let Some(gpu) = &self.gpu {
            return gpu.host_parts.clone();
        }
        let weights = [
            ("resident_weights", self.placement.resident_bytes()),
            ("stream_buffers", self.placement.ring_bytes()),
            ("expert_cache", self.placement.cache_bytes()),
        ];
        [&self.fixed_parts(blueprint, self.batch)[..], &weights].concat()
    }

    /// The room for text once the model is loaded.
    pub fn room(&self) -> Option<Room> {
        let bytes = TEXT_ROOM + TEXT_ROOM_PER_POSITION * self.context as u64;
        self.budget.map(|budget| Room { budget, bytes: bytes.saturating_add(self.reserved) })
    }

    /// The room for text before then, when nearly all of the budget is free.
    pub fn room_before_loading(&self, blueprint: &Blueprint) -> Option<Room> {
        let taken = blueprint.idle_bytes() + self.driver_bytes - TEXT_ROOM;
        self.budget.map(|budget| Room { budget, bytes: budget - taken })
    }

    /// Refuses a prompt that cannot be run.
    pub fn check_prompt(&self, tokens: &[u32], vocabulary_len: usize) -> Result<()> {
        if tokens.len() > self.context {
            return Err(Error::ContextExceeded { tokens: tokens.len(), context: self.context });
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
    fn blueprint() -> Blueprint {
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
        Blueprint::new(Gguf {
            metadata,
            tensors: shapes.map(tensor).collect(),
            shards: vec!["model".into()],
        })
        .unwrap()
    }

    #[test]
    fn without_a_budget_only_a_model_that_does_not_fit_is_paged() {
        let blueprint = blueprint();
        let plan = |available| Plan::for_machine(&blueprint, &Options::default(), None, available);
        assert_eq!(plan(None).unwrap().budget, None);
        assert_eq!(plan(Some(4000 * MIB)).unwrap().budget, None);
        let paged = plan(Some(400 * MIB)).unwrap();
        assert!(paged.budget == Some(360 * MIB) && paged.placement.streamed_bytes() > 0);
        assert!(plan(Some(10 * MIB)).unwrap_err().to_string().contains("this machine has free"));
    }
}
