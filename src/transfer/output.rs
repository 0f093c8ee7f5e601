//! Writing files that appear whole or not at all, and that stay out of the page cache.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::Limits;
use crate::error::{Error, Result, fail};
use crate::size::MIB;
use crate::sys;

/// Under a budget, the most of one file that is left in the page cache at a time.
pub const CACHED_BYTES: u64 = 8 * MIB;

const STAGED_SUFFIX: &str = ".nibmul-partial";

/// A file under a temporary name, which is removed unless it is committed.
pub struct Staged {
    temporary: PathBuf,
    destination: PathBuf,
    _on_signal: Option<sys::RemovedOnSignal>,
}

impl Staged {
    /// The file is locked while it is open, which tells it from one that a killed process left.
    pub fn create(destination: &Path) -> Result<(Self, File)> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let Some(name) = destination.file_name() else {
            fail!(InvalidInput, "{} is not a file's name", destination.display());
        };
        let mut prefix = name.to_owned();
        prefix.push(".");
        remove_abandoned(destination, &prefix);
        loop {
            let (mut name, serial) = (prefix.clone(), SERIAL.fetch_add(1, Ordering::Relaxed));
            name.push(format!("{}-{serial}{STAGED_SUFFIX}", std::process::id()));
            let temporary = destination.with_file_name(name);
            let _on_signal = sys::RemovedOnSignal::new(&temporary);
            match File::create_new(&temporary) {
                Ok(file) => {
                    // Where there are no locks, nothing is taken for abandoned either.
                    let _ = file.lock();
                    return Ok((
                        Self { temporary, destination: destination.into(), _on_signal },
                        file,
                    ));
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(Error::io("create", destination)(error)),
            }
        }
    }

    /// Gives the file its real name. It must have been synced.
    pub fn commit(self) -> Result<()> {
        fs::rename(&self.temporary, &self.destination)
            .map_err(Error::io("create", &self.destination))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}

fn remove_abandoned(destination: &Path, prefix: &OsString) {
    let folder = destination.with_file_name(".");
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().into_encoded_bytes();
        if name.starts_with(prefix.as_encoded_bytes())
            && name.ends_with(STAGED_SUFFIX.as_bytes())
            && entry.metadata().is_ok_and(|stat| stat.is_file() && !may_be_new(&stat))
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Whether its maker may be about to lock it.
fn may_be_new(stat: &fs::Metadata) -> bool {
    let age = stat.modified().ok().and_then(|time| time.elapsed().ok());
    stat.len() == 0 && age.is_none_or(|age| age < Duration::from_secs(60))
}

/// A file that, under a budget, goes to the disk and leaves the page cache as it is written.
pub struct PacedFile {
    file: File,
    budgeted: bool,
    unsynced_bytes: u64,
}

impl PacedFile {
    pub fn new(file: File, limits: &Limits) -> Self {
        Self { file, budgeted: limits.memory.is_some(), unsynced_bytes: 0 }
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        if self.budgeted {
            sys::drop_cached(&self.file, 0, 0);
        }
        self.unsynced_bytes = 0;
        Ok(())
    }
}

impl Write for PacedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.budgeted && self.unsynced_bytes >= CACHED_BYTES {
            self.sync()?;
        }
        let written = self.file.write(bytes)?;
        self.unsynced_bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_file_is_abandoned_only_once_it_is_old() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = [1, 2].map(|id| folder.path().join(format!("out.{id}-0{STAGED_SUFFIX}")));
        File::create(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        File::create(&new).unwrap();
        Staged::create(&folder.path().join("out")).unwrap();
        assert_eq!((old.exists(), new.exists()), (false, true));
    }
}
