//! Eight lanes, with AVX2, FMA and F16C. AVX-VNNI has the same operations, and another inner loop.

use std::arch::x86_64::*;

use super::look_up::two_octets;
use crate::simd::codebook::{Indices, Quads};
use crate::simd::{Simd, read, register_ops, unroll, write};

/// Proof that this CPU has AVX2, FMA and F16C, and with `VNNI`, AVX-VNNI too.
#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool = false>(());

pub type AvxVnni = Avx2<true>;

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    pub fn detect_vnni(self) -> Option<AvxVnni> {
        is_x86_feature_detected!("avxvnni").then_some(Avx2(()))
    }
}

type F = __m256;
type I = __m256i;

/// Hides a register from the optimizer, so that the instructions around it stay as they are written.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn pinned(mut register: I) -> I {
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) register, options(nomem, nostack, preserves_flags))
    };
    register
}

impl<const VNNI: bool> Avx2<VNNI> {
    register_ops! {
        // From the octets of four pairs of lanes to their two quads.
        fn split_octets(pairs: [__m128i; 4]) -> [I; 2] {
            let a = _mm256_castsi256_ps(pinned(_mm256_set_m128i(pairs[2], pairs[0])));
            let b = _mm256_castsi256_ps(pinned(_mm256_set_m128i(pairs[3], pairs[1])));
            bytemuck::cast([_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b)])
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    /// `vpdpbusd` needs one side unsigned, so signed codes get a bias of 128.
    const SIGN_FLIP: i8 = if VNNI { i8::MIN } else { 0 };
    type Float = F;
    type Int = I;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn enabled_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: only `detect` and `detect_vnni` make an `Avx2`, and they found these features.
        unsafe { if const { VNNI } { enabled_with_vnni(kernel) } else { enabled(kernel) } }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: as in `prefetch`.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    register_ops! {
        fn splat(value: f32) -> F { _mm256_set1_ps(value) }
        fn load_f16(bytes: &[u8]) -> F { _mm256_cvtph_ps(read(bytes)) }
        fn load_i8(bytes: &[u8]) -> F { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(bytes)))) }
        fn load_bf16(bytes: &[u8]) -> F {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(read(bytes))))
        }
        fn store_f16(halves: &mut [u16], vector: F) -> () {
            write(halves, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }

        fn add(a: F, b: F) -> F { _mm256_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm256_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm256_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm256_div_ps(a, b) }
        fn fma(a: F, b: F, c: F) -> F { _mm256_fmadd_ps(a, b, c) }
        fn min(a: F, b: F) -> F { _mm256_min_ps(a, b) }
        fn max(a: F, b: F) -> F { _mm256_max_ps(a, b) }
        fn zero_if_at_most(a: F, b: F, value: F) -> F {
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(a, b), value)
        }
        fn swap_pairs(vector: F) -> F { _mm256_permute_ps::<0b10_11_00_01>(vector) }

        fn to_bits(vector: F) -> I { _mm256_castps_si256(vector) }
        fn with_bits(bits: I) -> F { _mm256_castsi256_ps(bits) }
        fn to_float(integers: I) -> F { _mm256_cvtepi32_ps(integers) }
        fn widen_f16(halves: I) -> F {
            let packed = _mm256_shuffle_epi8(halves, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b10_00>(packed)))
        }
        fn store_rounded(codes: &mut [i8], low: F, high: F) -> () {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
            let bytes = _mm256_packs_epi16(words, words);
            let ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
            write(codes, _mm256_castsi256_si128(ordered))
        }

        fn splat_int(value: i32) -> I { _mm256_set1_epi32(value) }
        fn and(a: I, b: I) -> I { _mm256_and_si256(a, b) }
        fn or(a: I, b: I) -> I { _mm256_or_si256(a, b) }
        fn xor(a: I, b: I) -> I { _mm256_xor_si256(a, b) }
        fn add_int(a: I, b: I) -> I { _mm256_add_epi32(a, b) }
        fn mul_int(a: I, b: I) -> I { _mm256_mullo_epi32(a, b) }
        fn max_int(a: I, b: I) -> I { _mm256_max_epi32(a, b) }
        fn largest_int(vector: I) -> i32 {
            let four = _mm_max_epi32(_mm256_castsi256_si128(vector), _mm256_extracti128_si256::<1>(vector));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0b01>(two)))
        }
        fn shift_left(vector: I, bits: usize) -> I { _mm256_sllv_epi32(vector, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(vector: I, bits: usize) -> I { _mm256_srlv_epi32(vector, _mm256_set1_epi32(bits as i32)) }
        fn shift_right_signed(vector: I, bits: usize) -> I {
            _mm256_srav_epi32(vector, _mm256_set1_epi32(bits as i32))
        }
        fn look_up(table: &[i8; 16], indices: I) -> I {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read(table)), indices)
        }
        fn with_signs(octet: [I; 2], signs: I, index: usize, bias: i8) -> [I; 2] {
            let firsts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            let repeated = _mm256_shuffle_epi8(signs, _mm256_add_epi8(firsts, _mm256_set1_epi8(index as i8)));
            // Each nibble keeps one sign. The addition carries it to the top, and leaves no nibble zero.
            let own = _mm256_and_si256(repeated, _mm256_set1_epi32(0x8844_2211_u32 as i32));
            let tops = _mm256_add_epi8(own, _mm256_set1_epi32(0x1144_6677));
            [
                _mm256_add_epi8(_mm256_sign_epi8(octet[0], _mm256_slli_epi32::<4>(tops)), _mm256_set1_epi8(bias)),
                _mm256_add_epi8(_mm256_sign_epi8(octet[1], tops), _mm256_set1_epi8(bias)),
            ]
        }
    }

    #[inline(always)]
    fn look_up_quads<const N: usize>(self, grid: &Quads<N>, indices: &Indices<Self, N>) -> [I; 2] {
        let mut quads = [[0; 8]; 2];
        for lane in 0..8 {
            let [low, high] = indices.lane(lane);
            (quads[0][lane], quads[1][lane]) = (grid.bytes[low.get()], grid.bytes[high.get()]);
        }
        bytemuck::cast(quads)
    }

    #[inline(always)]
    fn look_up_octets<const N: usize>(
        self,
        grid: &[u64; N],
        indices: &Indices<Self, N>,
    ) -> [[I; 2]; 2] {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let mut pairs = [[_mm_setzero_si128(); 4]; 2];
            unroll!(pair in [0, 1, 2, 3] {
                let (first, second) = (indices.lane(2 * pair), indices.lane(2 * pair + 1));
                unroll!(half in [0, 1] {
                    pairs[half][pair] = two_octets(grid, [first[half], second[half]]);
                });
            });
            [self.split_octets(pairs[0]), self.split_octets(pairs[1])]
        }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: `self` proves the instructions, and the caller that the eight rows are readable.
        unsafe {
            // Rows `r` and `r + 4` share a register, so the shuffles stay within 128-bit halves.
            let mut rows = [_mm256_setzero_si256(); 4];
            unroll!(r in [0, 1, 2, 3] {
                let (low, high) = (first.add(r * stride), first.add((r + 4) * stride));
                rows[r] = _mm256_loadu2_m128i(high.cast(), low.cast());
            });
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }
}
