//! F32, F16 and BF16: blocks of one weight.

use bytemuck::{Pod, Zeroable};

use super::{Block, Half};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct F32([u8; 4]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct F16(Half);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16([u8; 2]);

impl Block for F32 {
    const LEN: usize = 1;

    fn dequantize(&self, values: &mut [f32]) {
        values[0] = f32::from_le_bytes(self.0);
    }
}

impl Block for F16 {
    const LEN: usize = 1;

    fn dequantize(&self, values: &mut [f32]) {
        values[0] = self.0.get();
    }
}

impl Block for Bf16 {
    const LEN: usize = 1;

    fn dequantize(&self, values: &mut [f32]) {
        values[0] = f32::from_bits(u32::from(u16::from_le_bytes(self.0)) << 16);
    }
}
