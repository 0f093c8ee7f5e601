//! `tokenize`: the ids of a text, for comparing with other tokenizers.

use std::io::Read;
use std::path::Path;

use clap::Args;

use super::load::ModelName;
use super::output::{print_json, warn};
use crate::error::{Error, Result};
use crate::gguf::Gguf;
use crate::hub::Purpose;
use crate::sys;
use crate::text::Tokenizer;
use crate::transfer::Limits;

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    name: ModelName,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let path = self
            .name
            .locate(Purpose::Fetch, &Limits { memory: None, threads: sys::cores() })?
            .into_path();
        let tokenizer = Tokenizer::new(&mut Gguf::open(&path)?.metadata)?;
        tokenizer.warnings().iter().for_each(|text| warn(text));
        let mut text = Vec::new();
        std::io::stdin().read_to_end(&mut text).map_err(Error::io("read", Path::new("stdin")))?;
        print_json(&tokenizer.encode(&text)?)
    }
}
