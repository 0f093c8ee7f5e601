//! The weight formats: their bytes, and what those bytes mean.
//!
//! Every block type has alignment 1, because a GGUF file promises little more.

pub(crate) mod float;
pub(crate) mod fp4;
pub(crate) mod grids;
pub(crate) mod iq1;
pub(crate) mod iq2;
pub(crate) mod iq3;
pub(crate) mod iq4;
pub(crate) mod q2_0;
pub(crate) mod q2_k;
pub(crate) mod q3_k;
pub(crate) mod q4_0;
pub(crate) mod q4_k;
pub(crate) mod q5_0;
pub(crate) mod q5_k;
pub(crate) mod q6_k;
pub(crate) mod q8_0;
mod signs;
pub(crate) mod table;

use bytemuck::{Pod, Zeroable};
pub use table::Format;
pub(crate) use table::with_block;

use crate::Encoding;
use crate::encoding::Q8;

impl Format {
    /// The form in which these weights take their activations.
    pub fn encoding(self) -> Encoding {
        with_block!(self, B => B::ENCODING)
    }

    /// For the GPU's kernels: the levels and the 16-bit entries of an IQ format's grid. Weight `i`
    /// of an entry is the level that its `i`th field picks, of 4 bits in IQ3 and otherwise of 2.
    #[doc(hidden)]
    pub fn grid(self) -> Option<(&'static [i8], &'static [u16])> {
        Some(match self {
            Self::IQ3_S => (grids::IQ3_S.levels, &grids::IQ3_S.entries),
            Self::IQ3_XXS => (grids::IQ3_XXS.levels, &grids::IQ3_XXS.entries),
            Self::IQ2_S => (grids::IQ2_S.levels, &grids::IQ2_S.entries),
            Self::IQ2_XS => (grids::IQ2_XS.levels, &grids::IQ2_XS.entries),
            Self::IQ2_XXS => (grids::IQ2_XXS.levels, &grids::IQ2_XXS.entries),
            Self::IQ1_S | Self::IQ1_M => (grids::IQ1.levels, &grids::IQ1.entries),
            _ => return None,
        })
    }

    /// Weights in one block. A row's length must be a multiple of it.
    pub fn block_len(self) -> usize {
        with_block!(self, B => B::LEN)
    }

    /// Bytes in one block.
    pub fn block_bytes(self) -> usize {
        with_block!(self, B => size_of::<B>())
    }

    /// Bytes that hold `len` weights, which must be whole blocks.
    pub fn bytes(self, len: usize) -> usize {
        assert!(len.is_multiple_of(self.block_len()), "{len} weights are not whole {self} blocks");
        len / self.block_len() * self.block_bytes()
    }

    /// Expands whole blocks into `values`.
    ///
    /// # Panics
    /// Panics unless `bytes` holds exactly `values.len()` weights.
    pub fn dequantize(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()), "bytes and values differ in length");
        with_block!(self, B => {
            let blocks: &[B] = bytemuck::cast_slice(bytes);
            for (block, values) in blocks.iter().zip(values.chunks_exact_mut(B::LEN)) {
                block.dequantize(values);
            }
        })
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

/// The unit in which a format stores weights.
pub(crate) trait Block: Pod {
    const LEN: usize;
    const ENCODING: Encoding = Encoding::F32;

    /// Writes the block's `LEN` weights.
    fn dequantize(&self, values: &mut [f32]);
}

/// A quantized block as plain integers. With `g = i / 16`, weight `i` is
/// `d * scales[g] * codes[i] + m * mins[g]`.
pub(crate) struct Integers {
    /// One for each [span](Quantized::SPAN).
    pub d: [f32; 4],
    pub m: f32,
    pub scales: [i8; 16],
    pub mins: [i8; 16],
    pub codes: [i8; 256],
}

impl Integers {
    /// Zero codes, with unit scales and mins: formats fill in what they store.
    fn new(d: f32, m: f32) -> Self {
        Self { d: [d; 4], m, scales: [1; 16], mins: [1; 16], codes: [0; 256] }
    }
}

/// A block of integer codes. `integers` is the format's definition.
pub(crate) trait Quantized: Pod {
    type Input: Q8;
    /// The weights in a *span*: a run that has one factor `d`, and meets activations of one scale.
    /// Its products are summed as integers. Most blocks are a single span.
    const SPAN: usize = Self::Input::LEN;
    const SPANS: usize = 1;
    /// Whether the format has the `m * mins` term.
    const HAS_MIN: bool = false;

    fn integers(&self) -> Integers;
}

impl<Q: Quantized> Block for Q {
    const LEN: usize = Q::SPANS * Q::SPAN;
    const ENCODING: Encoding = Q::Input::ENCODING;

    fn dequantize(&self, values: &mut [f32]) {
        let Integers { d, m, scales, mins, codes } = self.integers();
        for (i, (value, code)) in values.iter_mut().zip(codes).enumerate() {
            *value = d[i / Q::SPAN] * f32::from(scales[i / 16]) * f32::from(code);
            if Q::HAS_MIN {
                *value += m * f32::from(mins[i / 16]);
            }
        }
    }
}

/// A little-endian half-precision number at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Half([u8; 2]);

impl Half {
    #[inline]
    pub fn get(self) -> f32 {
        half::f16::from_le_bytes(self.0).to_f32()
    }
}

/// Code `i` of a run whose first half is in the low nibbles of `bytes` and second half in the high.
fn nibble(bytes: &[u8], i: usize) -> u8 {
    if i < bytes.len() { bytes[i] & 15 } else { bytes[i - bytes.len()] >> 4 }
}
