//! Reading one file's header. Every length is checked before anything is allocated for it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use super::metadata::{ARRAY_ID, STRING_ID};
use super::{
    MAGIC, MAX_NAME_BYTES, MAX_TENSORS, Metadata, Number, NumberKind, Numbers, Strings, TensorInfo,
    TensorType, Value, identify,
};
use crate::error::{Error, Result, fail};
use crate::sys;

// The largest real headers have 11 MiB and about 60 keys.
const MAX_HEADER_BYTES: u64 = 96 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 8;

/// One file's metadata and tensors, all of which lie inside it.
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    pub fn open(path: &Path) -> Result<Self> {
        let stat = path.metadata().map_err(Error::io("open", path))?;
        if !stat.is_file() {
            let kind = if stat.is_dir() { "a folder" } else { "a pipe or a device" };
            fail!(InvalidModel, "{} is {kind}, not a GGUF file", path.display());
        }
        let file = File::open(path).map_err(Error::io("open", path))?;
        // Read-ahead would pull weights into the page cache, outside any budget.
        sys::disable_read_ahead(&file);
        Self::read(BufReader::with_capacity(256 << 10, file), path, stat.len())
    }

    /// Reads no more of `input` than the header. `path` is only for messages.
    pub fn read(input: impl BufRead, path: &Path, file_bytes: u64) -> Result<Self> {
        let mut reader = Reader { input, path, position: 0, file_bytes };
        reader.signature()?;
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        let metadata = reader.metadata(key_count)?;
        let mut tensors = reader.tensors(tensor_count)?;
        reader.place(&mut tensors, super::alignment(&metadata)?)?;
        Ok(Self { metadata, tensors })
    }
}

struct Reader<'a, R> {
    input: R,
    path: &'a Path,
    position: u64,
    file_bytes: u64,
}

