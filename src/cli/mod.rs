//! The `nibmul` command. Results go to stdout, and everything else to stderr.

mod answer;
mod bench;
mod chat;
mod files;
mod input;
mod inspect;
mod load;
mod logits;
mod out_file;
mod output;
mod perplexity;
mod progress;
mod run;
#[cfg(feature = "serve")]
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::{Error, Result};

const EXAMPLES: &str = "Examples:
  nibmul run hf:ibm-granite/granite-3.1-1b-a400m-instruct --memory 384M \"Hello, who are you?\"
  nibmul inspect model.gguf --memory 1G --ctx 2048";

/// Runs stock GGUF language models inside a hard memory budget
#[derive(Parser)]
#[command(name = "nibmul", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt, streaming
    Run(run::Run),
    /// Hold a conversation in the terminal
    Chat(chat::Chat),
    /// Serve a model to llama-server, OpenAI and Ollama clients
    #[cfg(feature = "serve")]
    Serve(serve::Serve),
    /// Measure speed and memory, at one budget or several
    Bench(bench::Bench),
    /// Show a model's architecture, tensor types and memory plan
    Inspect(inspect::Inspect),
    /// Download a model, convert it if needed, and print the GGUF's path
    Pull(files::Pull),
    /// Quantize a safetensors folder, or an F16, BF16 or F32 GGUF
    Convert(files::Convert),
    /// Turn stdin, byte for byte, into a JSON array of token ids
    Tokenize(files::Tokenize),
    /// Write the logits after each of some tokens, as a NumPy file
    Logits(logits::Logits),
    /// Measure perplexity on a text, as llama-perplexity does
    Perplexity(perplexity::Perplexity),
    /// Replay a model's routing through several cache policies (for work on nibmul itself)
    #[command(hide = true)]
    Replay(bench::Replay),
    /// The process that `bench` measures
    #[command(hide = true)]
    BenchWorker { model: std::path::PathBuf },
}

impl Command {
    fn execute(self) -> Result<()> {
        match self {
            Self::Run(command) => command.execute(),
            Self::Chat(command) => command.execute(),
            #[cfg(feature = "serve")]
            Self::Serve(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Replay(command) => command.execute(),
            Self::BenchWorker { model } => crate::bench::worker::serve(&model),
            Self::Inspect(command) => command.execute(),
            Self::Pull(command) => command.execute(),
            Self::Convert(command) => command.execute(),
            Self::Tokenize(command) => command.execute(),
            Self::Logits(command) => command.execute(),
            Self::Perplexity(command) => command.execute(),
        }
    }
}

/// Runs the command line. A wrong call exits with 2, and any other failure with 1.
pub fn main() -> ExitCode {
    crate::sys::report_lost_mappings();
    let words = std::env::args_os();
    #[cfg(feature = "serve")]
    let words = serve::respell(words.collect());
    match Arguments::parse_from(words).command.execute() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has had enough, as with `| head`.
        Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::BrokenPipe => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::note(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
