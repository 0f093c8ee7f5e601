//! Q4_0 and Q4_1: 32 four-bit codes, centred on zero or lifted by a minimum.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized, nibble};
use crate::encoding::Q8x32;

/// A weight is `d * (code - 8)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4_0 {
    pub d: Half,
    pub nibbles: [u8; 16],
}

/// A weight is `d * code + min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4_1 {
    pub d: Half,
    pub min: Half,
    pub nibbles: [u8; 16],
}

impl Quantized for Q4_0 {
    type Input = Q8x32;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for i in 0..32 {
            block.codes[i] = nibble(&self.nibbles, i) as i8 - 8;
        }
        block
    }
}

impl Quantized for Q4_1 {
    type Input = Q8x32;
    const HAS_MIN: bool = true;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), self.min.get());
        for i in 0..32 {
            block.codes[i] = nibble(&self.nibbles, i) as i8;
        }
        block
    }
}
