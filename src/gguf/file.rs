//! The library's view of a GGUF: its tensors, for running kernels on real weights.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use nibmul_kernels::Format;

use super::Gguf;
use crate::error::{Error, Result, fail};

/// A GGUF file, or all the shards of one. It need not hold a model that nibmul can run.
#[derive(Clone, Debug)]
pub struct GgufFile {
    tensors: Vec<Tensor>,
    shards: Vec<PathBuf>,
}

/// A tensor's entry in a [`GgufFile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tensor {
    /// Its name in the file, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// The length of a row comes first, so a matrix is `[columns, rows]`.
    pub shape: Vec<u64>,
    /// How its weights are stored, or `None` for a type that nibmul has no kernels for.
    pub format: Option<Format>,
    entry: super::TensorInfo,
}

impl GgufFile {
    /// Reads the header at `path`, and none of the weights.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let Gguf { tensors, shards, .. } = Gguf::open(path.as_ref())?;
        let tensor = |entry: super::TensorInfo| Tensor {
            name: entry.name.clone(),
            shape: entry.shape.clone(),
            format: entry.kind.format(),
            entry,
        };
        Ok(Self { tensors: tensors.into_iter().map(tensor).collect(), shards })
    }

    /// Every tensor, in the header's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Reads one tensor's bytes as the file holds them, which is how
    /// [`Matrix::new`](nibmul_kernels::Matrix::new) takes them. No memory budget covers this.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Some(Tensor { entry, .. }) = self.tensors.iter().find(|it| it.name == name) else {
            fail!(InvalidInput, "the file has no tensor {name:?}");
        };
        entry.format()?;
        let (path, mut bytes) = (&self.shards[entry.shard], Vec::new());
        let mut read = || {
            bytes.try_reserve_exact(entry.bytes as usize)?;
            bytes.resize(entry.bytes as usize, 0);
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(entry.offset))?;
            file.read_exact(&mut bytes)
        };
        read().map_err(Error::io("read", path))?;
        Ok(bytes)
    }
}
