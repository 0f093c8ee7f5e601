//! IQ4_NL and IQ4_XS: four-bit indices into a table of unevenly spaced levels.

use bytemuck::{Pod, Zeroable};

use super::{Half, Integers, Quantized, nibble};
use crate::encoding::{Q8x32, Q8x256};

pub(crate) const LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A weight is `d * LEVELS[index]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq4Nl {
    pub d: Half,
    pub nibbles: [u8; 16],
}

/// Eight sub-blocks with six-bit scales. A weight is `d * (scale - 32) * LEVELS[index]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Iq4Xs {
    pub d: Half,
    pub scales_high: [u8; 2],
    pub scales_low: [u8; 4],
    pub nibbles: [[u8; 16]; 8],
}

fn look_up(nibbles: &[u8; 16], codes: &mut [i8]) {
    for (i, code) in codes[..32].iter_mut().enumerate() {
        *code = LEVELS[usize::from(nibble(nibbles, i))];
    }
}

impl Quantized for Iq4Nl {
    type Input = Q8x32;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        look_up(&self.nibbles, &mut block.codes);
        block
    }
}

impl Quantized for Iq4Xs {
    type Input = Q8x256;

    fn integers(&self) -> Integers {
        let mut block = Integers::new(self.d.get(), 0.0);
        for (sub, nibbles) in self.nibbles.iter().enumerate() {
            let low = self.scales_low[sub / 2] >> (sub % 2 * 4) & 15;
            let high = self.scales_high[sub / 4] >> (sub % 4 * 2) & 3;
            block.scales[2 * sub..][..2].fill((low | high << 4) as i8 - 32);
            look_up(nibbles, &mut block.codes[32 * sub..]);
        }
        block
    }
}
