//! Formats with 32 weights in a block.

use std::mem::offset_of;

use super::{Blocks, Codes, Dot, Factors, Simd, Sink, Unpack, nibbles};
use crate::encoding::Q8x32;
use crate::format::iq4::{Iq4Nl, LEVELS};
use crate::format::q4_0::{Q4_0, Q4_1};
use crate::format::q5_0::{Q5_0, Q5_1};
use crate::format::q8_0::Q8_0;

/// The 32 nibbles that end each block.
#[inline(always)]
fn four_bit_codes<S: Simd, B>(s: S, blocks: &Blocks<'_, S, B>) -> [S::Int; 8] {
    let packed = blocks.quads(size_of::<B>() - 16);
    let ([a, b, c, d], [e, f, g, h]) = (nibbles(s, packed, 0), nibbles(s, packed, 1));
    [a, b, c, d, e, f, g, h]
}

/// The same, with a fifth bit from the word before them.
#[inline(always)]
fn five_bit_codes<S: Simd, B>(s: S, blocks: &Blocks<'_, S, B>) -> [S::Int; 8] {
    let high = blocks.quads(size_of::<B>() - 20)[0];
    let mut codes = four_bit_codes(s, blocks);
    for quad in 0..8 {
        // The product copies bit `i` of the four to bit 4 of byte `i`, with no carries.
        let four = s.and(s.shift_right(high, 4 * quad), s.splat_int(15));
        let spread = s.and(s.mul_int(four, s.splat_int(0x0204_0810)), s.splat_int(0x1010_1010));
        codes[quad] = s.or(codes[quad], spread);
    }
    codes
}

#[inline(always)]
pub(super) fn look_up_levels<S: Simd, const Q: usize>(s: S, mut quads: [S::Int; Q]) -> [S::Int; Q] {
    for quad in &mut quads {
        *quad = s.look_up(&LEVELS, *quad);
    }
    quads
}

/// Implements `Unpack` from an expression for the block's eight quads.
macro_rules! small_format {
    ($block:ty, $kind:expr, $quads:literal, |$s:ident, $blocks:ident| $codes:expr) => {
        impl Unpack for $block {
            const CODES: Codes = $kind;
            const QUADS: usize = $quads;
            const SCALED: bool = false;

            #[inline(always)]
            fn unpack<S: Simd>(
                $s: S,
                $blocks: Blocks<'_, S, Self>,
                sink: &mut impl Sink<S>,
            ) -> Factors<S> {
                let codes: [S::Int; 8] = $codes;
                for (index, group) in codes.as_chunks::<$quads>().0.iter().enumerate() {
                    sink.group(index, *group, None);
                }
                Factors::new($s, $blocks.quads(0)[0])
            }

            #[inline(always)]
            fn min_products<S: Dot>(s: S, _factors: &Factors<S>, x: &Q8x32) -> S::Float {
                s.splat(x.sum)
            }
        }
    };
}

small_format!(Q4_0, Codes::Biased { shift: 3 }, 8, |s, blocks| four_bit_codes(s, &blocks));
small_format!(Q4_1, Codes::Unsigned, 8, |s, blocks| four_bit_codes(s, &blocks));
small_format!(Q5_0, Codes::Biased { shift: 4 }, 8, |s, blocks| five_bit_codes(s, &blocks));
small_format!(Q5_1, Codes::Unsigned, 4, |s, blocks| five_bit_codes(s, &blocks));
small_format!(Q8_0, Codes::Signed, 8, |s, blocks| blocks.wide_quads(offset_of!(Q8_0, codes)));
small_format!(Iq4Nl, Codes::Signed, 8, |s, blocks| look_up_levels(s, four_bit_codes(s, &blocks)));
