//! Reading a model's text files as editors save them, without holding the large ones whole.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, excerpt, fail};
use crate::gguf::failed_download;
use crate::size::{MIB, Size};

// The largest real `tokenizer.json` has about 33 MiB, and the largest other file about 1 MiB.
const MAX_TOKENIZER_BYTES: u64 = 64 * MIB;
const MAX_BYTES: u64 = 4 * MIB;
/// Twice the longest chat template that would run.
const MAX_STRING_BYTES: u64 = MIB;

/// The file's text, after any byte-order mark.
fn open(path: &Path) -> Result<BufReader<File>> {
    let (name, stat) = (path.display(), path.metadata().map_err(Error::io("open", path))?);
    let most = if path.ends_with("tokenizer.json") { MAX_TOKENIZER_BYTES } else { MAX_BYTES };
    if !stat.is_file() || stat.len() > most {
        fail!(InvalidModel, "{name} is not a file of at most {}", Size(most));
    }
    let mut input = BufReader::new(File::open(path).map_err(Error::io("open", path))?);
    let start = input.fill_buf().map_err(Error::io("read", path))?;
    // A template may be empty, and JSON that is gets an error of its own.
    if let Some(what) = failed_download(start).filter(|_| !start.is_empty()) {
        fail!(InvalidModel, "{name} is not valid: {what}");
    }
    match start {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=0xff, ..] | [1..=0xff, 0, ..] => {
            fail!(InvalidModel, "{name} is in UTF-16: save it as UTF-8")
        }
        [0xef, 0xbb, 0xbf, ..] => input.consume(3),
        _ => {}
    }
    Ok(input)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let input = ShortStrings { input: open(path)?, string_bytes: None, is_escaped: false };
    serde_json::from_reader(BufReader::new(input)).or_else(|problem| {
        let (name, problem) = (path.display(), excerpt(problem));
        fail!(InvalidModel, "{name} is not valid: {problem}; fix or download it again")
    })
}

/// For a file that need not exist.
pub fn read_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read(path) } else { Ok(T::default()) }
}

/// The text with Unix line ends, as Python reads it.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    crate::text::decode_file(bytes)
        .or_else(|problem| fail!(InvalidModel, "{}: {problem}", path.display()))
}

/// Fails at a string that is too long. serde would hold it several times over, and quote it in
/// an error.
struct ShortStrings<R> {
    input: R,
    /// The length so far, when inside a string.
    string_bytes: Option<u64>,
    is_escaped: bool,
}

impl<R: Read> Read for ShortStrings<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            let is_quote = byte == b'"' && !self.is_escaped;
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            self.string_bytes = match self.string_bytes {
                None => is_quote.then_some(0),
                Some(_) if is_quote => None,
                Some(MAX_STRING_BYTES) => {
                    let most = Size(MAX_STRING_BYTES);
                    return Err(io::Error::other(format!("a string is over {most} long")));
                }
                Some(bytes) => Some(bytes + 1),
            };
        }
        Ok(count)
    }
}
