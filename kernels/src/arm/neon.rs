//! Four lanes, with NEON.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use crate::simd::codebook::{Indices, Quads};
use crate::simd::{Simd, read, register_ops, write};

/// Proof that this CPU has NEON; from level 1 also `sdot`, and from level 2 also `smmla`.
///
/// `ALONE` marks a second form of a set's inner loop, for a single token.
#[derive(Clone, Copy, Debug)]
pub struct Arm<const LEVEL: u8, const ALONE: bool = false>(());

pub type Neon = Arm<0>;
pub type Dotprod = Arm<1>;
pub type I8mm = Arm<2>;

impl<const LEVEL: u8, const ALONE: bool> Arm<LEVEL, ALONE> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (LEVEL < 1 || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < 2 || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }

    register_ops! {
        pub(super) fn add_pair_products(sum: I, a: I, b: I) -> I {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vmlal_high_laneq_s16::<1>(vmlal_laneq_s16::<0>(sum, vget_low_s16(a), b), a, b)
        }
        pub(super) fn remove_bias(codes: I, shift: usize) -> I {
            vreinterpretq_s32_s8(vsubq_s8(vreinterpretq_s8_s32(codes), vdupq_n_s8(1 << shift)))
        }
        // The bytes at `places`, plus `offset`.
        fn pick_bytes(bytes: I, places: [u8; 16], offset: usize) -> I {
            let places = vaddq_u8(read(&places), vdupq_n_u8(offset as u8));
            vreinterpretq_s32_s8(vqtbl1q_s8(vreinterpretq_s8_s32(bytes), places))
        }
        fn split_octets(octets: [I; 2]) -> [I; 2] {
            let (a, b) = (opaque(octets[0]), opaque(octets[1]));
            [vuzp1q_s32(a, b), vuzp2q_s32(a, b)]
        }
        fn negate_at(magnitudes: I, signs: I, bits: u32, bias: i8) -> I {
            let negative = vtstq_s8(vreinterpretq_s8_s32(signs), vreinterpretq_s8_u32(vdupq_n_u32(bits)));
            let magnitudes = vreinterpretq_s8_s32(magnitudes);
            vreinterpretq_s32_s8(vaddq_s8(vbslq_s8(negative, vnegq_s8(magnitudes), magnitudes), vdupq_n_s8(bias)))
        }
        // `sli` and `sri` shift and merge in one step.
        fn six_bit_code(packed: I, side: usize, high: I, from: usize) -> I {
            let (packed, high) = (vreinterpretq_u8_s32(packed), vreinterpretq_u8_s32(high));
            let high = vshlq_u8(high, vdupq_n_s8(4 * side as i8 - from as i8));
            let merged = if side == 0 { vsliq_n_u8::<4>(packed, high) } else { vsriq_n_u8::<4>(high, packed) };
            vreinterpretq_s32_u8(vandq_u8(merged, vdupq_n_u8(0x3f)))
        }
    }
}

impl<const LEVEL: u8, const ALONE: bool> Arm<LEVEL, ALONE> {
    pub(super) fn dotprod_alone(self) -> Arm<1, true> {
        const { assert!(LEVEL >= 1) };
        Arm(())
    }
}

type F = float32x4_t;
pub(super) type I = int32x4_t;

/// A place from which `tbl` fetches zero.
const Z: u8 = 0x80;

/// Hides where a register came from. The compiler would otherwise build a broadcast pair of 16-bit
/// numbers one half at a time.
#[inline(always)]
pub(super) fn opaque(mut vector: I) -> I {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {:v} */", inout(vreg) vector, options(pure, nomem, nostack, preserves_flags));
    }
    vector
}

// The intrinsics for half precision are not stable yet.
#[inline(always)]
fn widen(halves: int16x4_t) -> F {
    let floats;
    // SAFETY: every AArch64 CPU has this instruction, and it touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    }
    floats
}

#[inline(always)]
fn narrow(floats: F) -> int16x4_t {
    let halves;
    // SAFETY: as in `widen`.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack));
    }
    halves
}

