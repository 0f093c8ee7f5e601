//! Sixteen lanes, with AVX-512 and VNNI.

use std::arch::x86_64::*;

use super::look_up::two_octets;
use crate::simd::codebook::{Indices, Quads};
use crate::simd::{Simd, read, register_ops, unroll, write};

/// Proof that this CPU has AVX-512 F, BW, DQ, VL and VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = super::Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

type F = __m512;
type I = __m512i;

/// The shuffle that fills each lane with its own first byte.
pub(super) const FIRST_BYTES: I =
    bytemuck::must_cast([[0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c]; 4]);

/// Hides a register from the optimizer, so that the instructions around it stay as they are written.
#[target_feature(enable = "avx512f")]
#[inline]
pub(super) fn pinned(mut register: I) -> I {
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(zmm_reg) register, options(nomem, nostack, preserves_flags))
    };
    register
}

impl Avx512 {
    register_ops! {
        // In each 16-bit half, takes `set` where the index has this bit and `clear` elsewhere.
        fn by_bit(indices: I, bit: usize, clear: I, set: I) -> I {
            _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit)), clear, set)
        }
        // The low halves of `a` and `b` side by side in each lane, and then their high halves.
        fn interleave_halves(a: I, b: I) -> [I; 2] {
            [
                _mm512_mask_blend_epi16(0xaaaa_aaaa, a, _mm512_slli_epi32::<16>(b)),
                _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(a), b),
            ]
        }
        // From the octets of the even and the odd pairs of lanes to their two quads.
        fn split_octets(octets: [I; 2]) -> [I; 2] {
            let (a, b) = (_mm512_castsi512_ps(pinned(octets[0])), _mm512_castsi512_ps(pinned(octets[1])));
            bytemuck::cast([_mm512_shuffle_ps::<0b10_00_10_00>(a, b), _mm512_shuffle_ps::<0b11_01_11_01>(a, b)])
        }
        // Transposes the four words of each 128-bit quarter with those of the other registers.
        fn transpose_quarters(rows: [I; 4]) -> [I; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        fn look_up_64(entries: &[u16], indices: I) -> I {
            _mm512_permutex2var_epi16(read(entries), indices, read(&entries[32..]))
        }
    }

    #[inline(always)]
    fn look_up_256(self, entries: &[u16], indices: I) -> I {
        let (a, b) = (self.look_up_64(entries, indices), self.look_up_64(&entries[64..], indices));
        let (c, d) =
            (self.look_up_64(&entries[128..], indices), self.look_up_64(&entries[192..], indices));
        self.by_bit(indices, 7, self.by_bit(indices, 6, a, b), self.by_bit(indices, 6, c, d))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    /// `vpdpbusd` needs one side unsigned, so signed codes get a bias of 128.
    const SIGN_FLIP: i8 = i8::MIN;
    type Float = F;
    type Int = I;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: only `detect` makes an `Avx512`, and it found these features.
        unsafe { enabled(kernel) }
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
        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn load_f16(bytes: &[u8]) -> F { _mm512_cvtph_ps(read(bytes)) }
        fn load_i8(bytes: &[u8]) -> F { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read(bytes))) }
        fn load_bf16(bytes: &[u8]) -> F {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(read(bytes))))
        }
        fn store_f16(halves: &mut [u16], vector: F) -> () {
            write(halves, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }

        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn fma(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn zero_if_at_most(a: F, b: F, value: F) -> F {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLE_UQ>(a, b), value)
        }
        fn swap_pairs(vector: F) -> F { _mm512_permute_ps::<0b10_11_00_01>(vector) }

        fn to_bits(vector: F) -> I { _mm512_castps_si512(vector) }
        fn with_bits(bits: I) -> F { _mm512_castsi512_ps(bits) }
        fn to_float(integers: I) -> F { _mm512_cvtepi32_ps(integers) }
        fn widen_f16(halves: I) -> F { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(halves)) }
        fn store_rounded(codes: &mut [i8], low: F, high: F) -> () {
            write(codes, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(low)));
            write(&mut codes[16..], _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(high)))
        }

        fn splat_int(value: i32) -> I { _mm512_set1_epi32(value) }
        fn and(a: I, b: I) -> I { _mm512_and_si512(a, b) }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn xor(a: I, b: I) -> I { _mm512_xor_si512(a, b) }
        fn select(mask: u32, set: I, clear: I) -> I {
            _mm512_ternarylogic_epi32::<0xe4>(set, clear, _mm512_set1_epi32(mask as i32))
        }
        fn add_int(a: I, b: I) -> I { _mm512_add_epi32(a, b) }
        fn mul_int(a: I, b: I) -> I { _mm512_mullo_epi32(a, b) }
        fn max_int(a: I, b: I) -> I { _mm512_max_epi32(a, b) }
        fn largest_int(vector: I) -> i32 { _mm512_reduce_max_epi32(vector) }
        fn shift_left(vector: I, bits: usize) -> I { _mm512_sllv_epi32(vector, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(vector: I, bits: usize) -> I { _mm512_srlv_epi32(vector, _mm512_set1_epi32(bits as i32)) }
        fn shift_right_signed(vector: I, bits: usize) -> I {
            _mm512_srav_epi32(vector, _mm512_set1_epi32(bits as i32))
        }
        fn look_up(table: &[i8; 16], indices: I) -> I {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read(table)), indices)
        }
        fn with_signs(octet: [I; 2], signs: I, index: usize, bias: i8) -> [I; 2] {
            let repeated = _mm512_shuffle_epi8(signs, _mm512_add_epi8(FIRST_BYTES, _mm512_set1_epi8(index as i8)));
            let (mut codes, bias) = (octet, _mm512_set1_epi8(bias));
            for quad in 0..2 {
                let negative = _mm512_test_epi8_mask(repeated, _mm512_set1_epi32(0x0804_0201 << (4 * quad)));
                codes[quad] = _mm512_mask_sub_epi8(_mm512_add_epi8(bias, octet[quad]), negative, bias, octet[quad]);
            }
            codes
        }
    }

    // With the fields beside it cleared first, a field of `high` takes a selection and no mask.
    #[inline(always)]
    fn six_bit_codes(self, packed: [I; 4], side: usize, high: [I; 4], from: usize) -> [I; 4] {
        let mut codes = packed;
        unroll!(quad in [0, 1, 2, 3] {
            let two = self.and(self.shift_right(high[quad], from % 4), self.splat_int(0x3333_3333));
            let top = self.shift_left(two, 4 - from / 4 * 4);
            codes[quad] = self.select(0x0f0f_0f0f, self.shift_right(packed[quad], 4 * side), top);
        });
        codes
    }

    // As nibbles, a grid of quads is small enough for permutes, which find 32 entries at once.
    #[inline(always)]
    fn look_up_quads<const N: usize>(self, grid: &Quads<N>, indices: &Indices<Self, N>) -> [I; 2] {
        const { assert!(N == 256 || N == 512) };
        let indices = indices.register();
        let mut nibbles = self.look_up_256(&grid.nibbles, indices);
        if N == 512 {
            nibbles =
                self.by_bit(indices, 8, nibbles, self.look_up_256(&grid.nibbles[256..], indices));
        }
        let (fronts, backs) =
            (self.byte_field(nibbles, 0, 4, 0), self.byte_field(nibbles, 4, 4, 0));
        self.interleave_halves(
            self.look_up(&grid.levels, fronts),
            self.look_up(&grid.levels, backs),
        )
    }

    #[inline(always)]
    fn look_up_octets<const N: usize>(
        self,
        grid: &[u64; N],
        indices: &Indices<Self, N>,
    ) -> [[I; 2]; 2] {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let mut pairs = [[[_mm_setzero_si128(); 4]; 2]; 2];
            unroll!(pair in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (first, second) = (indices.lane(2 * pair), indices.lane(2 * pair + 1));
                unroll!(half in [0, 1] {
                    pairs[half][pair % 2][pair / 2] = two_octets(grid, [first[half], second[half]]);
                });
            });
            [
                self.split_octets(bytemuck::cast(pairs[0])),
                self.split_octets(bytemuck::cast(pairs[1])),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: `self` proves the instructions, and the caller that the 16 rows are readable.
        unsafe {
            // Every fourth row shares a register, so the shuffles stay within 128-bit quarters.
            let mut rows = [_mm512_setzero_si512(); 4];
            unroll!(r in [0, 1, 2, 3] {
                let (row, step) = (first.add(r * stride), 4 * stride);
                let mut four = _mm512_castsi128_si512(_mm_loadu_si128(row.cast()));
                four = _mm512_inserti32x4::<1>(four, _mm_loadu_si128(row.add(step).cast()));
                four = _mm512_inserti32x4::<2>(four, _mm_loadu_si128(row.add(2 * step).cast()));
                rows[r] = _mm512_inserti32x4::<3>(four, _mm_loadu_si128(row.add(3 * step).cast()));
            });
            self.transpose_quarters(rows)
        }
    }

    // This takes 32 shuffles and insertions, where two narrow loads take 40.
    #[inline(always)]
    unsafe fn load_transposed_wide(self, first: *const u8, stride: usize) -> Option<[[I; 4]; 2]> {
        // SAFETY: as in `load_transposed`.
        unsafe {
            let mut rows = [[_mm512_setzero_si512(); 4]; 2];
            unroll!(r in [0, 1, 2, 3] {
                let mut pairs = rows[0];
                unroll!(pair in [0, 1] {
                    let row = first.add((r + 8 * pair) * stride);
                    let low = _mm512_castsi256_si512(_mm256_loadu_si256(row.cast()));
                    pairs[pair] = _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(row.add(4 * stride).cast()));
                });
                rows[0][r] = _mm512_shuffle_i32x4::<0b10_00_10_00>(pairs[0], pairs[1]);
                rows[1][r] = _mm512_shuffle_i32x4::<0b11_01_11_01>(pairs[0], pairs[1]);
            });
            Some([self.transpose_quarters(rows[0]), self.transpose_quarters(rows[1])])
        }
    }
}
