//! The `nibmul` command. Results go to stdout, and everything else to stderr.

mod answer;
mod bench;
mod chat;
mod completions;
mod convert;
mod examples;
mod input;
mod inspect;
mod list;
mod load;
mod logits;
mod out_file;
mod output;
mod overlay;
mod perplexity;
mod progress;
mod pull;
mod replay;
mod rm;
mod run;
#[cfg(feature = "serve")]
mod schema;
mod screen;
#[cfg(feature = "serve")]
mod serve;
mod tokenize;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::{Error, Result};

/// Runs stock GGUF language models inside a hard memory budget
#[derive(Parser)]
#[command(name = "nibmul", version)]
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
    /// Serve a model to browsers, and to llama-server, OpenAI, Anthropic and Ollama clients
    #[cfg(feature = "serve")]
    Serve(Box<serve::Serve>),
    /// Measure speed and memory, at one budget or several
    Bench(bench::Bench),
    /// Show a model's architecture and tensor types, and its memory plan or why it cannot run
    Inspect(inspect::Inspect),
    /// Download a model, convert it if needed, and print the GGUF's path
    Pull(pull::Pull),
    /// Show the models in the Hugging Face and Ollama stores, their sizes, and whether they run
    List(list::List),
    /// Remove a downloaded model, and what was converted from it
    Rm(rm::Rm),
    /// Quantize a safetensors folder, or an F16, BF16 or F32 GGUF
    Convert(convert::Convert),
    /// Turn stdin, byte for byte, into a JSON array of token ids
    Tokenize(tokenize::Tokenize),
    /// Write the logits after each of some tokens, as a NumPy file
    Logits(logits::Logits),
    /// Measure perplexity on a text, as llama-perplexity does
    Perplexity(perplexity::Perplexity),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Completions),
    /// Replay a model's routing through several cache policies (for work on nibmul itself)
    #[command(hide = true)]
    Replay(replay::Replay),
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
            Self::List(command) => command.execute(),
            Self::Rm(command) => command.execute(),
            Self::Convert(command) => command.execute(),
            Self::Tokenize(command) => command.execute(),
            Self::Logits(command) => command.execute(),
            Self::Perplexity(command) => command.execute(),
            Self::Completions(command) => command.execute(&Arguments::command()),
        }
    }
}

/// Runs the command line. A wrong call exits with 2, and any other failure with 1.
pub fn main() -> ExitCode {
    crate::sys::handle_signals();
    crate::setting::Setting::spell_with(load::flag_for);
    let words = load::respell(std::env::args_os().collect());
    #[cfg(feature = "serve")]
    let words = serve::respell(words);
    let matches = examples::add_to(Arguments::command()).get_matches_from(words);
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // `bench` says this itself, so its many workers need not.
    if !matches!(arguments.command, Command::BenchWorker { .. }) {
        crate::weights::disk::on_buffered_fallback(|path| {
            let path = path.display();
            output::warn(&format!(
                "direct I/O does not work for {path}, so reads are buffered and may be slower"
            ));
        });
    }
    let Err(error) = arguments.command.execute() else { return ExitCode::SUCCESS };
    let way_out = match &error {
        Error::Io { cause, .. } => match cause.kind() {
            // Whoever was reading has had enough, as with `| head`.
            ErrorKind::BrokenPipe => return ExitCode::SUCCESS,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                "; make room and try again, or use another disk (HF_HOME moves the model cache)"
            }
            _ => "",
        },
        _ => "",
    };
    output::note(&format!("error: {error}{way_out}"));
    ExitCode::FAILURE
}
