//! Q3_K: 256 three-bit codes in sixteen sub-blocks, each with a six-bit scale.

use bytemuck::{Pod, Zeroable};

use super::q2_k::TwoBitCodes;
use super::{Half, Integers, Quantized, nibble};
use crate::encoding::Q8x256;

/// A weight is `d * (scale - 32) * (code - 4)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q3K {
    /// Bit `b` of byte `i` is the third bit of code `32 * b + i`.
    pub high: [u8; 32],
    pub low: TwoBitCodes,
    pub scales_low: [u8; 8],
    /// Byte `i` holds the top two bits of scales `i`, `i + 4`, `i + 8` and `i + 12`.
    pub scales_high: [u8; 4],
    pub d: Half,
}

impl Quantized for Q3K {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for (sub, scale) in block.scales.iter_mut().enumerate() {
            let high = self.scales_high[sub % 4] >> (sub / 4 * 2) & 3;
            *scale = (nibble(&self.scales_low, sub) | high << 4) as i8 - 32;
        }
        for (i, code) in block.codes.iter_mut().enumerate() {
            let high = (self.high[i % 32] >> (i / 32) & 1) as i8;
            *code = (self.low.get(i) | high << 2) - 4;
        }
        block
    }
}
