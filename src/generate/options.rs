//! The settings that are fixed when a model is loaded.

use nibmul_kernels::{CacheType, Kernels};

use super::sequence::MARKS;
use crate::error::{Result, fail};
use crate::model::Model;

const MAX_THREADS: usize = 1024;
const DEFAULT_CONTEXT: usize = 4096;

/// How to load a model. Of these settings, only the device and the cache's type change any bit of its output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The most bytes that the process may ever hold. Without it, a model that fits is mapped, and
    /// one that does not is paged within the memory that is available.
    pub memory: Option<u64>,
    /// The part of `memory` to leave for your own data, and for tokenizing unusually long texts. The code and stacks of a program of
    /// ordinary size are already allowed for.
    pub reserved: u64,
    /// By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// The most tokens of prompt and answer. By default 4096, or the model's own if smaller.
    pub context: Option<usize>,
    /// The most prompt tokens in one pass. By default 512, or up to 4096 for a model that is paged. A budget may lower it.
    pub batch: Option<usize>,
    /// A kernel set by name, such as `scalar` or `avx2`. By default the fastest.
    pub kernels: Option<String>,
    /// Whether to use speculative decoding: to draft tokens from the context, and check several in one pass.
    pub draft: bool,
    /// Whether to draft with the file's own MTP block instead. By default that is done if the file has
    /// one, the budget has room and the drafts pay. With `Some(true)`, every pass with room has three drafts.
    pub mtp: Option<bool>,
    /// How the KV cache is stored: `f16`, which is the default, or `q8_0`, in 0.53 of the memory.
    pub cache_type: Option<String>,
    /// `cpu`, which is the default; `cuda` or `cuda:N`; or `auto`, which takes a GPU if one suits.
    pub device: Option<String>,
    /// The most bytes to take on a GPU. By default what is free, less 1 GiB for a model that would fill it.
    pub gpu_memory: Option<u64>,
    pub(crate) sharing: Sharing,
}

/// The device that was asked for.
pub enum Choice {
    Cpu,
    #[cfg(feature = "cuda")]
    Auto,
    #[cfg(feature = "cuda")]
    Cuda(usize),
}

/// What a plan needs in order to answer more than one prompt.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    pub sequences: usize,
    /// The fewest and the most snapshots of each sequence, for reusing prompts.
    pub min_snapshots: usize,
    pub max_snapshots: usize,
    /// A budget does not lower the batch below this.
    pub min_batch: usize,
    pub server_bytes: u64,
    /// Whether the drafts' logits will be looked at, and so are needed for the whole vocabulary.
    pub scores_drafts: bool,
}

/// For one prompt.
impl Default for Sharing {
    fn default() -> Self {
        Self {
            sequences: 1,
            min_snapshots: 0,
            max_snapshots: 0,
            min_batch: 1,
            server_bytes: 0,
            scores_drafts: false,
        }
    }
}

impl Sharing {
    /// For one prompt after another, with at least so many snapshots.
    pub fn in_turn(snapshots: usize) -> Self {
        Self { min_snapshots: snapshots, max_snapshots: MARKS, ..Self::default() }
    }

    pub fn server(sequences: usize, server_bytes: u64) -> Self {
        // With smaller batches, one long prompt would hold its slot for minutes.
        Self { sequences, min_batch: 32, server_bytes, ..Self::in_turn(1) }
    }
}

impl Options {
    pub(crate) fn context_for(&self, model: &Model) -> usize {
        self.context.unwrap_or(DEFAULT_CONTEXT.min(model.context))
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, value) in
            [("threads", self.threads), ("context", self.context), ("batch", self.batch)]
        {
            let most = if name == "threads" { MAX_THREADS } else { 1 << 24 };
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                fail!(InvalidInput, "{name} must be from 1 to {most}, not {value}");
            }
        }
        Ok(())
    }

    pub(crate) fn device_choice(&self) -> Result<Choice> {
        let name = self.device.as_deref().unwrap_or("cpu");
        let number = if name == "cuda" { Some("0") } else { name.strip_prefix("cuda:") };
        match (name, number.and_then(|number| number.parse::<usize>().ok())) {
            #[cfg(feature = "cuda")]
            ("auto", _) => Ok(Choice::Auto),
            #[cfg(feature = "cuda")]
            (_, Some(index)) => Ok(Choice::Cuda(index)),
            (name, None) if ["cpu", "auto"].contains(&name) => Ok(Choice::Cpu),
            #[cfg(not(feature = "cuda"))]
            (_, Some(_)) => fail!(
                Unsupported,
                "nibmul was built without CUDA: use {}",
                crate::setting::Setting::Cpu
            ),
            _ => fail!(InvalidInput, "the device must be auto, cpu, cuda or cuda:N, not {name:?}"),
        }
    }

    /// Sets how to draft, by the command's name for it.
    pub(crate) fn set_drafts(&mut self, name: &str) {
        (self.draft, self.mtp) = (name == "ngram", (name != "auto").then_some(name == "mtp"));
    }

    pub(crate) fn kv_cache_type(&self) -> Result<CacheType> {
        match self.cache_type.as_deref() {
            None | Some("f16") => Ok(CacheType::F16),
            Some("q8_0") => Ok(CacheType::Q8_0),
            Some(name) => fail!(InvalidInput, "the cache's type must be f16 or q8_0, not {name:?}"),
        }
    }

    pub(crate) fn kernel_set(&self) -> Result<Kernels> {
        let Some(name) = self.kernels.as_deref().filter(|&name| name != "auto") else {
            return Ok(Kernels::best());
        };
        let Some(kernels) = Kernels::named(name) else {
            let names: Vec<_> = Kernels::supported().map(Kernels::name).collect();
            fail!(
                Unsupported,
                "this CPU cannot run the {name} kernels; it has {}",
                names.join(", ")
            );
        };
        Ok(kernels)
    }
}
