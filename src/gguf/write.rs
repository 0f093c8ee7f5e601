//! Writing a file front to back, so that no tensor is ever held whole.

use std::io::{self, Read, Write};

use super::metadata::{ARRAY_ID, STRING_ID};
use super::{MAGIC, Metadata, TensorInfo, Value};

/// Writes the header at once, then takes the tensors' bytes in order, in pieces of any size.
pub struct Writer<W> {
    out: Counted<W>,
    alignment: u64,
    /// The bytes that each unfinished tensor still needs, the current one last.
    remaining: Vec<u64>,
}

impl<W: Write> Writer<W> {
    /// The tensors' `offset` and `shard` are ignored. `out` should be buffered.
    pub fn new(out: W, metadata: &Metadata, tensors: &[TensorInfo]) -> io::Result<Self> {
        let alignment = super::alignment(metadata).map_err(io::Error::other)?;
        let mut out = Counted { inner: out, position: 0 };
        out.bytes(&MAGIC)?;
        out.u32(3)?;
        out.u64(tensors.len() as u64)?;
        out.u64(metadata.iter().len() as u64)?;
        for (key, value) in metadata.iter() {
            out.string(key.as_bytes())?;
            out.value(value)?;
        }
        let mut offset = 0;
        for tensor in tensors {
            out.string(tensor.name.as_bytes())?;
            out.u32(tensor.shape.len() as u32)?;
            tensor.shape.iter().try_for_each(|&size| out.u64(size))?;
            out.u32(tensor.kind.0)?;
            out.u64(offset)?;
            offset += tensor.bytes.next_multiple_of(alignment);
        }
        out.pad(alignment)?;
        let remaining = tensors.iter().rev().map(|t| t.bytes).filter(|&bytes| bytes > 0).collect();
        Ok(Self { out, alignment, remaining })
    }

    /// Appends tensor data, padding wherever a tensor ends.
    pub fn write(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let Some(remaining) = self.remaining.last_mut() else {
                return Err(io::Error::other("more tensor data than the header declares"));
            };
            let (piece, rest) = data.split_at((*remaining).min(data.len() as u64) as usize);
            self.out.bytes(piece)?;
            *remaining -= piece.len() as u64;
            if *remaining == 0 {
                self.remaining.pop();
                self.out.pad(self.alignment)?;
            }
            data = rest;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.remaining.is_empty() {
            return Err(io::Error::other("less tensor data than the header declares"));
        }
        self.out.inner.flush()?;
        Ok(self.out.inner)
    }
}

struct Counted<W> {
    inner: W,
    position: u64,
}

impl<W: Write> Counted<W> {
    fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len() as u64;
        self.inner.write_all(bytes)
    }

    fn u32(&mut self, value: u32) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    fn string(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.u64(bytes.len() as u64)?;
        self.bytes(bytes)
    }

    fn array_header(&mut self, item_id: u32, count: usize) -> io::Result<()> {
        self.u32(ARRAY_ID)?;
        self.u32(item_id)?;
        self.u64(count as u64)
    }

    fn value(&mut self, value: &Value) -> io::Result<()> {
        match value {
            Value::Number(number) => {
                self.u32(number.kind as u32)?;
                self.bytes(&number.bits.to_le_bytes()[..number.kind.bytes()])
            }
            Value::String(string) => {
                self.u32(STRING_ID)?;
                self.string(string.as_bytes())
            }
            Value::Numbers(numbers) => {
                self.array_header(numbers.kind as u32, numbers.iter().len())?;
                self.bytes(&numbers.bytes)
            }
            Value::Strings(strings) => {
                self.array_header(STRING_ID, strings.len())?;
                strings.iter().try_for_each(|string| self.string(string))
            }
        }
    }

    fn pad(&mut self, alignment: u64) -> io::Result<()> {
        let padding = self.position.next_multiple_of(alignment) - self.position;
        self.position += io::copy(&mut io::repeat(0).take(padding), &mut self.inner)?;
        Ok(())
    }
}
