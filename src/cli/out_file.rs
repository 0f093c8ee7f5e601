//! A result file that appears only when it is complete.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, fail};
use crate::generate::ModelSpec;
use crate::transfer::Staged;

pub struct OutFile {
    path: PathBuf,
    file: File,
    /// `None` for a pipe or a device, which must be written to and not replaced.
    staged: Option<Staged>,
}

impl OutFile {
    pub fn create(path: &Path, model: &ModelSpec) -> Result<Self> {
        let target = path.canonicalize().ok();
        if target.is_some()
            && model.catalog.shards.iter().any(|shard| shard.canonicalize().ok() == target)
        {
            fail!(InvalidInput, "{} is the model itself: name another file", path.display());
        }
        Self::replacing(path)
    }

    /// The same, for a caller that has made sure of what is at `path`.
    pub fn replacing(path: &Path) -> Result<Self> {
        let target = path.canonicalize().ok();
        let (staged, file) = if path.metadata().is_ok_and(|stat| !stat.is_file()) {
            (None, File::options().write(true).open(path).map_err(Error::io("write", path))?)
        } else {
            let (staged, file) = Staged::create(target.as_deref().unwrap_or(path))?;
            // A private file must stay private. This fails on file systems that have no modes.
            let _ = path.metadata().and_then(|old| file.set_permissions(old.permissions()));
            (Some(staged), file)
        };
        Ok(Self { path: path.into(), file, staged })
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(Error::io("write", &self.path))
    }

    pub fn commit(self) -> Result<()> {
        let Some(staged) = self.staged else { return Ok(()) };
        self.file.sync_data().map_err(Error::io("write", &self.path))?;
        staged.commit()
    }
}
