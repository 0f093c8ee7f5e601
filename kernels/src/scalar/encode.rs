//! Rounding activations to bytes.

use crate::encoding::Q8;

pub fn encode<X: Q8>(values: &[f32], words: &mut [u32]) {
    let blocks: &mut [X] = bytemuck::cast_slice_mut(words);
    for (block, values) in blocks.iter_mut().zip(values.chunks_exact(X::LEN)) {
        // Compared as integers, a NaN is the largest: it reaches the scale, and so the output.
        let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        let (scale, inverse) = scales(f32::from_bits(largest));
        for (code, value) in block.codes_mut().iter_mut().zip(values) {
            *code = (value * inverse).round_ties_even() as i8;
        }
        block.seal(scale);
    }
}

/// The step between codes and its inverse. A block too small to invert becomes zeros.
#[inline(always)]
pub fn scales(largest: f32) -> (f32, f32) {
    (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 })
}
