//! Formats with 32 or 64 weights in a block.

use std::mem::offset_of;

use super::{
    Blocks, Codes, Dot, Factors, Simd, Sink, Small, Unpack, coded, look_up_levels, nibbles,
    swap_bits, unroll,
};
use crate::encoding::Q8x32;
use crate::format::fp4::{self, Mxfp4, Nvfp4};
use crate::format::iq4::{self, Iq4Nl};
use crate::format::q2_0::Q2_0;
use crate::format::q4_0::{Q4_0, Q4_1};
use crate::format::q5_0::{Q5_0, Q5_1};
use crate::format::q8_0::Q8_0;

/// The 32 nibbles that end each block.
#[inline(always)]
fn four_bit_codes<S: Simd>(s: S, block: &Small<S>) -> [S::Int; 8] {
    let ([a, b, c, d], [e, f, g, h]) = (nibbles(s, block.packed, 0), nibbles(s, block.packed, 1));
    [a, b, c, d, e, f, g, h]
}

/// The same, with a fifth bit from the word before them.
#[inline(always)]
fn five_bit_codes<S: Simd>(s: S, block: &Small<S>) -> [S::Int; 8] {
    let mut codes = four_bit_codes(s, block);
    for quad in 0..8 {
        // The product copies bit `i` of the four to bit 4 of byte `i`, with no carries.
        let four = s.and(s.shift_right(block.high, 4 * quad), s.splat_int(15));
        let spread = s.and(s.mul_int(four, s.splat_int(0x0204_0810)), s.splat_int(0x1010_1010));
        codes[quad] = s.or(codes[quad], spread);
    }
    codes
}

/// Implements `Unpack` from an expression for the block's eight quads.
macro_rules! small_format {
    ($block:ty, $kind:expr, $quads:literal, |$s:ident, $small:ident| $codes:expr) => {
        impl Unpack for $block {
            const CODES: Codes = $kind;
            const QUADS: usize = $quads;
            const SCALED: bool = false;

            #[inline(always)]
            fn unpack<S: Simd>($s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
                let $small = blocks.small();
                let codes: [S::Int; 8] = $codes;
                for (index, group) in codes.as_chunks::<$quads>().0.iter().enumerate() {
                    sink.group(index, *group, None);
                }
                sink.span(0, Factors::from_halves($s, $small.head), &[]);
            }

            #[inline(always)]
            fn min_products<S: Dot>(s: S, _mins: &[S::Int], x: &Q8x32) -> S::Float {
                s.splat(x.sum)
            }
        }
    };
}

small_format!(Q4_0, Codes::Biased { shift: 3 }, 8, |s, block| four_bit_codes(s, &block));
small_format!(Q4_1, Codes::Unsigned, 8, |s, block| four_bit_codes(s, &block));
small_format!(Q5_0, Codes::Biased { shift: 4 }, 8, |s, block| five_bit_codes(s, &block));
small_format!(Q5_1, Codes::Unsigned, 4, |s, block| five_bit_codes(s, &block));
small_format!(Iq4Nl, Codes::Signed { largest: 127 }, 8, |s, block| {
    look_up_levels(s, &const { coded::<S, Self>(iq4::LEVELS) }, four_bit_codes(s, &block))
});

impl Unpack for Q8_0 {
    const CODES: Codes = Codes::Signed { largest: 128 };
    const QUADS: usize = 8;
    const SCALED: bool = false;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let mut codes: [_; 8] = blocks.words(offset_of!(Self, codes));
        for quad in &mut codes {
            *quad = s.xor(*quad, s.splat_int(i32::from_le_bytes([S::SIGN_FLIP as u8; 4])));
        }
        sink.group(0, codes, None);
        sink.span(0, Factors::from_halves(s, blocks.quads(0)[0]), &[]);
    }
}

impl Unpack for Mxfp4 {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 8; // 16 * 12 * 127 = 24,384
    const SCALED: bool = false;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let (block, table) = (blocks.small(), &const { coded::<S, Self>(fp4::LEVELS) });
        sink.group(0, look_up_levels(s, table, four_bit_codes(s, &block)), None);
        // These are the bits of 2^(exponent - 128). Only for exponents 0 and 1 is the second larger.
        let exponent = s.byte(block.head, 0);
        let normal = s.add_int(s.shift_left(exponent, 23), s.splat_int(-1 << 23));
        let denormal = s.add_int(s.shift_left(exponent, 21), s.splat_int(1 << 21));
        sink.span(0, Factors::of(s, s.with_bits(s.max_int(normal, denormal))), &[]);
    }
}

impl Unpack for Nvfp4 {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 4;
    const SCALED: bool = false;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        // Adding one sets the top bit of the bytes that are 0x7f, and those are cleared.
        let stored = blocks.quads(0)[0];
        let bytes = s.byte_field(stored, 0, 7, 0);
        let carried = s.add_int(bytes, s.splat_int(0x0101_0101));
        let nans = s.byte_field(s.and(carried, s.xor(carried, stored)), 7, 1, 0);
        let factors = s.xor(bytes, s.mul_int(nans, s.splat_int(0x7f)));
        unroll!(pair in [0, 1] {
            let packed = blocks.quads(offset_of!(Self, nibbles) + 16 * pair);
            unroll!(side in [0, 1] {
                let (span, packed) = (2 * pair + side, [packed[2 * side], packed[2 * side + 1]]);
                let ([a, b], [c, d]) = (nibbles(s, packed, 0), nibbles(s, packed, 1));
                sink.group(span, look_up_levels(s, &const { coded::<S, Self>(fp4::LEVELS) }, [a, b, c, d]), None);
                // E4M3 is the top of a half-precision number that is 256 times smaller.
                let small = s.widen_f16(s.shift_left(s.byte(factors, span), 7));
                sink.span(span, Factors::of(s, s.mul(small, s.splat(128.0))), &[]);
            });
        });
    }
}

impl Unpack for Q2_0 {
    const CODES: Codes = Codes::Biased { shift: 0 };
    const QUADS: usize = 8;
    const SCALED: bool = false;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let Small { head, packed, .. } = blocks.small();
        let factors = Factors::from_halves(s, head);
        unroll!(span in [0, 1] {
            let mut codes = [packed[0]; 8];
            for word in 0..2 {
                // A byte holds a whole quad. Transposed as 4 by 4, it holds one code of each quad.
                let swapped = swap_bits(s, packed[2 * span + word], 0x00cc_00cc, 6);
                let transposed = swap_bits(s, swapped, 0x0000_f0f0, 12);
                for quad in 0..4 {
                    codes[4 * word + quad] = s.byte_field(transposed, 2 * quad, 2, 0);
                }
            }
            sink.group(span, codes, None);
            sink.span(span, factors, &[]);
        });
    }
}