impl<R: BufRead> Reader<'_, R> {
    fn damaged<T>(&self, problem: impl std::fmt::Display) -> Result<T> {
        fail!(InvalidModel, "{} is damaged: {problem}; download it again", self.path.display())
    }

    fn truncated<T>(&self, needed: u64) -> Result<T> {
        fail!(
            InvalidModel,
            "{} is truncated or damaged: it has {} bytes but needs at least {needed}; \
             download it again",
            self.path.display(),
            self.file_bytes
        )
    }

    /// Checks that the header can hold `count` more items of `item_bytes` each.
    fn expect(&self, count: u64, item_bytes: u64) -> Result<usize> {
        let end = self.position.saturating_add(count.saturating_mul(item_bytes));
        if end > self.file_bytes {
            return self.truncated(end);
        }
        if end > MAX_HEADER_BYTES {
            return self.damaged(format!("its header is over {} MiB", MAX_HEADER_BYTES >> 20));
        }
        Ok(count as usize)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64, 1)?;
        self.position += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(Error::io("read", self.path))
    }

    fn u32(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn append_string(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let (start, len) = (bytes.len(), self.u64()?);
        bytes.resize(start + self.expect(len, 1)?, 0);
        self.fill(&mut bytes[start..])
    }

    fn string(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        self.append_string(&mut bytes)?;
        String::from_utf8(bytes).or_else(|_| {
            self.damaged(format!("the text before byte {} is not UTF-8", self.position))
        })
    }

    fn name(&mut self) -> Result<String> {
        let (start, name) = (self.position, self.string()?);
        if name.len() > MAX_NAME_BYTES {
            return self
                .damaged(format!("the name at byte {start} is over {MAX_NAME_BYTES} bytes"));
        }
        Ok(name)
    }

    fn signature(&mut self) -> Result<()> {
        let path = self.path.display();
        let start = self.input.fill_buf().map_err(Error::io("read", self.path))?;
        if start.is_empty() || !MAGIC.starts_with(&start[..start.len().min(4)]) {
            let what = identify::describe(&start[..start.len().min(1024)]);
            fail!(InvalidModel, "{path} is not a GGUF file: {what}");
        }
        self.u32()?;
        match self.u32()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 1..=3) => {
                fail!(Unsupported, "{path} is a big-endian GGUF: get the little-endian one")
            }
            version => {
                fail!(Unsupported, "{path} is GGUF version {version}; 2 and 3 are supported")
            }
        }
    }

    fn metadata(&mut self, count: u64) -> Result<Metadata> {
        if count > MAX_KEYS {
            return self.damaged(format!("it claims {count} metadata keys"));
        }
        let mut metadata = Metadata::default();
        for _ in 0..count {
            let key = self.name()?;
            let value = self.value(&key)?;
            if metadata.set(&key, value).is_some() {
                return self.damaged(format!("the key {key:?} appears twice"));
            }
        }
        Ok(metadata)
    }

    fn number_kind(&self, id: u32, key: &str) -> Result<NumberKind> {
        match NumberKind::from_id(id) {
            Some(kind) => Ok(kind),
            None if id == ARRAY_ID => self.damaged(format!("{key:?} is a nested array")),
            None => self.damaged(format!("{key:?} has the unknown value type {id}")),
        }
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        match self.u32()? {
            STRING_ID => self.string().map(Value::String),
            ARRAY_ID => self.array(key),
            id => {
                let kind = self.number_kind(id, key)?;
                let bytes = &mut [0; 8][..kind.bytes()];
                self.fill(bytes)?;
                Ok(Value::Number(Number::from_bytes(kind, bytes)))
            }
        }
    }

    fn array(&mut self, key: &str) -> Result<Value> {
        let (id, count) = (self.u32()?, self.u64()?);
        if id == STRING_ID {
            let ends = Vec::with_capacity(self.expect(count, 8)?);
            let mut strings = Strings { bytes: Vec::new(), ends };
            for _ in 0..count {
                self.append_string(&mut strings.bytes)?;
                strings.ends.push(strings.bytes.len() as u32);
            }
            return Ok(Value::Strings(strings));
        }
        let kind = self.number_kind(id, key)?;
        let mut bytes = vec![0; self.expect(count, kind.bytes() as u64)? * kind.bytes()];
        self.fill(&mut bytes)?;
        Ok(Value::Numbers(Numbers { kind, bytes }))
    }

    fn tensors(&mut self, count: u64) -> Result<Vec<TensorInfo>> {
        if count > MAX_TENSORS {
            return self.damaged(format!("it claims {count} tensors"));
        }
        let mut tensors = Vec::new();
        for _ in 0..count {
            let (name, dimensions) = (self.name()?, self.u32()?);
            if dimensions > MAX_DIMENSIONS {
                return self.damaged(format!("tensor {name:?} has {dimensions} dimensions"));
            }
            let shape = (0..dimensions).map(|_| self.u64()).collect::<Result<_>>()?;
            let tensor = TensorInfo::new(name, shape, TensorType(self.u32()?))?;
            tensors.push(TensorInfo { offset: self.u64()?, ..tensor });
        }
        Ok(tensors)
    }

    /// Makes the offsets absolute, and checks that the tensors are distinct and inside the file.
    fn place(&self, tensors: &mut [TensorInfo], alignment: u64) -> Result<()> {
        let data_start = self.position.next_multiple_of(alignment);
        for tensor in tensors.iter_mut() {
            if !tensor.offset.is_multiple_of(alignment) {
                return self.damaged(format!("tensor {:?} is not aligned", tensor.name));
            }
            tensor.offset = tensor.offset.saturating_add(data_start);
        }
        let mut in_order: Vec<_> = tensors.iter().collect();
        in_order.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
        let (mut names, mut end) = (HashSet::new(), self.position);
        for tensor in in_order {
            if !names.insert(&tensor.name) {
                return self.damaged(format!("tensor {:?} appears twice", tensor.name));
            }
            if tensor.offset < end {
                return self.damaged(format!("tensor {:?} overlaps another", tensor.name));
            }
            end = tensor.offset.saturating_add(tensor.bytes);
        }
        // Writers pad the last tensor fully or not at all, so a part of the padding shows a cut.
        let padded = end.checked_next_multiple_of(alignment).unwrap_or(end);
        match self.file_bytes {
            bytes if bytes < end => self.truncated(end),
            bytes if bytes > end && bytes < padded => self.truncated(padded),
            _ => Ok(()),
        }
    }
}
