//! Q2_0: 64 two-bit codes, in order from each byte's low end.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized};
use crate::encoding::Q8x32;

/// A weight is `d * (code - 1)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q2_0 {
    pub d: Half,
    pub codes: [u8; 16],
}

impl Quantized for Q2_0 {
    type Input = Q8x32;
    const SPANS: usize = 2;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for i in 0..64 {
            block.codes[i] = (self.codes[i / 4] >> (i % 4 * 2) & 3) as i8 - 1;
        }
        block
    }
}
