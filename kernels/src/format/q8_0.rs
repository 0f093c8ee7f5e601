//! Q8_0: 32 signed bytes.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized};
use crate::encoding::Q8x32;

/// A weight is `d * code`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8_0 {
    pub d: Half,
    pub codes: [i8; 32],
}

impl Quantized for Q8_0 {
    type Input = Q8x32;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        block.codes[..32].copy_from_slice(&self.codes);
        block
    }
}
