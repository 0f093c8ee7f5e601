//! IQ2_XXS, IQ2_XS and IQ2_S: each *octet* of eight weights is a grid entry and eight signs.
//!
//! A weight is `d / 8 * (2 * scale + 1) * ±magnitude`.

use bytemuck::{Pod, Zeroable};

use super::signs::{apply_signs, odd_scale, with_parity};
use super::{Half, Integers, Quantized, grids};
use crate::encoding::Q8x256;

/// Seven sign bits for each of four octets, and above them the four-bit scale of all four.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct SignsAndScale([u8; 4]);

impl SignsAndScale {
    pub(super) fn signs(self, octet: usize) -> u8 {
        with_parity(u32::from_le_bytes(self.0) >> (7 * octet))
    }

    pub(super) fn scale(self) -> i8 {
        odd_scale(self.0[3] >> 4)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SubBlock {
    indices: [u8; 4],
    rest: SignsAndScale,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq2Xxs {
    pub d: Half,
    pub subs: [SubBlock; 8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq2Xs {
    pub d: Half,
    /// A nine-bit index, and above it seven sign bits.
    pub octets: [[u8; 2]; 32],
    /// A nibble for every 16 weights.
    pub scales: [u8; 8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq2S {
    pub d: Half,
    pub indices: [u8; 32],
    pub signs: [u8; 32],
    /// The top two bits of each ten-bit index.
    pub high: [u8; 8],
    /// A nibble for every 16 weights.
    pub scales: [u8; 8],
}

fn nibble_scales(d: Half, scales: [u8; 8]) -> Integers {
    let scales = std::array::from_fn(|i| odd_scale(scales[i / 2] >> (i % 2 * 4)));
    Integers { scales, ..Integers::new(d.get() / 8.0, 0.0) }
}

impl Quantized for Iq2Xxs {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get() / 8.0, 0.0);
        for (octet, codes) in block.codes.chunks_exact_mut(8).enumerate() {
            let SubBlock { indices, rest } = self.subs[octet / 4];
            let magnitudes = grids::IQ2_XXS.get(usize::from(indices[octet % 4]));
            apply_signs(&magnitudes, rest.signs(octet % 4), codes);
            block.scales[octet / 2] = rest.scale();
        }
        block
    }
}

impl Quantized for Iq2Xs {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = nibble_scales(self.d, self.scales);
        for (codes, octet) in block.codes.chunks_exact_mut(8).zip(self.octets) {
            let bits = u16::from_le_bytes(octet);
            let magnitudes = grids::IQ2_XS.get(usize::from(bits & 511));
            apply_signs(&magnitudes, with_parity(u32::from(bits >> 9)), codes);
        }
        block
    }
}

impl Quantized for Iq2S {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = nibble_scales(self.d, self.scales);
        for (octet, codes) in block.codes.chunks_exact_mut(8).enumerate() {
            let high = usize::from(self.high[octet / 4] >> (octet % 4 * 2) & 3);
            let magnitudes = grids::IQ2_S.get(usize::from(self.indices[octet]) | high << 8);
            apply_signs(&magnitudes, self.signs[octet], codes);
        }
        block
    }
}
