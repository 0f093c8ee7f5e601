//! `convert`: quantizing a model into a file of the user's choice.

use std::path::PathBuf;

use clap::Args;

use super::load::{Budget, Threads};
use super::progress::Bar;
use crate::convert::{Target, convert};
use crate::error::Result;

#[derive(Args)]
pub struct Convert {
    /// A safetensors folder, or an F16, BF16 or F32 GGUF
    source: PathBuf,
    /// It appears when it is complete, and then replaces an earlier one
    #[arg(value_name = "OUT.gguf")]
    out: PathBuf,
    /// q4_k_m, q8_0 or f16
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_k_m")]
    target: Target,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    threads: Threads,
}

impl Convert {
    pub fn execute(self) -> Result<()> {
        convert(
            &self.source,
            &self.out,
            self.target,
            &self.threads.limits(&self.budget),
            &Bar::new(),
        )
    }
}
