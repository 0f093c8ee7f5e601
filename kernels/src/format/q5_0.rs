//! Q5_0 and Q5_1: 32 five-bit codes, centred on zero or lifted by a minimum.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized, nibble};
use crate::encoding::Q8x32;

/// The low four bits of each code, and its fifth as bit `i` of `high`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FiveBitCodes {
    pub high: [u8; 4],
    pub nibbles: [u8; 16],
}

impl FiveBitCodes {
    fn get(&self, i: usize) -> i8 {
        (nibble(&self.nibbles, i) | (self.high[i / 8] >> (i % 8) & 1) << 4) as i8
    }
}

/// A weight is `d * (code - 16)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q5_0 {
    pub d: Half,
    pub codes: FiveBitCodes,
}

/// A weight is `d * code + min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q5_1 {
    pub d: Half,
    pub min: Half,
    pub codes: FiveBitCodes,
}

impl Quantized for Q5_0 {
    type Input = Q8x32;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for i in 0..32 {
            block.codes[i] = self.codes.get(i) - 16;
        }
        block
    }
}

impl Quantized for Q5_1 {
    type Input = Q8x32;
    const HAS_MIN: bool = true;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), self.min.get());
        for i in 0..32 {
            block.codes[i] = self.codes.get(i);
        }
        block
    }
}
