//! The settings that are fixed when a model is loaded.

use nibmul_kernels::Kernels;

use crate::error::{Result, fail};

const MAX_THREADS: usize = 1024;

/// How to load a model. None of these settings changes a bit of its output.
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
    /// The most prompt tokens in one pass. By default 512. A budget may lower it.
    pub batch: Option<usize>,
    /// A kernel set by name, such as `scalar` or `avx2`. By default the fastest.
    pub kernels: Option<String>,
    /// Whether to guess tokens from the context, and check several in one pass.
    pub draft: bool,
}

impl Options {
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
