//! The arguments that name a model and say how to load it.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;

use super::output::note;
use super::progress::Bar;
use crate::convert::Limits;
use crate::error::{Result, fail};
use crate::generate::{Blueprint, Options, Plan};
use crate::size::Size;
use crate::{hub, sys};

/// Parses a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct ModelName {
    /// A GGUF file, a safetensors folder, hf:OWNER/REPO[:QUANT] or ollama:NAME[:TAG]
    pub model: OsString,
}

impl ModelName {
    /// The GGUF's path, after any download and conversion.
    pub fn resolve(&self, limits: &Limits) -> Result<PathBuf> {
        hub::resolve(&self.model, limits, &Bar::new())
    }
}

#[derive(Args)]
pub struct Budget {
    /// The most memory that the whole process may hold, such as 512M or 1.5G
    #[arg(long, env = "NIBMUL_MEMORY", value_name = "SIZE")]
    pub memory: Option<Size>,
}

#[derive(Args)]
pub struct Threads {
    /// [default: the physical cores that the process may use]
    #[arg(short, long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
}

impl Threads {
    pub fn limits(&self, budget: &Budget) -> Limits {
        Limits {
            memory: budget.memory.map(|size| size.0),
            threads: self.threads.unwrap_or_else(sys::cores),
        }
    }
}

#[derive(Args)]
pub struct Drafting {
    /// Guess tokens from the context and check them together. The answer stays the same
    #[arg(long, default_value = "none", value_parser = ["ngram", "none"])]
    draft: String,
}

impl Drafting {
    pub fn is_on(&self) -> bool {
        self.draft == "ngram"
    }
}

/// The settings of every command that runs or plans a model, but for the budget.
#[derive(Args)]
pub struct Settings {
    #[command(flatten)]
    pub threads: Threads,
    /// The most tokens of prompt and answer [default: 4096, or the model's own if smaller]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 24))]
    pub ctx: Option<usize>,
    /// Prompt tokens per pass; a budget may lower it [default: 512]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 24))]
    pub batch: Option<usize>,
    /// The instruction set. Every one gives the same bits
    #[arg(long, value_name = "NAME", default_value = "auto")]
    #[arg(value_parser = ["auto", "scalar", "avx2", "avx512", "neon", "neon-dotprod", "neon-i8mm"])]
    pub kernels: String,
    /// auto or cpu
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = device)]
    pub device: String,
}

fn device(name: &str) -> Result<String, &'static str> {
    let numbered = name.strip_prefix("cuda:").is_some_and(|index| index.parse::<u32>().is_ok());
    let known = numbered || ["auto", "cpu", "cuda"].contains(&name);
    known.then(|| name.into()).ok_or("expected auto, cpu, cuda or cuda:N")
}

impl Settings {
    pub fn options(&self, memory: Option<u64>) -> Result<Options> {
        if self.device.starts_with("cuda") {
            fail!(Unsupported, "this version of nibmul has no CUDA kernels: use --device cpu");
        }
        let (threads, kernels) = (self.threads.threads, Some(self.kernels.clone()));
        let options = Options {
            memory,
            threads,
            context: self.ctx,
            batch: self.batch,
            kernels,
            ..Options::default()
        };
        // Better said before a download than after it.
        options.kernel_set()?;
        Ok(options)
    }
}

#[derive(Args)]
pub struct Load {
    #[command(flatten)]
    pub name: ModelName,
    #[command(flatten)]
    pub budget: Budget,
    #[command(flatten)]
    pub settings: Settings,
}

impl Load {
    pub fn options(&self) -> Result<Options> {
        self.settings.options(self.budget.memory.map(|size| size.0))
    }

    pub fn resolve(&self) -> Result<PathBuf> {
        self.name.resolve(&self.settings.threads.limits(&self.budget))
    }
}

/// Plans the memory, and says so if the model will page although no budget was asked for.
pub fn plan(
    blueprint: &Blueprint,
    options: &Options,
    longest_prompt: Option<usize>,
) -> Result<Plan> {
    let plan = Plan::new(blueprint, options, longest_prompt)?;
    if let (None, Some(budget)) = (options.memory, plan.budget) {
        note(&format!(
            "the model is larger than the available memory, so it will be paged within {}",
            Size(budget)
        ));
    }
    Ok(plan)
}

/// Checks the budget, and lets the tokenizer use all of it until the model is loaded.
pub fn prepare_for_text(blueprint: &mut Blueprint, options: &Options) -> Result<()> {
    blueprint.vocabulary.room =
        Plan::new(blueprint, options, Some(1))?.room_before_loading(blueprint);
    Ok(())
}
