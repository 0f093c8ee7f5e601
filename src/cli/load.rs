//! The arguments that name a model and say how to load it.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;

use super::output::{note, warn};
use super::progress::Bar;
use crate::error::{Error, Result, fail};
use crate::generate::{ModelSpec, Options, Plan};
use crate::hub::{self, Located, Purpose};
use crate::setting::Setting;
use crate::size::{MIB, Size};
use crate::sys;
use crate::transfer::Limits;

/// How the library's messages name a setting when the command prints them.
pub fn flag_for(setting: Setting) -> String {
    match setting {
        Setting::Memory => "--memory".into(),
        Setting::MemoryOf(bytes) => format!("--memory {}M", bytes.div_ceil(MIB)),
        Setting::GpuMemoryOf(bytes) => format!("--gpu-memory {}M", bytes.div_ceil(MIB)),
        Setting::Context => "--ctx".into(),
        Setting::ContextOf(tokens) => format!("--ctx {tokens}"),
        Setting::Cpu => "--device cpu".into(),
        Setting::Cuda => "--device cuda".into(),
        Setting::RawPrompt => "`run --raw`".into(),
        Setting::ChatTemplate => "--chat-template-file".into(),
    }
}

/// Parses a count from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct ModelName {
    /// A GGUF file, a safetensors folder, hf:OWNER/REPO[:QUANT] or ollama:NAME[:TAG]
    #[arg(value_hint = clap::ValueHint::AnyPath)]
    pub model: OsString,
}

impl ModelName {
    /// The GGUF, after any download and conversion that its `purpose` calls for.
    pub fn locate(&self, purpose: Purpose, limits: &Limits) -> Result<Located> {
        hub::resolve(&self.model, purpose, limits, &Bar::new())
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
    /// The threads that compute [default: the physical cores that the process may use]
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
    /// Speculative decoding, which changes the speed and never the answer. auto drafts with the file's MTP
    /// block if the budget has room, and as far as that pays. mtp always makes three drafts
    #[arg(long, default_value = "auto", value_parser = DRAFTS)]
    draft: String,
}

pub const DRAFTS: [&str; 4] = ["auto", "mtp", "ngram", "none"];

impl Drafting {
    pub fn apply(&self, options: &mut Options) {
        options.set_drafts(&self.draft);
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
    /// Prompt tokens per pass; a budget may lower it [default: 512, or up to 4096 if the model is paged]
    #[arg(short, long, value_name = "N", value_parser = count(1 << 24))]
    pub batch: Option<usize>,
    /// How the KV cache is stored. q8_0 takes 0.53 of the memory, and changes the logits a little
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = CACHE_TYPES)]
    cache_type: String,
    /// llama.cpp's -ctk and -ctv. Either is the same as --cache-type
    #[arg(long, value_name = "TYPE", value_parser = CACHE_TYPES, conflicts_with = "cache_type")]
    cache_type_k: Option<String>,
    #[arg(long, hide = true, value_parser = CACHE_TYPES, conflicts_with = "cache_type")]
    cache_type_v: Option<String>,
    /// The instruction set. Every one gives the same bits
    #[arg(long, value_name = "NAME", default_value = "auto")]
    #[arg(value_parser = ["auto", "scalar", "avx2", "avx-vnni", "avx512", "amx", "neon", "neon-dotprod", "neon-i8mm"])]
    pub kernels: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = device)]
    pub device: String,
    /// The most memory to take on the GPU; the host takes the weights that do not fit [default: what is free]
    #[arg(long, value_name = "SIZE")]
    pub gpu_memory: Option<Size>,
    /// llama.cpp's -ngl. 0 is --device cpu. With any other, --gpu-memory decides what the GPU holds
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = layers)]
    n_gpu_layers: Option<i32>,
    /// llama.cpp's -ncmoe. Does nothing: the GPU caches the most used experts of all layers
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<u32>,
}

const CACHE_TYPES: [&str; 2] = ["f16", "q8_0"];

fn layers(text: &str) -> Result<i32, &'static str> {
    let named = matches!(text, "all" | "auto").then_some(-1);
    named.or(text.parse().ok()).ok_or("expected a number, all or auto")
}

