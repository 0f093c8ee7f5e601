//! A tensor's entry in the header.

use std::fmt;

use nibmul_kernels::Format;

use crate::error::{Result, fail};

/// A tensor's type, numbered as in the file. It need not be one that we can compute with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorType(pub u32);

/// Types that we know only by name, for error messages.
#[rustfmt::skip]
const NAMED: [(u32, &str); 11] = [
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (34, "TQ1_0"), (35, "TQ2_0"), (41, "Q1_0"), (43, "F8_E4M3"),
];

impl TensorType {
    /// Only DeepSeek-V4's tables of experts have this.
    pub const I32: Self = Self(26);

    /// Whether its size is known, and some tensor may have it.
    pub fn is_supported(self) -> bool {
        self == Self::I32 || self.format().is_some()
    }

    pub fn format(self) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.gguf_type() == self.0)
    }
}

impl From<Format> for TensorType {
    fn from(format: Format) -> Self {
        Self(format.gguf_type())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.format(), NAMED.iter().find(|(id, _)| *id == self.0)) {
            (Some(format), _) => format.fmt(f),
            (None, Some((_, name))) => f.write_str(name),
            (None, None) => write!(f, "number {}", self.0),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// The row length comes first.
    pub shape: Vec<u64>,
    pub kind: TensorType,
    pub shard: usize,
    /// From the start of the shard.
    pub offset: u64,
    /// Zero if the type is not supported.
    pub bytes: u64,
}

impl TensorInfo {
    /// Describes a tensor that has no place in a file yet.
    pub fn new(name: String, shape: Vec<u64>, kind: TensorType) -> Result<Self> {
        // 2^56 keeps sums of sizes far from overflow.
        let weights = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size));
        let Some(weights) = weights.filter(|&weights| weights < 1 << 56) else {
            fail!(InvalidModel, "tensor {name:?} has the impossible shape {shape:?}");
        };
        let mut bytes = if kind == TensorType::I32 { 4 * weights } else { 0 };
        if let Some(format) = kind.format() {
            let (row, block) = (shape.first().copied().unwrap_or(1), format.block_len() as u64);
            if !row.is_multiple_of(block) {
                fail!(
                    InvalidModel,
                    "tensor {name:?} has rows of {row}, but {format} needs a multiple of {block}"
                );
            }
            bytes = weights / block * format.block_bytes() as u64;
        }
        Ok(Self { name, shape, kind, shard: 0, offset: 0, bytes })
    }

    /// The tensor's format, or an error that names its type.
    pub fn format(&self) -> Result<Format> {
        let Some(format) = self.kind.format() else {
            let supported: Vec<_> = Format::ALL.iter().map(Format::to_string).collect();
            fail!(
                Unsupported,
                "tensor {:?} has the unsupported type {}: use a file made of {}",
                self.name,
                self.kind,
                supported.join(", ")
            );
        };
        Ok(format)
    }
}
