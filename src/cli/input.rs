//! Reading a prompt or a text without breaking the budget.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result};
use crate::size::Size;
use crate::text::decode_file;

/// The most bytes of a text without a budget.
pub const LONGEST_TEXT: u64 = 1 << 30;

/// Reads a file, or else stdin, as text. `memory` is the budget.
pub fn read_text(path: Option<&Path>, memory: Option<u64>) -> Result<String> {
    // Tokenizing takes 16 bytes for each one, so a longer text could never be used.
    read_at_most(path, memory.map(|budget| budget / 16))
}

/// The same, where a budget allows it `limit` bytes.
pub fn read_at_most(path: Option<&Path>, limit: Option<u64>) -> Result<String> {
    let name = path.unwrap_or(Path::new("stdin"));
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).map_err(Error::io("open", path))?),
        None => Box::new(io::stdin()),
    };
    let most = limit.unwrap_or(LONGEST_TEXT);
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes).map_err(Error::io("read", name))?;
    if bytes.len() as u64 > most {
        return Err(too_long(name.display(), limit));
    }
    decode_file(bytes)
        .map_err(|problem| Error::InvalidInput(format!("{}: {problem}", name.display())))
}

/// Reads a text, without the line end that an editor or `echo` adds.
pub fn read_passage(path: Option<&Path>, memory: Option<u64>) -> Result<String> {
    let mut text = read_text(path, memory)?;
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}

/// The error for a text that is over the `limit` of a budget, or else over [`LONGEST_TEXT`].
pub fn too_long(name: impl Display, limit: Option<u64>) -> Error {
    let way_out = if limit.is_some() { "shorten it or raise --memory" } else { "shorten it" };
    let most = Size(limit.unwrap_or(LONGEST_TEXT));
    Error::InvalidInput(format!("{name} is over {most}, which is too long: {way_out}"))
}
