//! Q6_K: 256 six-bit codes in sixteen sub-blocks, each with a signed eight-bit scale.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized, nibble};
use crate::encoding::Q8x256;

/// A weight is `d * scale * (code - 32)`. The codes come in two halves of 128.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q6K {
    pub nibbles: [[u8; 64]; 2],
    /// Byte `i` of a half holds the top two bits of its codes `i`, `i + 32`, `i + 64` and `i + 96`.
    pub high: [[u8; 32]; 2],
    pub scales: [i8; 16],
    pub d: Half,
}

impl Quantized for Q6K {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers { scales: self.scales, ..Integers::new(self.d.get(), 0.0) };
        for (half, codes) in block.codes.chunks_exact_mut(128).enumerate() {
            for (i, code) in codes.iter_mut().enumerate() {
                let high = self.high[half][i % 32] >> (i / 32 * 2) & 3;
                *code = (nibble(&self.nibbles[half], i) | high << 4) as i8 - 32;
            }
        }
        block
    }
}
