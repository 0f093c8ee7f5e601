//! Reading a prompt or a text without breaking the budget.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result, fail};
use crate::generate::Options;
use crate::size::Size;
use crate::text::decode_file;

/// The most memory that a byte of text takes: a few copies in the template, and 64 in the tokenizer
/// if it is all one word.
const COST_PER_BYTE: u64 = 80;
/// The plan already allows for a text of this size.
const FREE_BYTES: u64 = 32 << 10;

/// Sets aside the memory for `text`.
pub fn reserve(text: &str, options: &mut Options) {
    options.reserved += COST_PER_BYTE * (text.len() as u64).saturating_sub(FREE_BYTES);
}

/// Reads a file, or else stdin, as text. `memory` is the budget.
pub fn read_text(path: Option<&Path>, memory: Option<u64>) -> Result<String> {
    let name = path.unwrap_or(Path::new("stdin"));
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).map_err(Error::io("open", path))?),
        None => Box::new(io::stdin()),
    };
    let most = memory.map_or(1 << 30, |budget| FREE_BYTES + budget / 2 / COST_PER_BYTE);
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes).map_err(Error::io("read", name))?;
    if bytes.len() as u64 > most {
        let way_out = if memory.is_some() { "shorten it or raise --memory" } else { "shorten it" };
        fail!(
            InvalidInput,
            "{} is over {}, too much to tokenize: {way_out}",
            name.display(),
            Size(most)
        );
    }
    decode_file(bytes)
        .map_err(|problem| Error::InvalidInput(format!("{}: {problem}", name.display())))
}
