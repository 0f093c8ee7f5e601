//! A model to convert, whatever its files' format: metadata, and where each weight is.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use nibmul_kernels::Format;

use super::Limits;
use crate::error::{Error, Result};
use crate::gguf::Metadata;
use crate::sys;

pub struct Source {
    pub metadata: Metadata,
    pub files: Vec<SourceFile>,
    pub tensors: Vec<SourceTensor>,
    /// How many threads the budget leaves room for.
    pub threads: usize,
}

pub struct SourceFile {
    pub path: PathBuf,
    pub file: File,
}

pub struct SourceTensor {
    /// The name and shape in the GGUF.
    pub name: String,
    pub shape: Vec<u64>,
    /// The format to write, if this is not a tensor to quantize.
    pub unquantized: Format,
    pub weights: Weights,
}

pub enum Weights {
    Stored(Stored, Order),
    Computed(Vec<f32>),
}

/// Where a tensor of floats starts.
#[derive(Clone, Copy)]
pub struct Stored {
    pub file: usize,
    pub offset: u64,
    pub format: Format,
}

/// How a GGUF tensor's weights are drawn from the stored ones.
#[derive(Clone, Copy)]
pub enum Order {
    Same,
    /// In each head, rows `i` and `i + head_rows / 2` become rows `2i` and `2i + 1`: these are
    /// the pairs that RoPE rotates in transformers and in GGUF.
    RotaryPairs {
        row_len: u64,
        head_rows: u64,
    },
    /// Of each two matrices of `len` weights, the first (0) or the second (1).
    EveryOther {
        len: u64,
        which: u64,
    },
}

impl Order {
    /// The stored position of weight `index`, and how many lie in order from there.
    fn locate(self, index: u64) -> (u64, u64) {
        match self {
            Self::Same => (index, u64::MAX),
            Self::RotaryPairs { row_len, head_rows } => {
                let (row, column) = (index / row_len, index % row_len);
                let in_head = row % head_rows;
                let stored_row = row - in_head + in_head / 2 + in_head % 2 * (head_rows / 2);
                (stored_row * row_len + column, row_len - column)
            }
            Self::EveryOther { len, which } => {
                ((index / len * 2 + which) * len + index % len, len - index % len)
            }
        }
    }
}

impl SourceFile {
    pub fn open(path: &Path, limits: &Limits) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        if limits.memory.is_some() {
            sys::disable_read_ahead(&file);
        }
        Ok(Self { path: path.into(), file })
    }

    pub fn read(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        let failed = Error::io("read", &self.path);
        while !buffer.is_empty() {
            match sys::read_at(&self.file, buffer, offset) {
                Ok(0) => return Err(failed(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => (buffer, offset) = (&mut buffer[count..], offset + count as u64),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(())
    }
}

impl Source {
    /// Fills `values` from weight `start` on. `scratch` must be as large as `values`.
    pub fn read(
        &self,
        tensor: &SourceTensor,
        start: u64,
        values: &mut [f32],
        scratch: &mut [u8],
    ) -> Result<()> {
        let (stored, order) = match &tensor.weights {
            Weights::Stored(stored, order) => (stored, order),
            Weights::Computed(all) => {
                values.copy_from_slice(&all[start as usize..][..values.len()]);
                return Ok(());
            }
        };
        let (format, mut done) = (stored.format, 0);
        while done < values.len() {
            let (position, in_order) = order.locate(start + done as u64);
            let count = in_order.min((values.len() - done) as u64) as usize;
            let bytes = &mut scratch[..format.bytes(count)];
            let offset = stored.offset + position * format.block_bytes() as u64;
            self.files[stored.file].read(bytes, offset)?;
            format.dequantize(bytes, &mut values[done..][..count]);
            done += count;
        }
        Ok(())
    }

    pub fn drop_cached(&self) {
        self.files.iter().for_each(|source| sys::drop_cached(&source.file, 0, 0));
    }
}

/// Whether two tensors of `count` weights hold the same values, in whatever formats.
pub fn are_equal(
    files: &[SourceFile],
    tensors: [Stored; 2],
    count: u64,
    limits: &Limits,
) -> Result<bool> {
    // The three buffers are smaller than one thread's in the pipeline, which has not started.
    const PIECE: usize = 1 << 15;
    let mut scratch = vec![0; Format::F32.bytes(PIECE)];
    let mut pieces = [vec![0.0; PIECE], vec![0.0; PIECE]];
    for start in (0..count).step_by(PIECE) {
        let len = (count - start).min(PIECE as u64) as usize;
        for (Stored { file, offset, format }, values) in tensors.into_iter().zip(&mut pieces) {
            let bytes = &mut scratch[..format.bytes(len)];
            files[file].read(bytes, offset + start * format.block_bytes() as u64)?;
            format.dequantize(bytes, &mut values[..len]);
            if limits.memory.is_some() && start.is_multiple_of(8 * PIECE as u64) {
                sys::drop_cached(&files[file].file, 0, 0);
            }
        }
        if pieces[0][..len] != pieces[1][..len] {
            return Ok(false);
        }
    }
    Ok(true)
}
