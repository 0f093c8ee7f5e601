//! Finding a folder's safetensors files, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nibmul_kernels::Format;
use safetensors::Dtype;
use serde::Deserialize;

use super::json;
use super::source::{SourceFile, Stored};
use crate::error::{Error, Result, excerpt, fail};
use crate::gguf::failed_download;

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// Real headers stay under 200 KiB.
const MAX_HEADER_BYTES: u64 = 2 << 20;

/// The names of the files that hold the weights, which need not be there yet.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let path = folder.join(INDEX);
    if folder.join(SINGLE).exists() || !path.exists() {
        return Ok(vec![SINGLE.into()]);
    }
    let names: BTreeSet<_> = json::read::<Index>(&path)?.weight_map.into_values().collect();
    let is_plain = |name: &str| name.ends_with(".safetensors") && !name.contains(['/', '\\', ':']);
    if let Some(name) = names.iter().find(|name| !is_plain(name)) {
        let index = path.display();
        fail!(InvalidModel, "{index} names {name:?}, which is not a safetensors file beside it");
    }
    Ok(names.into_iter().collect())
}

struct Entry {
    file: usize,
    offset: u64,
    dtype: Dtype,
    shape: Vec<u64>,
}

/// The tensors of all files that have not been taken yet.
pub struct Tensors(BTreeMap<String, Entry>);

impl Tensors {
    pub fn read(files: &[SourceFile]) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for (file, source) in files.iter().enumerate() {
            let (header, data_start) = header(source)?;
            for (name, info) in header.tensors() {
                if entries.contains_key(&name) {
                    fail!(InvalidModel, "tensor {name:?} is in two of the model's files");
                }
                let offset = data_start + info.data_offsets.0 as u64;
                let shape = info.shape.iter().map(|&size| size as u64).collect();
                entries.insert(name, Entry { file, offset, dtype: info.dtype, shape });
            }
        }
        Ok(Self(entries))
    }

    /// Removes a tensor, which must hold floats in `shape`. The row length comes last.
    pub fn take(&mut self, name: &str, shape: &[u64]) -> Result<Stored> {
        let Some(entry) = self.0.remove(name) else {
            fail!(InvalidModel, "the weights lack {name}, which config.json calls for");
        };
        let format = match entry.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => fail!(Unsupported, "{name} is {other}: use a model in BF16, F16 or F32"),
        };
        if entry.shape != shape {
            let found = entry.shape;
            fail!(InvalidModel, "{name} has the shape {found:?}, but config.json gives {shape:?}");
        }
        Ok(Stored { file: entry.file, offset: entry.offset, format })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

/// The file's table of tensors, all of which lie inside it, and where their data starts.
fn header(source: &SourceFile) -> Result<(safetensors::tensor::Metadata, u64)> {
    let name = source.path.display();
    let file_bytes = source.file.metadata().map_err(Error::io("read", &source.path))?.len();
    let expect = |needed: u64| {
        if needed > file_bytes {
            fail!(
                InvalidModel,
                "{name} is truncated or damaged: it has {file_bytes} bytes but needs at least \
                 {needed}; download it again"
            );
        }
        Ok(())
    };
    let start = &mut [0; 256][..file_bytes.min(256) as usize];
    source.read(start, 0)?;
    if let Some(what) = failed_download(start) {
        fail!(InvalidModel, "{name} is not a safetensors file: {what}");
    }
    expect(8)?;
    let header_bytes = u64::from_le_bytes(*start.first_chunk().expect("there are 8 bytes"));
    if header_bytes > MAX_HEADER_BYTES {
        fail!(InvalidModel, "{name} is not a safetensors file: download it again");
    }
    let data_start = 8 + header_bytes;
    expect(data_start)?;
    let mut text = vec![0; header_bytes as usize];
    source.read(&mut text, 8)?;
    // The crate checks that the tensors have their shapes' sizes, and follow one another.
    let header: safetensors::tensor::Metadata =
        serde_json::from_slice(&text).or_else(|problem| {
            fail!(InvalidModel, "{name} is damaged: {}; download it again", excerpt(problem))
        })?;
    expect(data_start.saturating_add(header.data_len() as u64))?;
    Ok((header, data_start))
}
