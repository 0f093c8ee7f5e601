//! MXFP4 and NVFP4: four-bit E2M1 floats, under factors that are eight-bit floats.
//!
//! Twice an E2M1 number is an integer, so the codes are doubled and the factors halved.

use bytemuck::{Pod, Zeroable};

use super::{Integers, Quantized, nibble};
use crate::encoding::Q8x32;

pub(crate) const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// 32 weights. A weight is `2^(exponent - 128) * LEVELS[index]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Mxfp4 {
    pub exponent: u8,
    pub nibbles: [u8; 16],
}

/// Four spans of 16 weights, each with an unsigned E4M3 factor.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Nvfp4 {
    pub factors: [u8; 4],
    pub nibbles: [[u8; 8]; 4],
}

impl Quantized for Mxfp4 {
    type Input = Q8x32;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(libm::scalbnf(1.0, i32::from(self.exponent) - 128), 0.0);
        for i in 0..32 {
            block.codes[i] = LEVELS[usize::from(nibble(&self.nibbles, i))];
        }
        block
    }
}

/// Half of an unsigned E4M3 number. As in llama.cpp, the NaN 0x7f is 0, and the sign is ignored.
fn halved_e4m3(byte: u8) -> f32 {
    match (i32::from(byte >> 3 & 15), byte & 7) {
        _ if byte == 0x7f => 0.0,
        (0, fraction) => libm::scalbnf(f32::from(fraction), -10),
        (exponent, fraction) => libm::scalbnf(f32::from(8 + fraction), exponent - 11),
    }
}

impl Quantized for Nvfp4 {
    type Input = Q8x32;
    const SPAN: usize = 16;
    const SPANS: usize = 4;

    fn integers(&self) -> Integers {
        let mut block = Integers { d: self.factors.map(halved_e4m3), ..Integers::new(0.0, 0.0) };
        for i in 0..64 {
            block.codes[i] = LEVELS[usize::from(nibble(&self.nibbles[i / 16], i % 16))];
        }
        block
    }
}
