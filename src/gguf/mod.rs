//! The GGUF container: metadata, and where each tensor's bytes are.

mod file;
mod identify;
mod metadata;
mod read;
mod shards;
mod tensor;
#[cfg(test)]
mod tests;
#[cfg(any(test, feature = "convert"))]
mod write;

use std::path::PathBuf;

pub use file::{GgufFile, Tensor};
#[cfg(feature = "convert")]
pub use identify::failed_download;
pub use metadata::{FromValue, Metadata, Number, NumberKind, Numbers, Strings, Value};
pub use read::Header;
pub use tensor::{TensorInfo, TensorType};
#[cfg(any(test, feature = "convert"))]
pub use write::Writer;

const MAGIC: [u8; 4] = *b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
/// For a key, a tensor's name, or a value that names something. Messages quote these.
const MAX_NAME_BYTES: usize = 256;
/// In all shards together. The largest real models have about 2,000.
const MAX_TENSORS: u64 = 1 << 16;

/// The header of a model: of one file, or of all its shards together.
#[derive(Clone, Debug)]
pub struct Gguf {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
    /// The files that `TensorInfo::shard` indexes.
    pub shards: Vec<PathBuf>,
}

/// The multiple of bytes at which each tensor starts.
fn alignment(metadata: &Metadata) -> crate::Result<u64> {
    let alignment = metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    if !alignment.is_power_of_two() || alignment > 1 << 30 {
        crate::error::fail!(
            InvalidModel,
            "general.alignment is {alignment}, not a power of two up to 2^30"
        );
    }
    Ok(alignment)
}
