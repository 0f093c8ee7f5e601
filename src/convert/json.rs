//! Reading a model's text files as editors save them, without holding the large ones whole.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, fail};
use crate::size::{MIB, Size};

/// The largest real file, a `tokenizer.json`, has about 33 MiB.
const MAX_BYTES: u64 = 128 * MIB;

/// The file's text, after any byte-order mark.
fn open(path: &Path) -> Result<BufReader<File>> {
    let (name, stat) = (path.display(), path.metadata().map_err(Error::io("open", path))?);
    if !stat.is_file() || stat.len() > MAX_BYTES {
        fail!(InvalidModel, "{name} is not a file of at most {}", Size(MAX_BYTES));
    }
    let mut input = BufReader::new(File::open(path).map_err(Error::io("open", path))?);
    match input.fill_buf().map_err(Error::io("read", path))? {
        [0xef, 0xbb, 0xbf, ..] => input.consume(3),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
            fail!(InvalidModel, "{name} is in UTF-16: save it as UTF-8")
        }
        start => refuse_lfs_pointer(start, path)?,
    }
    Ok(input)
}

pub fn refuse_lfs_pointer(start: &[u8], path: &Path) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let name = path.display();
        fail!(InvalidModel, "{name} is a Git LFS pointer: run `git lfs pull` to get the file");
    }
    Ok(())
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_reader(open(path)?).or_else(|problem| {
        fail!(InvalidModel, "{} is not valid: {problem}; fix or download it again", path.display())
    })
}

/// For a file that need not exist.
pub fn read_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read(path) } else { Ok(T::default()) }
}

/// The text with Unix line ends, as Python reads it.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    open(path)?.read_to_string(&mut text).map_err(Error::io("read", path))?;
    Ok(text.replace("\r\n", "\n"))
}
