//! `bench`: speed and memory, at one budget or several.

use std::path::{Path, PathBuf};

use clap::Args;

use super::input;
use super::load::{self, ModelName, Settings, count};
use super::out_file::OutFile;
use super::output::{note, print, print_json, warn};
use crate::bench;
use crate::error::{Error, Result, fail};
use crate::generate::{ModelSpec, Options};
use crate::hub::Purpose;
use crate::size::Size;
use crate::sys;
use crate::transfer::Limits;

#[derive(Args)]
#[command(mut_arg("ctx", |ctx| ctx.help("The context to plan for [default: 1024, or what the runs need]")))]
pub struct Bench {
    #[command(flatten)]
    name: ModelName,
    /// Budgets to measure, each in a process of its own; `none` is no budget
    #[arg(long, env = "NIBMUL_MEMORY", value_name = "SIZE,SIZE,...", value_delimiter = ',')]
    #[arg(default_value = "none", value_parser = budget)]
    memory: Vec<Budget>,
    #[command(flatten)]
    settings: Settings,
    /// Tokens to prefill; 0 skips that
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512)]
    prompt_tokens: u32,
    /// Tokens to decode; 0 skips that
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    decode_tokens: u32,
    /// Tokens that the context holds before each phase
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Timed runs, after one warm-up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(10_000))]
    runs: usize,
    /// Use this text in place of seeded random tokens
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// With any but none, decode samples greedily from the model, with drafts
    #[arg(long, default_value = "none", value_parser = load::DRAFTS)]
    draft: String,
    /// Drop the model from the page cache before each budget
    #[arg(long)]
    cold: bool,
    /// A llama-bench, with any flags of its own, to run between our runs; may be repeated
    #[arg(long, value_name = "PROGRAM")]
    against: Vec<String>,
    /// Also draw the results
    #[arg(long, value_name = "OUT.svg")]
    plot: Option<PathBuf>,
    /// Print the receipt instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
struct Budget(Option<u64>);

fn budget(text: &str) -> Result<Budget, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        Ok(Budget(None))
    } else {
        Ok(Budget(Some(text.parse::<Size>()?.0)))
    }
}

pub fn read_tokens(spec: &ModelSpec, path: &Path) -> Result<Vec<u32>> {
    let tokens = spec.vocabulary.raw_prompt(&input::read_passage(Some(path), None)?)?;
    if tokens.is_empty() {
        fail!(InvalidInput, "{} is empty", path.display());
    }
    Ok(tokens)
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let mut options = self.settings.options(None)?;
        options.set_drafts(&self.draft);
        let [prompt_tokens, decode_tokens, depth] =
            [self.prompt_tokens, self.decode_tokens, self.depth].map(|n| n as usize);
        let needed = depth
            + prompt_tokens
                .max(decode_tokens + usize::from(decode_tokens > 0 && self.draft != "none"));
        if needed == depth {
            clap::Error::raw(
                clap::error::ErrorKind::ValueValidation,
                "with -p 0 and -n 0 there is nothing to measure\n",
            )
            .exit();
        }
        let context = options.context.unwrap_or(needed.max(1024));
        if needed > context {
            return Err(Error::ContextExceeded { tokens: needed, context });
        }
        let budgets: Vec<_> = self.memory.iter().map(|budget| budget.0).collect();
        let threads = options.threads.unwrap_or_else(sys::cores);
        let limits = Limits { memory: budgets.iter().flatten().copied().min(), threads };
        let tightest = Options { memory: limits.memory, context: Some(context), ..options.clone() };
        let check = |spec: &ModelSpec| load::check_fits(spec, &tightest);
        let spec = ModelSpec::open(&self.name.locate(Purpose::Run(&check), &limits)?.into_path())?;
        check(&spec)?;
        spec.warnings(options.context.unwrap_or(needed)).iter().for_each(|text| warn(text));
        let text = self.prompt_file.as_ref().map(|path| read_tokens(&spec, path)).transpose()?;
        let plot = self.plot.as_ref().map(|path| OutFile::create(path, &spec)).transpose()?;
        let settings = bench::Settings {
            prompt_tokens,
            decode_tokens,
            depth,
            runs: self.runs,
            threads,
            context,
            batch: options.batch,
            kernels: self.settings.kernels,
            device: options.device.unwrap_or_default(),
            draft: self.draft,
            cache_type: options.cache_type,
            gpu_memory_bytes: options.gpu_memory,
            cold: self.cold,
            prompt_file: self.prompt_file.map(|path| path.to_string_lossy().into()),
            against: self.against,
        };

        let receipt = bench::sweep(&spec, settings, &budgets, text.as_deref(), &note)?;
        if let Some(mut plot) = plot {
            plot.write(bench::plot(&receipt).as_bytes())?;
            plot.commit()?;
        }
        if self.json { print_json(&receipt) } else { print(bench::table(&receipt)) }?;
        if !receipt.all_passed {
            fail!(
                InvalidModel,
                "a budget was exceeded or an output differed, which is a bug in nibmul"
            );
        }
        Ok(())
    }
}
