//! Q2_K: 256 two-bit codes in sixteen sub-blocks, each with a four-bit scale and minimum.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized};
use crate::encoding::Q8x256;

/// Two halves of 128 codes. Byte `i` of a half holds its codes `i`, `i + 32`, `i + 64` and `i + 96`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct TwoBitCodes([[u8; 32]; 2]);

impl TwoBitCodes {
    pub(super) fn get(&self, i: usize) -> i8 {
        (self.0[i / 128][i % 32] >> (i % 128 / 32 * 2) & 3) as i8
    }
}

/// A weight is `d * scale * code - dmin * min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q2K {
    /// A sub-block's scale is in the low nibble, and its min in the high one.
    pub scales: [u8; 16],
    pub codes: TwoBitCodes,
    pub d: Half,
    pub dmin: Half,
}

impl Quantized for Q2K {
    type Input = Q8x256;
    const HAS_MIN: bool = true;

    fn integers(&self) -> Integers {
        Integers {
            scales: self.scales.map(|both| (both & 15) as i8),
            mins: self.scales.map(|both| (both >> 4) as i8),
            codes: std::array::from_fn(|i| self.codes.get(i)),
            ..Integers::new(self.d.get(), -self.dmin.get())
        }
    }
}
