//! Rounding activations to bytes.

use super::Simd;
use crate::encoding::Q8;
use crate::scalar::encode::scales;

#[inline(always)]
pub fn encode<X: Q8>(s: impl Simd, values: &[f32], words: &mut [u32]) {
    let blocks: &mut [X] = bytemuck::cast_slice_mut(words);
    for (block, values) in blocks.iter_mut().zip(values.chunks_exact(X::LEN)) {
        let scale = round(s, values, block.codes_mut());
        block.seal(scale);
    }
}

/// Returns the scale.
#[inline(always)]
fn round<S: Simd>(s: S, values: &[f32], codes: &mut [i8]) -> f32 {
    let mut largest = s.splat_int(0);
    for values in values.chunks_exact(S::LANES) {
        largest = s.max_int(largest, s.and(s.to_bits(s.load(values)), s.splat_int(i32::MAX)));
    }
    let (scale, inverse) = scales(f32::from_bits(s.largest_int(largest) as u32));
    for (codes, values) in codes.chunks_exact_mut(2 * S::LANES).zip(values.chunks(2 * S::LANES)) {
        let (low, high) = (s.load(values), s.load(&values[S::LANES..]));
        s.store_rounded(codes, s.mul(low, s.splat(inverse)), s.mul(high, s.splat(inverse)));
    }
    scale
}
