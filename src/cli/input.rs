//! Reading a prompt or a text without breaking the budget.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result, fail};
use crate::size::Size;
use crate::text::decode_file;

/// Reads a file, or else stdin, as text. `memory` is the budget.
pub fn read_text(path: Option<&Path>, memory: Option<u64>) -> Result<String> {
    let name = path.unwrap_or(Path::new("stdin"));
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).map_err(Error::io("open", path))?),
        None => Box::new(io::stdin()),
    };
    // Tokenizing takes 16 bytes for each one, so a longer text could never be used.
    let most = memory.map_or(1 << 30, |budget| budget / 16);
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes).map_err(Error::io("read", name))?;
    if bytes.len() as u64 > most {
        let way_out = if memory.is_some() { "shorten it or raise --memory" } else { "shorten it" };
        fail!(
            InvalidInput,
            "{} is over {}, which is too long: {way_out}",
            name.display(),
            Size(most)
        );
    }
    decode_file(bytes)
        .map_err(|problem| Error::InvalidInput(format!("{}: {problem}", name.display())))
}

/// The same, without the line end that an editor or `echo` adds.
pub fn read_passage(path: Option<&Path>, memory: Option<u64>) -> Result<String> {
    let mut text = read_text(path, memory)?;
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}
