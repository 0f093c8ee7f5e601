//! Q5_K: Q4_K with a fifth bit for each code.

use bytemuck::{Pod, Zeroable};

use super::q4_k::{Factors, Q4K};
use super::{Integers, Quantized};
use crate::encoding::Q8x256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q5K {
    pub factors: Factors,
    /// Bit `s` of byte `i` is the fifth bit of code `i` in sub-block `s`.
    pub high: [u8; 32],
    pub nibbles: [[u8; 32]; 4],
}

impl Quantized for Q5K {
    type Input = Q8x256;
    const HAS_MIN: bool = true;

    fn integers(&self) -> Integers {
        let mut block = Q4K { factors: self.factors, nibbles: self.nibbles }.integers();
        for (sub, codes) in block.codes.chunks_exact_mut(32).enumerate() {
            for (code, high) in codes.iter_mut().zip(self.high) {
                *code |= ((high >> sub & 1) << 4) as i8;
            }
        }
        block
    }
}
