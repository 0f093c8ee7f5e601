//! Q4_K: 256 four-bit codes in eight sub-blocks, each with a six-bit scale and minimum.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized, nibble};
use crate::encoding::Q8x256;

/// The factors of a Q4_K or Q5_K block. A weight is `d * scale * code - dmin * min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Factors {
    pub d: Half,
    pub dmin: Half,
    /// Bytes 0-3 hold scales 0-3, and bytes 4-7 mins 0-3. Scales and mins 4-7 have their top two
    /// bits above those, and their low four bits in the low and high nibbles of bytes 8-11.
    pub packed: [u8; 12],
}

impl Factors {
    /// The block with everything but its codes.
    pub(super) fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), -self.dmin.get());
        let bytes = &self.packed;
        for sub in 0..8 {
            let (scale, min) = if sub < 4 {
                (bytes[sub] & 63, bytes[sub + 4] & 63)
            } else {
                let low = bytes[sub + 4];
                (low & 15 | bytes[sub - 4] >> 6 << 4, low >> 4 | bytes[sub] >> 6 << 4)
            };
            block.scales[2 * sub..][..2].fill(scale as i8);
            block.mins[2 * sub..][..2].fill(min as i8);
        }
        block
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q4K {
    pub factors: Factors,
    /// Each run holds one sub-block in its low nibbles and the next in its high nibbles.
    pub nibbles: [[u8; 32]; 4],
}

impl Quantized for Q4K {
    type Input = Q8x256;
    const HAS_MIN: bool = true;

    fn integers(&self) -> Integers {
        let mut block = self.factors.integers();
        for (codes, run) in block.codes.chunks_exact_mut(64).zip(&self.nibbles) {
            for (i, code) in codes.iter_mut().enumerate() {
                *code = nibble(run, i) as i8;
            }
        }
        block
    }
}
