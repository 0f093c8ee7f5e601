//! Formats with 256 weights in a block.

use std::mem::offset_of;

use super::small::look_up_levels;
use super::{Blocks, Codes, Dot, Factors, Simd, Sink, Unpack, nibbles, unroll};
use crate::encoding::Q8x256;
use crate::format::iq4::Iq4Xs;
use crate::format::q4_k::Q4K;
use crate::format::q5_k::Q5K;
use crate::format::q6_k::Q6K;

/// The factors of Q4_K or Q5_K, and their eight scales as bytes. All rows decode together.
#[inline(always)]
fn six_bit_factors<S: Simd>(s: S, header: [S::Int; 4]) -> (Factors<S>, [S::Int; 2]) {
    let [halves, scales, mins, low] = header;
    let scales = [
        s.byte_field(scales, 0, 6, 0),
        s.or(s.byte_field(low, 0, 4, 0), s.byte_field(scales, 6, 2, 4)),
    ];
    let mins = [
        s.byte_field(mins, 0, 6, 0),
        s.or(s.byte_field(low, 4, 4, 0), s.byte_field(mins, 6, 2, 4)),
    ];
    let mut factors = Factors::new(s, halves);
    factors.m = s.mul(factors.m, s.splat(-1.0));
    unroll!(pair in [0, 1, 2, 3] {
        factors.mins[pair] = s.byte_pair(mins[pair / 2], pair % 2 * 2);
    });
    (factors, scales)
}

#[inline(always)]
fn six_bit_min_products<S: Dot>(s: S, factors: &Factors<S>, x: &Q8x256) -> S::Float {
    let mut sum = s.splat_int(0);
    for pair in 0..4 {
        sum = s.dot_pairs(sum, factors.mins[pair], s.splat_int(bytemuck::cast(x.sums[pair])));
    }
    s.to_float(sum)
}

impl Unpack for Q4K {
    const CODES: Codes = Codes::Unsigned;
    const QUADS: usize = 8; // 16 * 15 * 127 = 30,480
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) -> Factors<S> {
        let (factors, scales) = six_bit_factors(s, blocks.quads(0));
        unroll!(run in [0, 1, 2, 3] {
            let packed = blocks.wide_quads(offset_of!(Self, nibbles) + 32 * run);
            unroll!(side in [0, 1] {
                let sub = 2 * run + side;
                sink.group(sub, nibbles(s, packed, side), Some(s.byte(scales[sub / 4], sub % 4)));
            });
        });
        factors
    }

    #[inline(always)]
    fn min_products<S: Dot>(s: S, factors: &Factors<S>, x: &Q8x256) -> S::Float {
        six_bit_min_products(s, factors, x)
    }
}

impl Unpack for Q5K {
    const CODES: Codes = Codes::Unsigned;
    const QUADS: usize = 4; // 8 * 31 * 127 = 31,496
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) -> Factors<S> {
        let (factors, scales) = six_bit_factors(s, blocks.quads(0));
        for half in 0..2 {
            let high = blocks.quads(offset_of!(Self, high) + 16 * half);
            unroll!(run in [0, 1, 2, 3] {
                let packed = blocks.quads(offset_of!(Self, nibbles) + 32 * run + 16 * half);
                unroll!(side in [0, 1] {
                    let sub = 2 * run + side;
                    let mut codes = nibbles(s, packed, side);
                    for quad in 0..4 {
                        codes[quad] = s.or(codes[quad], s.byte_field(high[quad], sub, 1, 4));
                    }
                    sink.group(2 * sub + half, codes, Some(s.byte(scales[sub / 4], sub % 4)));
                });
            });
        }
        factors
    }

    #[inline(always)]
    fn min_products<S: Dot>(s: S, factors: &Factors<S>, x: &Q8x256) -> S::Float {
        six_bit_min_products(s, factors, x)
    }
}

impl Unpack for Q6K {
    const CODES: Codes = Codes::Biased { shift: 5 };
    const QUADS: usize = 4; // 8 * 32 * 127 = 32,512
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) -> Factors<S> {
        let scales = blocks.quads(offset_of!(Self, scales));
        for half in 0..2 {
            unroll!(column in [0, 1] {
                let high = blocks.quads(offset_of!(Self, high) + 32 * half + 16 * column);
                unroll!(run in [0, 1] {
                    let packed = blocks.quads(64 * half + 32 * run + 16 * column);
                    unroll!(side in [0, 1] {
                        let quarter = 2 * side + run;
                        let codes = s.six_bit_codes(packed, side, high, 2 * quarter);
                        let top = s.shift_left(scales[2 * half + side], 24 - 8 * (2 * run + column));
                        let scale = s.shift_right_signed(top, 24);
                        sink.group(8 * half + 2 * quarter + column, codes, Some(scale));
                    });
                });
            });
        }
        Factors::new(s, s.shift_right(blocks.quads(size_of::<Self>() - 16)[3], 16))
    }
}

impl Unpack for Iq4Xs {
    const CODES: Codes = Codes::Signed;
    const QUADS: usize = 4;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) -> Factors<S> {
        let [d_and_high, low, ..] = blocks.quads(0);
        for sub in 0..8 {
            let low = s.and(s.shift_right(low, 4 * sub), s.splat_int(0x0f));
            let high = s.and(s.shift_right(d_and_high, 12 + 2 * sub), s.splat_int(0x30));
            let scale = s.add_int(s.or(low, high), s.splat_int(-32));
            let packed = blocks.quads(offset_of!(Self, nibbles) + 16 * sub);
            unroll!(side in [0, 1] {
                sink.group(2 * sub + side, look_up_levels(s, nibbles(s, packed, side)), Some(scale));
            });
        }
        Factors::new(s, d_and_high)
    }
}
