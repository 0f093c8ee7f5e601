//! Opening a model that may be split over several files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{Gguf, Header, MAX_TENSORS, Metadata, TensorInfo, identify};
use crate::error::{Result, fail};

/// Real models have up to a few dozen.
const MAX_SHARDS: u32 = 1024;

impl Gguf {
    /// Reads the header of `path` and, if it is the first shard of several, those of the rest.
    pub fn open(path: &Path) -> Result<Self> {
        Self::join(path, |index, path| {
            (index == 0 || path.exists()).then(|| Header::open(path)).transpose()
        })
    }

    /// The same, wherever the files are. `read` gets a shard's index and path, and gives its
    /// header, or `None` if there is no such file.
    pub fn join(
        path: &Path,
        read: impl Fn(usize, &Path) -> Result<Option<Header>>,
    ) -> Result<Self> {
        let Some(Header { metadata, tensors }) = read(0, path)? else {
            fail!(InvalidModel, "{} is missing", path.display());
        };
        identify::refuse_companion(&metadata, path)?;
        let (index, count) = shard_position(&metadata)?;
        let mut gguf = Self { metadata, tensors, shards: vec![path.to_owned()] };
        if index != 0 {
            fail!(
                InvalidModel,
                "{} is shard {} of {count}: name the first one, which ends in {}",
                path.display(),
                index + 1,
                suffix(0, count)
            );
        }
        if count > 1 {
            let mut names = gguf.tensors.iter().map(|tensor| tensor.name.clone()).collect();
            for index in 1..count {
                let path = sibling(path, index, count)?;
                let header = read(index as usize, &path)?;
                gguf.add_shard(path, header, (index, count), &mut names)?;
            }
        }
        let found = gguf.tensors.len() as u64;
        match gguf.metadata.get::<u64>("split.tensors.count")? {
            Some(expected) if count > 1 && expected != found => fail!(
                InvalidModel,
                "the shards of {} hold {found} tensors instead of {expected}: download them again",
                path.display()
            ),
            _ => Ok(gguf),
        }
    }

    fn add_shard(
        &mut self,
        path: PathBuf,
        header: Option<Header>,
        position: (u64, u64),
        names: &mut HashSet<String>,
    ) -> Result<()> {
        let (name, number, count) = (path.display(), position.0 + 1, position.1);
        let Some(Header { metadata, tensors }) = header else {
            fail!(InvalidModel, "shard {number} of {count} is missing: download {name}");
        };
        if (self.tensors.len() + tensors.len()) as u64 > MAX_TENSORS {
            fail!(InvalidModel, "with {name}, the model has over {MAX_TENSORS} tensors");
        }
        let repeats = !tensors.iter().all(|tensor| names.insert(tensor.name.clone()));
        if shard_position(&metadata)? != position || repeats {
            fail!(InvalidModel, "{name} is not shard {number} of this model: download it again");
        }
        let shard = self.shards.len();
        self.tensors.extend(tensors.into_iter().map(|tensor| TensorInfo { shard, ..tensor }));
        self.shards.push(path);
        Ok(())
    }
}

/// This file's index among the shards, and their number.
fn shard_position(metadata: &Metadata) -> Result<(u64, u64)> {
    let index = metadata.get::<u32>("split.no")?.unwrap_or(0);
    let count = metadata.get::<u32>("split.count")?.unwrap_or(1);
    if count > MAX_SHARDS {
        fail!(InvalidModel, "the model claims {count} shards; at most {MAX_SHARDS} are supported");
    }
    Ok((index.into(), count.into()))
}

fn suffix(index: u64, count: u64) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// Links are not resolved: in the Hugging Face cache only the link has the shard's name.
fn sibling(first: &Path, index: u64, count: u64) -> Result<PathBuf> {
    let name = first.file_name().unwrap_or_default().to_string_lossy();
    let Some(stem) = name.strip_suffix(&suffix(0, count)) else {
        fail!(
            InvalidModel,
            "{} is the first of {count} shards; to find the others, its name must end in {}",
            first.display(),
            suffix(0, count)
        );
    };
    Ok(first.with_file_name(format!("{stem}{}", suffix(index, count))))
}
