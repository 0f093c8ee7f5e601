//! The K-quants and IQ4_XS, with 256 weights in a block.

use std::mem::offset_of;

use super::{
    Blocks, Codes, Dot, Factors, Simd, Sink, Unpack, coded, look_up_levels, moved, nibbles,
    swap_bits, unroll,
};
use crate::encoding::Q8x256;
use crate::format::iq4::{Iq4Xs, LEVELS};
use crate::format::q2_k::Q2K;
use crate::format::q3_k::Q3K;
use crate::format::q4_k::Q4K;
use crate::format::q5_k::Q5K;
use crate::format::q6_k::Q6K;

/// The eight scales of Q4_K or Q5_K as bytes, and their mins in pairs. All rows decode together.
#[inline(always)]
fn six_bit_scales<S: Simd>(s: S, header: [S::Int; 4]) -> ([S::Int; 2], [S::Int; 4]) {
    let [_, scales, mins, low] = header;
    let scales = [
        s.byte_field(scales, 0, 6, 0),
        s.or(s.byte_field(low, 0, 4, 0), s.byte_field(scales, 6, 2, 4)),
    ];
    let mins = [
        s.byte_field(mins, 0, 6, 0),
        s.or(s.byte_field(low, 4, 4, 0), s.byte_field(mins, 6, 2, 4)),
    ];
    let mut pairs = [low; 4];
    unroll!(pair in [0, 1, 2, 3] {
        pairs[pair] = s.byte_pair(mins[pair / 2], pair % 2 * 2);
    });
    (scales, pairs)
}

/// From a word that holds `d` and `dmin`. The K-quants subtract their mins.
#[inline(always)]
fn factors_with_min<S: Simd>(s: S, halves: S::Int) -> Factors<S> {
    let Factors { d, m } = Factors::from_halves(s, halves);
    Factors { d, m: s.mul(m, s.splat(-1.0)) }
}

#[inline(always)]
fn min_products<S: Dot>(s: S, mins: &[S::Int], sums: &[[i16; 2]]) -> S::Float {
    let mut sum = s.splat_int(0);
    for (four, sums) in sums.as_chunks().0.iter().enumerate() {
        sum = s.dot_four_pairs(sum, mins.as_chunks().0[four], sums);
    }
    s.to_float(sum)
}

impl Unpack for Q2K {
    const CODES: Codes = Codes::Unsigned;
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let both = blocks.quads(offset_of!(Self, scales));
        let (scales, mins) = (nibbles(s, both, 0), nibbles(s, both, 1));
        unroll!(run in [0, 1, 2, 3] {
            let packed = blocks.quads(offset_of!(Self, codes) + 16 * run);
            unroll!(quarter in [0, 1, 2, 3] {
                let sub = run / 2 * 8 + 2 * quarter + run % 2;
                let mut codes = packed;
                for quad in &mut codes {
                    *quad = s.byte_field(*quad, 2 * quarter, 2, 0);
                }
                sink.group(sub, codes, Some(s.byte(scales[sub / 4], sub % 4)));
            });
        });
        let mut pairs = [mins[0]; 8];
        unroll!(pair in [0, 1, 2, 3, 4, 5, 6, 7] {
            pairs[pair] = s.byte_pair(mins[pair / 2], pair % 2 * 2);
        });
        sink.span(0, factors_with_min(s, blocks.quads(size_of::<Self>() - 16)[3]), &pairs);
    }

    #[inline(always)]
    fn min_products<S: Dot>(s: S, mins: &[S::Int], x: &Q8x256) -> S::Float {
        min_products(s, mins, &x.sums_of_16)
    }
}

impl Unpack for Q3K {
    const CODES: Codes = Codes::Biased { shift: 2 };
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        // The last 16 bytes start two bytes before the scales, which thus straddle the words.
        let tail = blocks.quads(size_of::<Self>() - 16);
        let mut packed = [tail[0]; 3];
        for i in 0..3 {
            packed[i] = s.or(s.shift_right(tail[i], 16), s.shift_left(tail[i + 1], 16));
        }
        let mut scales = [tail[0]; 4];
        unroll!(four in [0, 1, 2, 3] {
            let low = s.byte_field(packed[four % 2], four / 2 * 4, 4, 0);
            let biased = s.or(low, s.byte_field(packed[2], 2 * four, 2, 4));
            // With its top bit flipped, a scale that is stored plus 32 is in two's complement.
            scales[four] = s.xor(biased, s.splat_int(0x2020_2020));
        });
        let high = blocks.columns(offset_of!(Self, high));
        let low =
            [blocks.columns(offset_of!(Self, low)), blocks.columns(offset_of!(Self, low) + 32)];
        unroll!(column in [0, 1] {
            // Two quarters' low bits lie a nibble apart. Once their third bits do too, one selection
            // puts both codes together.
            let mut high = high.get(column);
            unroll!(quad in [0, 1, 2, 3] {
                high[quad] = swap_bits(s, high[quad], 0x0c0c_0c0c, 2);
            });
            unroll!(half in [0, 1] {
                let low = low[half].get(column);
                unroll!(run in [0, 1] {
                    let mut both = low;
                    unroll!(quad in [0, 1, 2, 3] {
                        let thirds = moved(s, high[quad], 2 * half + run, 2);
                        both[quad] = s.select(0x3333_3333, s.shift_right(both[quad], 2 * run), thirds);
                    });
                    unroll!(side in [0, 1] {
                        let mut codes = both;
                        unroll!(quad in [0, 1, 2, 3] {
                            codes[quad] = s.byte_field(both[quad], 4 * side, 3, 0);
                        });
                        let sub = 8 * half + 4 * side + 2 * run + column;
                        let top = s.shift_left(scales[sub / 4], 26 - sub % 4 * 8);
                        sink.group(sub, codes, Some(s.shift_right_signed(top, 26)));
                    });
                });
            });
        });
        sink.span(0, Factors::from_halves(s, s.shift_right(tail[3], 16)), &[]);
    }
}

