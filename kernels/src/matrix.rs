//! Weights as they lie in a GGUF file.

use std::ops::Range;

use crate::Format;

/// Rows of blocks, one after another, at any alignment.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) format: Format,
    pub(crate) columns: usize,
    pub(crate) row_bytes: usize,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// Views `bytes` as rows of `columns` weights.
    ///
    /// # Panics
    /// Panics unless `bytes` holds whole rows, and a row whole blocks.
    pub fn new(format: Format, columns: usize, bytes: &'a [u8]) -> Self {
        let row_bytes = format.bytes(columns);
        assert!(row_bytes > 0 && bytes.len().is_multiple_of(row_bytes), "bytes are not whole rows");
        Self { format, columns, row_bytes, bytes }
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of rows, which is the number of outputs.
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes
    }

    /// The number of weights in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Some of the rows.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let bytes = &self.bytes[rows.start * self.row_bytes..rows.end * self.row_bytes];
        Self { bytes, ..*self }
    }

    /// One row's bytes.
    pub fn row(&self, index: usize) -> &'a [u8] {
        self.slice(index..index + 1).bytes
    }
}
