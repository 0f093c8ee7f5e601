//! The weight formats: their bytes, and what those bytes mean.
//!
//! Every block type has alignment 1, because a GGUF file promises little more.

pub(crate) mod float;
pub(crate) mod iq4;
pub(crate) mod q4_0;
pub(crate) mod q4_k;
pub(crate) mod q5_0;
pub(crate) mod q5_k;
pub(crate) mod q6_k;
pub(crate) mod q8_0;

use bytemuck::{Pod, Zeroable};

use crate::encoding::Q8;

/// A way to store weights, named as in GGUF.
#[allow(non_camel_case_types, missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    IQ4_NL,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_XS,
}

/// Evaluates an expression with `$B` naming the block type of `$format`.
macro_rules! with_block {
    ($format:expr, $B:ident => $any:expr) => {
        $crate::format::with_block!($format, $B => float: $any, quantized: $any)
    };
    ($format:expr, $B:ident => float: $float:expr, quantized: $quantized:expr) => {{
        use $crate::format::*;
        match $format {
            Format::F32 => { type $B = float::F32; $float }
            Format::F16 => { type $B = float::F16; $float }
            Format::BF16 => { type $B = float::Bf16; $float }
            Format::Q4_0 => { type $B = q4_0::Q4_0; $quantized }
            Format::Q4_1 => { type $B = q4_0::Q4_1; $quantized }
            Format::Q5_0 => { type $B = q5_0::Q5_0; $quantized }
            Format::Q5_1 => { type $B = q5_0::Q5_1; $quantized }
            Format::Q8_0 => { type $B = q8_0::Q8_0; $quantized }
            Format::IQ4_NL => { type $B = iq4::Iq4Nl; $quantized }
            Format::Q4_K => { type $B = q4_k::Q4K; $quantized }
            Format::Q5_K => { type $B = q5_k::Q5K; $quantized }
            Format::Q6_K => { type $B = q6_k::Q6K; $quantized }
            Format::IQ4_XS => { type $B = iq4::Iq4Xs; $quantized }
        }
    }};
}
pub(crate) use with_block;

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::IQ4_NL,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_XS,
    ];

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

    /// Writes the block's `LEN` weights.
    fn dequantize(&self, values: &mut [f32]);
}

/// A quantized block as plain integers. With `g = i / 16`, weight `i` is
/// `d * scales[g] * codes[i] + m * mins[g]`.
pub(crate) struct Integers {
    pub d: f32,
    pub m: f32,
    pub scales: [i8; 16],
    pub mins: [i8; 16],
    pub codes: [i8; 256],
}

impl Integers {
    /// Zero codes, with unit scales and mins: formats fill in what they store.
    fn new(d: Half, m: f32) -> Self {
        Self { d: d.get(), m, scales: [1; 16], mins: [1; 16], codes: [0; 256] }
    }
}

/// A block of integer codes. `integers` is the format's definition.
pub(crate) trait Quantized: Pod {
    /// The block of activations that has as many values.
    type Input: Q8;
    /// Whether the format has the `m * mins` term.
    const HAS_MIN: bool = false;

    fn integers(&self) -> Integers;
}

impl<Q: Quantized> Block for Q {
    const LEN: usize = Q::Input::LEN;

    fn dequantize(&self, values: &mut [f32]) {
        let Integers { d, m, scales, mins, codes } = self.integers();
        for (i, (value, code)) in values.iter_mut().zip(codes).enumerate() {
            *value = d * f32::from(scales[i / 16]) * f32::from(code);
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