impl<const LEVEL: u8, const ALONE: bool> Simd for Arm<LEVEL, ALONE> {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Float = F;
    type Int = I;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "neon,dotprod")]
        #[inline(never)]
        fn dotprod<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "neon,dotprod,i8mm")]
        #[inline(never)]
        fn i8mm<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: an `Arm` exists only where `detect` found its level, or a higher one.
        unsafe {
            if const { LEVEL == 0 } {
                plain(kernel)
            } else if const { LEVEL == 1 } {
                dotprod(kernel)
            } else {
                i8mm(kernel)
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and has no effect that the program can see.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }
    }

    register_ops! {
        fn splat(value: f32) -> F { vdupq_n_f32(value) }
        fn load_f16(bytes: &[u8]) -> F { widen(vreinterpret_s16_u8(read(bytes))) }
        fn load_i8(bytes: &[u8]) -> F {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(read(bytes)));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
        fn load_bf16(bytes: &[u8]) -> F { vreinterpretq_f32_u32(vshll_n_u16::<16>(read(bytes))) }
        fn store_f16(halves: &mut [u16], vector: F) -> () { write(halves, vreinterpret_u16_s16(narrow(vector))) }

        fn add(a: F, b: F) -> F { vaddq_f32(a, b) }
        fn sub(a: F, b: F) -> F { vsubq_f32(a, b) }
        fn mul(a: F, b: F) -> F { vmulq_f32(a, b) }
        fn div(a: F, b: F) -> F { vdivq_f32(a, b) }
        fn fma(a: F, b: F, c: F) -> F { vfmaq_f32(c, a, b) }
        fn min(a: F, b: F) -> F { vminq_f32(a, b) }
        fn max(a: F, b: F) -> F { vmaxq_f32(a, b) }
        fn zero_if_at_most(a: F, b: F, value: F) -> F {
            vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(value), vcleq_f32(a, b)))
        }
        fn swap_pairs(vector: F) -> F { vrev64q_f32(vector) }

        fn to_bits(vector: F) -> I { vreinterpretq_s32_f32(vector) }
        fn with_bits(bits: I) -> F { vreinterpretq_f32_s32(bits) }
        fn to_float(integers: I) -> F { vcvtq_f32_s32(integers) }
        fn widen_f16(halves: I) -> F { widen(vmovn_s32(halves)) }
        fn store_rounded(codes: &mut [i8], low: F, high: F) -> () {
            let words = vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high));
            write(codes, vmovn_s16(words))
        }

        fn splat_int(value: i32) -> I { vdupq_n_s32(value) }
        fn and(a: I, b: I) -> I { vandq_s32(a, b) }
        fn or(a: I, b: I) -> I { vorrq_s32(a, b) }
        fn xor(a: I, b: I) -> I { veorq_s32(a, b) }
        fn add_int(a: I, b: I) -> I { vaddq_s32(a, b) }
        fn mul_int(a: I, b: I) -> I { vmulq_s32(a, b) }
        fn max_int(a: I, b: I) -> I { vmaxq_s32(a, b) }
        fn largest_int(vector: I) -> i32 { vmaxvq_s32(vector) }
        fn shift_left(vector: I, bits: usize) -> I { vshlq_s32(vector, vdupq_n_s32(bits as i32)) }
        fn shift_right(vector: I, bits: usize) -> I {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(vector), vdupq_n_s32(-(bits as i32))))
        }
        fn shift_right_signed(vector: I, bits: usize) -> I { vshlq_s32(vector, vdupq_n_s32(-(bits as i32))) }
        fn look_up(table: &[i8; 16], indices: I) -> I {
            vreinterpretq_s32_s8(vqtbl1q_s8(read(table), vreinterpretq_u8_s32(indices)))
        }
        // NEON shifts single bytes, which often leaves nothing to mask.
        fn byte_field(bytes: I, from: usize, count: usize, to: usize) -> I {
            let (mut bytes, mask) = (vreinterpretq_u8_s32(bytes), vdupq_n_u8(((1 << count) - 1) << to));
            if from != to {
                bytes = vshlq_u8(bytes, vdupq_n_s8(to as i8 - from as i8));
            }
            vreinterpretq_s32_u8(if from + count == 8 && to == 0 { bytes } else { vandq_u8(bytes, mask) })
        }
    }

    #[inline(always)]
    fn look_up_quads<const N: usize>(self, grid: &Quads<N>, indices: &Indices<Self, N>) -> [I; 2] {
        let mut quads = [[0; 4]; 2];
        for lane in 0..4 {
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
        let mut octets = [[0; 4]; 2];
        for lane in 0..4 {
            let [low, high] = indices.lane(lane);
            (octets[0][lane], octets[1][lane]) = (grid[low.get()], grid[high.get()]);
        }
        [self.split_octets(bytemuck::cast(octets[0])), self.split_octets(bytemuck::cast(octets[1]))]
    }

    #[inline(always)]
    fn with_signs(self, [front, back]: [I; 2], signs: I, index: usize, bias: i8) -> [I; 2] {
        let signs =
            self.pick_bytes(signs, [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12], index);
        [
            self.negate_at(front, signs, 0x0804_0201, bias),
            self.negate_at(back, signs, 0x8040_2010, bias),
        ]
    }

    #[inline(always)]
    fn byte(self, bytes: I, index: usize) -> I {
        // The outer bytes take one instruction anyway, and every table takes a register.
        match index {
            0 => self.and(bytes, self.splat_int(0xff)),
            3 => self.shift_right(bytes, 24),
            _ => self.pick_bytes(bytes, [0, Z, Z, Z, 4, Z, Z, Z, 8, Z, Z, Z, 12, Z, Z, Z], index),
        }
    }

    // The first of every pair, then the second: `smlal` and `smlal2` each take one half.
    #[inline(always)]
    fn byte_pair(self, bytes: I, first: usize) -> I {
        self.pick_bytes(bytes, [0, Z, 4, Z, 8, Z, 12, Z, 1, Z, 5, Z, 9, Z, 13, Z], first)
    }

    #[inline(always)]
    fn six_bit_codes(self, mut packed: [I; 4], side: usize, high: [I; 4], from: usize) -> [I; 4] {
        for quad in 0..4 {
            packed[quad] = self.six_bit_code(packed[quad], side, high[quad], from);
        }
        packed
    }

    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, stride: usize) -> [I; 4] {
        // SAFETY: `self` proves the instructions, and the caller that the four rows are readable.
        unsafe {
            let mut rows = [vdupq_n_s32(0); 4];
            for r in 0..4 {
                rows[r] = vreinterpretq_s32_u8(vld1q_u8(first.add(r * stride)));
            }
            let [a, b, c, d] = rows;
            let (ac_low, ac_high) = (vzip1q_s32(a, c), vzip2q_s32(a, c));
            let (bd_low, bd_high) = (vzip1q_s32(b, d), vzip2q_s32(b, d));
            [
                vzip1q_s32(ac_low, bd_low),
                vzip2q_s32(ac_low, bd_low),
                vzip1q_s32(ac_high, bd_high),
                vzip2q_s32(ac_high, bd_high),
            ]
        }
    }
}
