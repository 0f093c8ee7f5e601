//! `/save` and `/load`.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use crate::cli::input;
use crate::cli::out_file::OutFile;
use crate::error::{Error, Result, fail};
use crate::text::ChatLog;

/// What a byte of a file may take while it is read, decoded and parsed.
const BYTES_TO_LOAD: u64 = 8;

/// The file that the user means by `name`. No shell has expanded it.
pub fn path(name: &str, last: Option<&Path>) -> Result<PathBuf> {
    match (name, last, Path::new(name).strip_prefix("~"), std::env::home_dir()) {
        ("", Some(last), ..) => Ok(last.into()),
        ("", ..) => fail!(InvalidInput, "name a file, such as chat.json"),
        (.., Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ => Ok(name.into()),
    }
}

/// Replaces an earlier chat once the new one is complete, and no other kind of file.
pub fn save(log: &ChatLog, path: &Path) -> Result<()> {
    if path.metadata().is_ok_and(|stat| stat.is_file() && stat.len() > 0) {
        let mut start = Vec::new();
        let read = File::open(path)
            .and_then(|file| file.take(ChatLog::START_BYTES as u64).read_to_end(&mut start));
        read.map_err(Error::io("read", path))?;
        if !ChatLog::is_start_of_file(&start) {
            fail!(InvalidInput, "{} exists and is not a chat: name another file", path.display());
        }
    }
    // A rename would pass over the mode that protects the file.
    if path.metadata().is_ok_and(|stat| stat.is_file() && stat.permissions().readonly()) {
        fail!(InvalidInput, "{} is read-only: name another file", path.display());
    }
    let mut out = OutFile::replacing(path)?;
    let mut writer = BufWriter::new(out.file());
    log.write(&mut writer).and_then(|()| writer.flush()).map_err(Error::io("write", path))?;
    drop(writer);
    out.commit()
}

/// `room` is the memory that a budget leaves for it.
pub fn load(path: &Path, room: Option<u64>) -> Result<ChatLog> {
    let text = input::read_at_most(Some(path), room.map(|bytes| bytes / BYTES_TO_LOAD))?;
    ChatLog::parse(&text).or_else(|problem| fail!(InvalidInput, "{}: {problem}", path.display()))
}