impl Unpack for Q4K {
    const CODES: Codes = Codes::Unsigned;
    const QUADS: usize = 8; // 16 * 15 * 127 = 30,480
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let header = blocks.quads(0);
        let (scales, mins) = six_bit_scales(s, header);
        unroll!(run in [0, 1, 2, 3] {
            let packed = blocks.words::<8>(offset_of!(Self, nibbles) + 32 * run);
            unroll!(side in [0, 1] {
                let sub = 2 * run + side;
                sink.group(sub, nibbles(s, packed, side), Some(s.byte(scales[sub / 4], sub % 4)));
            });
        });
        sink.span(0, factors_with_min(s, header[0]), &mins);
    }

    #[inline(always)]
    fn min_products<S: Dot>(s: S, mins: &[S::Int], x: &Q8x256) -> S::Float {
        min_products(s, mins, &x.sums_of_32)
    }
}

impl Unpack for Q5K {
    const CODES: Codes = Codes::Unsigned;
    const QUADS: usize = 4; // 8 * 31 * 127 = 31,496
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let header = blocks.quads(0);
        let (scales, mins) = six_bit_scales(s, header);
        unroll!(half in [0, 1] {
            let high = blocks.quads(offset_of!(Self, high) + 16 * half);
            unroll!(run in [0, 1, 2, 3] {
                let packed = blocks.quads(offset_of!(Self, nibbles) + 32 * run + 16 * half);
                unroll!(side in [0, 1] {
                    let sub = 2 * run + side;
                    let mut codes = nibbles(s, packed, side);
                    unroll!(quad in [0, 1, 2, 3] {
                        codes[quad] = s.or(codes[quad], s.byte_field(high[quad], sub, 1, 4));
                    });
                    sink.group(2 * sub + half, codes, Some(s.byte(scales[sub / 4], sub % 4)));
                });
            });
        });
        sink.span(0, factors_with_min(s, header[0]), &mins);
    }

    #[inline(always)]
    fn min_products<S: Dot>(s: S, mins: &[S::Int], x: &Q8x256) -> S::Float {
        min_products(s, mins, &x.sums_of_32)
    }
}

impl Unpack for Q6K {
    const CODES: Codes = Codes::Biased { shift: 5 };
    const QUADS: usize = 4; // 8 * 32 * 127 = 32,512
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let scales = blocks.quads(offset_of!(Self, scales));
        unroll!(half in [0, 1] {
            let high = blocks.columns(offset_of!(Self, high) + 32 * half);
            let low = [blocks.columns(64 * half), blocks.columns(64 * half + 32)];
            unroll!(column in [0, 1] {
                let high = high.get(column);
                unroll!(run in [0, 1] {
                    let packed = low[run].get(column);
                    unroll!(side in [0, 1] {
                        let quarter = 2 * side + run;
                        let codes = s.six_bit_codes(packed, side, high, 2 * quarter);
                        let top = s.shift_left(scales[2 * half + side], 24 - 8 * (2 * run + column));
                        let scale = s.shift_right_signed(top, 24);
                        sink.group(8 * half + 2 * quarter + column, codes, Some(scale));
                    });
                });
            });
        });
        let d = s.shift_right(blocks.quads(size_of::<Self>() - 16)[3], 16);
        sink.span(0, Factors::from_halves(s, d), &[]);
    }
}

impl Unpack for Iq4Xs {
    const CODES: Codes = Codes::Signed { largest: 127 };
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const DIRECT_TOKENS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let [d_and_high, low, ..] = blocks.quads(0);
        unroll!(sub in [0, 1, 2, 3, 4, 5, 6, 7] {
            let low = s.and(s.shift_right(low, 4 * sub), s.splat_int(0x0f));
            let high = s.and(s.shift_right(d_and_high, 12 + 2 * sub), s.splat_int(0x30));
            let scale = s.add_int(s.or(low, high), s.splat_int(-32));
            let packed = blocks.quads(offset_of!(Self, nibbles) + 16 * sub);
            unroll!(side in [0, 1] {
                let codes = look_up_levels(s, &const { coded::<S, Self>(LEVELS) }, nibbles(s, packed, side));
                sink.group(2 * sub + side, codes, Some(scale));
            });
        });
        sink.span(0, Factors::from_halves(s, d_and_high), &[]);
    }
}
