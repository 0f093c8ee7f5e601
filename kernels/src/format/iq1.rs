//! IQ1_S and IQ1_M: each octet is a grid entry of -1, 0 and 1, shifted up or down by an eighth.
//!
//! A weight is `d / 8 * (2 * scale + 1) * (8 * entry ± 1)`, which keeps the codes whole.

use bytemuck::{Pod, Zeroable};

use super::signs::odd_scale;
use super::{Half, Integers, Quantized, grids};
use crate::encoding::Q8x256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq1S {
    pub d: Half,
    pub indices: [u8; 32],
    /// For every 32 weights: the top three bits of four indices, a three-bit scale, and a bit
    /// that is set to shift down.
    pub high: [[u8; 2]; 8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq1M {
    pub indices: [u8; 32],
    /// A nibble for each octet: the top three bits of its index, and a bit that is set to shift down.
    pub high: [u8; 16],
    /// Each holds four three-bit scales, for 16 weights each, and above them a quarter of `d`.
    pub scales: [[u8; 2]; 4],
}

fn octet_codes(low: u8, high: u8, down: bool) -> [i8; 8] {
    let entry = grids::IQ1.get(usize::from(low) | usize::from(high & 7) << 8);
    entry.map(|value| 8 * value + if down { -1 } else { 1 })
}

impl Quantized for Iq1S {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get() / 8.0, 0.0);
        for (octet, codes) in block.codes.as_chunks_mut().0.iter_mut().enumerate() {
            let bits = u16::from_le_bytes(self.high[octet / 4]);
            let high = (bits >> (octet % 4 * 3)) as u8;
            *codes = octet_codes(self.indices[octet], high, bits >> 15 == 1);
            block.scales[octet / 2] = odd_scale((bits >> 12 & 7) as u8);
        }
        block
    }
}

impl Quantized for Iq1M {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let words = self.scales.map(u16::from_le_bytes);
        let d = words.iter().rev().fold(0, |bits, word| bits << 4 | word >> 12);
        let mut block = Integers::new(half::f16::from_bits(d).to_f32() / 8.0, 0.0);
        for (sub, scale) in block.scales.iter_mut().enumerate() {
            *scale = odd_scale((words[sub / 4] >> (sub % 4 * 3) & 7) as u8);
        }
        for (octet, codes) in block.codes.as_chunks_mut().0.iter_mut().enumerate() {
            let high = self.high[octet / 2] >> (octet % 2 * 4);
            *codes = octet_codes(self.indices[octet], high, high & 8 != 0);
        }
        block
    }
}