/// Rewrites llama.cpp's spellings of those flags. clap would take `-ngl` for `-n gl`.
pub fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    for word in words.iter_mut().take_while(|word| *word != "--") {
        match word.to_str() {
            Some("-ngl" | "--gpu-layers") => *word = "--n-gpu-layers".into(),
            Some("-ncmoe") => *word = "--n-cpu-moe".into(),
            Some("-ctk") => *word = "--cache-type-k".into(),
            Some("-ctv") => *word = "--cache-type-v".into(),
            _ => {}
        }
    }
    words
}

fn device(name: &str) -> Result<String, &'static str> {
    match (Options { device: Some(name.into()), ..Options::default() }).device_choice() {
        Err(Error::InvalidInput(_)) => Err("expected auto, cpu, cuda or cuda:N"),
        _ => Ok(name.into()),
    }
}

impl Settings {
    pub fn options(&self, memory: Option<u64>) -> Result<Options> {
        let (threads, kernels) = (self.threads.threads, Some(self.kernels.clone()));
        let device = if self.n_gpu_layers == Some(0) { "cpu" } else { &self.device };
        if self.n_gpu_layers.is_some_and(|layers| layers > 0) {
            warn(
                "-ngl counts no layers here: the GPU takes the weights that fit, within --gpu-memory",
            );
        }
        if self.n_cpu_moe.is_some() {
            warn(
                "--n-cpu-moe does nothing: a GPU caches the most used experts of all layers, and the CPU computes the rest",
            );
        }
        let mut types = self.cache_type_k.iter().chain(&self.cache_type_v);
        let cache_type = types.next().unwrap_or(&self.cache_type);
        if types.any(|other| other != cache_type) {
            fail!(
                InvalidInput,
                "-ctk and -ctv must agree, because keys and values have one type here"
            );
        }
        let options = Options {
            cache_type: Some(cache_type.clone()),
            // Only the commands that sample have use for drafts.
            mtp: Some(false),
            memory,
            threads,
            context: self.ctx,
            batch: self.batch,
            kernels,
            device: Some(device.into()),
            gpu_memory: self.gpu_memory.map(|size| size.0),
            ..Options::default()
        };
        // Better said before a download than after it.
        options.kernel_set()?;
        options.device_choice()?;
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

    pub fn locate(&self, purpose: Purpose) -> Result<Located> {
        self.name.locate(purpose, &self.settings.threads.limits(&self.budget))
    }

    /// The GGUF's path. A model is downloaded only if its header passes `check`.
    pub fn resolve(&self, check: impl Fn(&ModelSpec) -> Result<()>) -> Result<PathBuf> {
        self.locate(Purpose::Run(&check)).map(Located::into_path)
    }
}

/// Refuses a model that cannot run with `options`.
pub fn check_fits(spec: &ModelSpec, options: &Options) -> Result<()> {
    Plan::new(spec, options, None).map(drop)
}

/// Plans the memory and gives the model's warnings. It also says if a GPU is passed over, and where
/// the weights went if a GPU has some, or if the model will page although no budget was asked for.
pub fn plan(spec: &ModelSpec, options: &Options, longest_prompt: Option<usize>) -> Result<Plan> {
    let plan = Plan::new(spec, options, longest_prompt)?;
    spec.warnings(plan.workload.context).iter().for_each(|text| warn(text));
    plan.note.as_deref().inspect(|text| note(text));
    let tiers = plan.tiers(&spec.catalog);
    if plan.gpu.as_ref().is_some_and(|gpu| gpu.card.is_some()) {
        note(&format!("weights: {tiers}"));
    } else if let (None, Some(budget), None) = (options.memory, plan.budget, &plan.gpu) {
        note(&format!(
            "the model is larger than the available memory, so it will be paged within {}: {tiers}",
            Size(budget)
        ));
    }
    Ok(plan)
}

/// Checks the budget, and lets the tokenizer use all of it until the model is loaded.
pub fn prepare_for_text(spec: &mut ModelSpec, options: &Options) -> Result<()> {
    // The real plan waits for the prompt's length. A GPU is slow to ask, so it is asked now only
    // if the CPU will not do.
    let sketch = |options| Plan::new(spec, options, Some(1));
    let on_cpu = Options { device: None, ..options.clone() };
    let plan = sketch(&on_cpu).or_else(|_| sketch(options))?;
    spec.vocabulary.room = plan.room_before_loading(spec);
    Ok(())
}
