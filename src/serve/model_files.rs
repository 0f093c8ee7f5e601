//! Noticing that a model's file has changed, since its weights are read for as long as it runs.

use std::fs::{File, Metadata};
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::error::{Error, Result, fail};
use crate::gguf::Gguf;

pub struct ModelFiles(Vec<Shard>);

struct Shard {
    path: PathBuf,
    file: File,
    stamp: (u64, SystemTime),
}

fn stamp(metadata: io::Result<Metadata>) -> io::Result<(u64, SystemTime)> {
    metadata.and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

impl ModelFiles {
    pub fn open(gguf: &Gguf) -> Result<Self> {
        let open = |path: &PathBuf| {
            let file = File::open(path).map_err(Error::io("open", path))?;
            let stamp = stamp(file.metadata()).map_err(Error::io("read", path))?;
            Ok(Shard { path: path.clone(), file, stamp })
        };
        gguf.shards.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// Fails if a file was written to. One that was only renamed or removed still serves.
    pub fn check_contents(&self) -> Result<()> {
        self.check(|shard| shard.file.metadata())
    }

    /// Fails unless loading again would find the files that the header describes.
    pub fn check_paths(&self) -> Result<()> {
        self.check(|shard| shard.path.metadata())
    }

    fn check(&self, metadata: impl Fn(&Shard) -> io::Result<Metadata>) -> Result<()> {
        if self.0.iter().any(|shard| stamp(metadata(shard)).ok() != Some(shard.stamp)) {
            fail!(InvalidModel, "the model's file has changed: restart the server");
        }
        Ok(())
    }
}
