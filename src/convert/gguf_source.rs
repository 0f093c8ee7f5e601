//! An unquantized GGUF as the source of a conversion.

use std::path::Path;

use nibmul_kernels::Format;

use super::source::{Order, Source, SourceFile, SourceTensor, Stored, Weights};
use super::{Limits, memory};
use crate::error::{Result, fail};
use crate::gguf::{Gguf, TensorInfo};

pub fn open(path: &Path, limits: &Limits) -> Result<Source> {
    let Gguf { mut metadata, tensors, shards } = Gguf::open(path)?;
    let threads = memory::threads(limits, metadata.heap_bytes() as u64)?;
    if tensors.is_empty() {
        fail!(InvalidModel, "{} holds no weights, so there is nothing to convert", path.display());
    }
    // The output is one file.
    for key in ["split.no", "split.count", "split.tensors.count"] {
        metadata.remove(key);
    }
    let describe = |TensorInfo { name, shape, kind, shard, offset, .. }| {
        let Some(format @ (Format::F32 | Format::F16 | Format::BF16)) = kind.format() else {
            fail!(
                Unsupported,
                "{} is already quantized (tensor {name:?} is {kind}): run it as it is, or \
                 convert from an F16, BF16 or F32 file",
                path.display()
            );
        };
        let weights = Weights::Stored(Stored { file: shard, offset, format }, Order::Same);
        Ok(SourceTensor { name, shape, unquantized: format, weights })
    };
    Ok(Source {
        metadata,
        tensors: tensors.into_iter().map(describe).collect::<Result<_>>()?,
        files: shards.iter().map(|path| SourceFile::open(path, limits)).collect::<Result<_>>()?,
        threads,
    })
}
