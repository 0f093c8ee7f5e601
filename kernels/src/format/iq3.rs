//! IQ3_XXS and IQ3_S: each octet of eight weights is two grid entries and eight signs.

use bytemuck::{Pod, Zeroable};

use super::iq2::SignsAndScale;
use super::signs::{apply_signs, odd_scale};
use super::{Half, Integers, Quantized, grids};
use crate::encoding::Q8x256;

/// A weight is `d / 4 * (2 * scale + 1) * ±magnitude`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq3Xxs {
    pub d: Half,
    pub indices: [[u8; 2]; 32],
    pub rest: [SignsAndScale; 8],
}

/// A weight is `d * (2 * scale + 1) * ±magnitude`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq3S {
    pub d: Half,
    pub indices: [u8; 64],
    /// The ninth bit of each index.
    pub high: [u8; 8],
    pub signs: [u8; 32],
    /// A nibble for every 32 weights.
    pub scales: [u8; 4],
}

impl Quantized for Iq3Xxs {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get() / 4.0, 0.0);
        for (octet, codes) in block.codes.chunks_exact_mut(8).enumerate() {
            let magnitudes = self.indices[octet].map(|index| grids::IQ3_XXS.get(index.into()));
            let rest = self.rest[octet / 4];
            apply_signs(magnitudes.as_flattened(), rest.signs(octet % 4), codes);
            block.scales[octet / 2] = rest.scale();
        }
        block
    }
}

impl Quantized for Iq3S {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for (octet, codes) in block.codes.chunks_exact_mut(8).enumerate() {
            let magnitudes = [2 * octet, 2 * octet + 1].map(|i| {
                let high = usize::from(self.high[i / 8] >> (i % 8) & 1);
                grids::IQ3_S.get(usize::from(self.indices[i]) | high << 8)
            });
            apply_signs(magnitudes.as_flattened(), self.signs[octet], codes);
            block.scales[octet / 2] = odd_scale(self.scales[octet / 8] >> (octet / 4 % 2 * 4));
        }
        block
    }
}
