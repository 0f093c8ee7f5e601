//! From weights to blocks: a search for the codes and factors with the least squared error.

mod blocks;
mod lanes;
mod search;
#[cfg(test)]
mod tests;

use bytemuck::cast_slice_mut;
use half::{bf16, f16};

use crate::Format;

impl Format {
    /// Whether [`quantize`](Self::quantize) can write this format.
    pub fn can_quantize(self) -> bool {
        self.try_quantize(&[], &mut [])
    }

    /// The largest magnitude that [`quantize`](Self::quantize) preserves.
    pub fn largest_weight(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::BF16 => bf16::MAX.to_f32(),
            _ => lanes::LARGEST,
        }
    }

    /// Stores `values` as whole blocks. The bytes are the same on every CPU, and each block's
    /// depend on its own values only.
    ///
    /// The float formats round to nearest. The others store NaN as zero, and saturate at
    /// [`largest_weight`](Self::largest_weight).
    ///
    /// # Panics
    /// Panics unless [`can_quantize`](Self::can_quantize) holds and `bytes` has room for exactly
    /// `values.len()` weights.
    pub fn quantize(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.bytes(values.len()), "bytes and values differ in length");
        assert!(self.try_quantize(values, bytes), "there is no quantizer for {self}");
    }

    /// Returns whether the format has a quantizer.
    fn try_quantize(self, values: &[f32], bytes: &mut [u8]) -> bool {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: AVX2 was detected on the line above.
            return unsafe { quantize_avx2(self, values, bytes) };
        }
        quantize_portable(self, values, bytes)
    }
}

/// The same arithmetic in wider registers. Everything below is `inline(always)` to land in here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn quantize_avx2(format: Format, values: &[f32], bytes: &mut [u8]) -> bool {
    quantize_portable(format, values, bytes)
}

#[inline(always)]
fn quantize_portable(format: Format, values: &[f32], bytes: &mut [u8]) -> bool {
    match format {
        Format::F32 => floats(values, bytes, f32::to_le_bytes),
        Format::F16 => floats(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
        Format::BF16 => floats(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
        Format::Q5_0 => blocks::q5_0(values, cast_slice_mut(bytes)),
        Format::Q5_1 => blocks::q5_1(values, cast_slice_mut(bytes)),
        Format::Q8_0 => blocks::q8_0(values, cast_slice_mut(bytes)),
        Format::Q4_K => blocks::q4_k(values, cast_slice_mut(bytes)),
        Format::Q5_K => blocks::q5_k(values, cast_slice_mut(bytes)),
        Format::Q6_K => blocks::q6_k(values, cast_slice_mut(bytes)),
        Format::Q4_0 | Format::Q4_1 | Format::IQ4_NL | Format::IQ4_XS => return false,
        Format::Q2_K | Format::Q3_K | Format::Q2_0 | Format::MXFP4 | Format::NVFP4 => return false,
        Format::IQ3_S | Format::IQ3_XXS | Format::IQ1_S | Format::IQ1_M => return false,
        Format::IQ2_S | Format::IQ2_XS | Format::IQ2_XXS => return false,
    }
    true
}

fn floats<const N: usize>(values: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = encode(value);
    }
}
