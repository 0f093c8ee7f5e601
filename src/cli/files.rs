//! `pull`, `convert` and `tokenize`: the commands that load no weights.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;

use super::load::{Budget, ModelName, Threads};
use super::output::{print, print_json};
use super::progress::Bar;
use crate::convert::{Limits, Target, convert};
use crate::error::{Error, Result};
use crate::gguf::Gguf;
use crate::text::Tokenizer;
use crate::{hub, sys};

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    name: ModelName,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    threads: Threads,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        let path = hub::pull(&self.name.model, &self.threads.limits(&self.budget), &Bar::new())?;
        Gguf::open(&path)?;
        print([path.as_os_str().as_encoded_bytes(), b"\n"].concat())
    }
}

#[derive(Args)]
pub struct Convert {
    /// A safetensors folder, or an F16, BF16 or F32 GGUF
    source: PathBuf,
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

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    name: ModelName,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let path = self.name.resolve(&Limits { memory: None, threads: sys::cores() })?;
        let tokenizer = Tokenizer::new(&mut Gguf::open(&path)?.metadata)?;
        let mut text = Vec::new();
        std::io::stdin().read_to_end(&mut text).map_err(Error::io("read", Path::new("stdin")))?;
        print_json(&tokenizer.encode(&text)?)
    }
}
