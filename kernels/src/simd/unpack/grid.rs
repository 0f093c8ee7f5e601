//! The IQ formats, whose blocks hold indices into a grid.
//!
//! A grid entry is looked up as 16 bits, not as its 4 or 8 bytes, so one lookup serves two or four
//! registers of codes. Its fields and the signs are merged into eight nibbles, an *octet*, which
//! is then expanded as IQ4's nibbles are. An octet's low nibbles are its first quad.

use std::mem::offset_of;

use super::{Blocks, Codes, Factors, Simd, Sink, Unpack, look_up_levels, select, unroll};
use crate::format::grids::{self, Codebook};
use crate::format::iq1::{Iq1M, Iq1S};
use crate::format::iq2::{Iq2S, Iq2Xs, Iq2Xxs};
use crate::format::iq3::{Iq3S, Iq3Xxs};
use crate::simd::Words;

const LOW_HALF: u32 = 0x0000_ffff;
const EVEN_BYTES: u32 = 0x00ff_00ff;
const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
/// The top bit of each nibble of an octet is its sign.
const SIGNS: u32 = 0x8888_8888;

/// A grid with its even weights in each entry's low byte, and its odd weights in the high byte.
/// The fields then reach their nibbles by shifts of whole lanes.
const fn interleaved<const N: usize, const WIDTH: usize>(grid: &Codebook<N, WIDTH>) -> Words<N> {
    let (mut entries, bits, mut i) = ([0; N], 16 / WIDTH, 0);
    while i < N * WIDTH {
        let (entry, weight) = (i / WIDTH, i % WIDTH);
        let field = grid.entries[entry] >> (bits * weight) & ((1 << bits) - 1);
        entries[entry] |= field << (weight % 2 * 8 + weight / 2 * bits);
        i += 1;
    }
    Words::new(entries)
}

static IQ3_XXS: Words<256> = interleaved(&grids::IQ3_XXS);
static IQ3_S: Words<512> = interleaved(&grids::IQ3_S);
static IQ2_XXS: Words<256> = interleaved(&grids::IQ2_XXS);
static IQ2_XS: Words<512> = interleaved(&grids::IQ2_XS);
static IQ2_S: Words<1024> = interleaved(&grids::IQ2_S);
static IQ1: Words<2048> = interleaved(&grids::IQ1);

/// The code of each nibble: its magnitude, negated where the sign is set. With
/// two-bit fields, a nibble's third bit is left over from a neighbour, and must not matter.
const fn signed_levels(magnitudes: &[i8]) -> [i8; 16] {
    let (mut levels, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        let field = nibble % magnitudes.len().next_power_of_two();
        if field < magnitudes.len() {
            levels[nibble] = if nibble < 8 { magnitudes[field] } else { -magnitudes[field] };
        }
        nibble += 1;
    }
    levels
}

const IQ3_XXS_LEVELS: [i8; 16] = signed_levels(grids::IQ3_XXS.levels);
const IQ3_S_LEVELS: [i8; 16] = signed_levels(grids::IQ3_S.levels);
const IQ2_LEVELS: [i8; 16] = signed_levels(grids::IQ2_XXS.levels);
/// `8 * entry + 1`, and `8 * entry - 1` where the sign is set.
const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, -7, 1, 9, 0, -9, -1, 7, 0, -9, -1, 7, 0];

/// A lane's four bytes as 16-bit indices: bytes 0 and 2, then bytes 1 and 3. Their top bytes are
/// junk, which a grid of 256 ignores.
#[inline(always)]
fn byte_indices<S: Simd>(s: S, bytes: S::Int) -> [S::Int; 2] {
    [bytes, s.shift_right(bytes, 8)]
}

/// The same, under further bits: those of index `i` start at bit `first + step * i` of `high`.
#[inline(always)]
fn long_indices<S: Simd>(
    s: S,
    bytes: S::Int,
    high: S::Int,
    first: usize,
    step: usize,
) -> [S::Int; 2] {
    let [even, odd] = byte_indices(s, bytes);
    let tops = select(s, LOW_HALF, moved(s, high, first, 8), moved(s, high, first + 2 * step, 24));
    [select(s, EVEN_BYTES, even, tops), select(s, EVEN_BYTES, odd, s.shift_right(tops, step))]
}

/// Shifts each lane so that bit `from` lands on bit `to`.
#[inline(always)]
fn moved<S: Simd>(s: S, lanes: S::Int, from: usize, to: usize) -> S::Int {
    s.shift_left(s.shift_right(lanes, from.saturating_sub(to)), to.saturating_sub(from))
}

/// The octets of four entries of eight weights, in the order of [`byte_indices`].
#[inline(always)]
fn octets_of_eights<S: Simd>(s: S, entries: [S::Int; 2]) -> [S::Int; 4] {
    let mut octets = [entries[0]; 4];
    for side in 0..2 {
        let pair = entries[side];
        octets[side] = select(s, LOW_HALF, pair, s.shift_left(pair, 14));
        octets[2 + side] = select(s, LOW_HALF, s.shift_right(pair, 16), s.shift_right(pair, 2));
    }
    octets
}

/// The octets of four entries of four weights.
#[inline(always)]
fn octets_of_fours<S: Simd>(s: S, [first, second]: [S::Int; 2]) -> [S::Int; 2] {
    let fronts = select(s, LOW_NIBBLES, first, s.shift_left(second, 4));
    let backs = select(s, LOW_NIBBLES, s.shift_right(first, 4), second);
    [
        select(s, LOW_HALF, fronts, s.shift_left(backs, 16)),
        select(s, LOW_HALF, s.shift_right(fronts, 16), backs),
    ]
}

/// Gives octet `i` the eight signs in byte `i` of `signs`.
#[inline(always)]
fn signed<S: Simd>(s: S, mut octets: [S::Int; 4], signs: S::Int) -> [S::Int; 4] {
    for i in 0..4 {
        // Each nibble keeps its own weight's bit, and the addition carries that to its top.
        let own = s.and(s.repeat_byte(signs, i), s.splat_int(0x8844_2211_u32 as i32));
        octets[i] = select(s, SIGNS, s.add_int(own, s.splat_int(0x0044_6677)), octets[i]);
    }
    octets
}

/// Completes the low seven bits of each byte with the sign that makes their parity even.
#[inline(always)]
fn with_parity<S: Simd>(s: S, bytes: S::Int) -> S::Int {
    const ODD: i8 = i8::MIN;
    const PARITY: [i8; 16] = [0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0];
    // The parity of all eight bits tells whether the eighth, which is junk, has to flip.
    let folded = s.byte_field(s.xor(bytes, s.shift_right(bytes, 4)), 0, 4, 0);
    s.xor(bytes, s.look_up(&PARITY, folded))
}

/// The sign bytes and the scale in a [`SignsAndScale`](crate::format::iq2::SignsAndScale).
#[inline(always)]
fn signs_and_scale<S: Simd>(s: S, word: S::Int) -> (S::Int, S::Int) {
    let pairs = select(s, LOW_HALF, word, s.shift_left(word, 2));
    let bytes = select(s, EVEN_BYTES, pairs, s.shift_left(pairs, 1));
    (with_parity(s, bytes), s.or(s.shift_right(word, 27), s.splat_int(1)))
}

/// `2 * scale + 1`, for the `bits` bits at bit `from`.
#[inline(always)]
fn odd_scale<S: Simd>(s: S, word: S::Int, from: usize, bits: usize) -> S::Int {
    s.or(s.and(moved(s, word, from, 1), s.splat_int((2 << bits) - 1)), s.splat_int(1))
}

/// Expands `Q / 2` octets into `Q` quads.
#[inline(always)]
fn expand<S: Simd, const Q: usize>(
    s: S,
    kind: Codes,
    levels: [i8; 16],
    octets: &[S::Int],
) -> [S::Int; Q] {
    let mut nibbles = [octets[0]; Q];
    for quad in 0..Q {
        nibbles[quad] = s.byte_field(octets[quad / 2], quad % 2 * 4, 4, 0);
    }
    look_up_levels(s, kind, levels, nibbles)
}

/// The factors for a half-precision `d` that counts in steps of `unit`.
#[inline(always)]
fn factors<S: Simd>(s: S, halves: S::Int, unit: f32) -> Factors<S> {
    Factors::of(s, s.mul(s.widen_f16(halves), s.splat(unit)))
}

impl Unpack for Iq3Xxs {
    const CODES: Codes = Codes::Signed { largest: 62 };
    const QUADS: usize = 8;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let rest: [_; 8] = blocks.words(offset_of!(Self, rest));
        for pair in 0..4 {
            let indices = blocks.quads(offset_of!(Self, indices) + 16 * pair);
            unroll!(side in [0, 1] {
                let (sub, front, back) = (2 * pair + side, indices[2 * side], indices[2 * side + 1]);
                let [a, b] = octets_of_fours(s, s.look_up_words(&IQ3_XXS, byte_indices(s, front)));
                let [c, d] = octets_of_fours(s, s.look_up_words(&IQ3_XXS, byte_indices(s, back)));
                let (signs, scale) = signs_and_scale(s, rest[sub]);
                let octets = signed(s, [a, b, c, d], signs);
                sink.group::<8>(sub, expand(s, Self::CODES, IQ3_XXS_LEVELS, &octets), Some(scale));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.25), &[]);
    }
}

impl Unpack for Iq3S {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 8; // 16 * 15 * 127 = 30,480
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let tail: [_; 12] = blocks.words(size_of::<Self>() - 48);
        let [_, high_front, high_back, signs @ .., scales] = tail;
        for pair in 0..4 {
            let indices = blocks.quads(offset_of!(Self, indices) + 16 * pair);
            let high = s.shift_right([high_front, high_back][pair / 2], pair % 2 * 16);
            let scales = s.shift_right(scales, 8 * pair);
            unroll!(side in [0, 1] {
                let front = long_indices(s, indices[2 * side], high, 8 * side, 1);
                let back = long_indices(s, indices[2 * side + 1], high, 8 * side + 4, 1);
                let [a, b] = octets_of_fours(s, s.look_up_words(&IQ3_S, front));
                let [c, d] = octets_of_fours(s, s.look_up_words(&IQ3_S, back));
                let (sub, scale) = (2 * pair + side, odd_scale(s, scales, 4 * side, 4));
                let octets = signed(s, [a, b, c, d], signs[sub]);
                sink.group::<8>(sub, expand(s, Self::CODES, IQ3_S_LEVELS, &octets), Some(scale));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 1.0), &[]);
    }
}

impl Unpack for Iq2Xxs {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 8;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        for pair in 0..4 {
            let words = blocks.quads(offset_of!(Self, subs) + 16 * pair);
            unroll!(side in [0, 1] {
                let entries = s.look_up_words(&IQ2_XXS, byte_indices(s, words[2 * side]));
                let (signs, scale) = signs_and_scale(s, words[2 * side + 1]);
                let octets = signed(s, octets_of_eights(s, entries), signs);
                let codes = expand(s, Self::CODES, IQ2_LEVELS, &octets);
                sink.group::<8>(2 * pair + side, codes, Some(scale));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq2Xs {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 4;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let [_, _, scales @ ..] = blocks.quads(size_of::<Self>() - 16);
        for pair in 0..4 {
            let words = blocks.quads(offset_of!(Self, octets) + 16 * pair);
            let scales = s.shift_right(scales[pair / 2], pair % 2 * 16);
            unroll!(side in [0, 1] {
                let (front, back) = (words[2 * side], words[2 * side + 1]);
                let entries = s.look_up_words(&IQ2_XS, [front, back]);
                let signs = select(s, EVEN_BYTES, s.shift_right(front, 9), s.shift_right(back, 1));
                // These indices were neighbours, not even and odd, so the middle two change places.
                let [a, c, b, d] = signed(s, octets_of_eights(s, entries), with_parity(s, signs));
                unroll!(half in [0, 1] {
                    let codes = expand(s, Self::CODES, IQ2_LEVELS, &[[a, b], [c, d]][half]);
                    let scale = odd_scale(s, scales, 8 * side + 4 * half, 4);
                    sink.group::<4>(4 * pair + 2 * side + half, codes, Some(scale));
                });
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq2S {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 4;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let indices: [_; 8] = blocks.words(offset_of!(Self, indices));
        let signs: [_; 8] = blocks.words(offset_of!(Self, signs));
        let tail = blocks.quads(offset_of!(Self, high));
        for sub in 0..8 {
            let high = s.shift_right(tail[sub / 4], sub % 4 * 8);
            let scales = s.shift_right(tail[2 + sub / 4], sub % 4 * 8);
            let entries = s.look_up_words(&IQ2_S, long_indices(s, indices[sub], high, 0, 2));
            let octets = signed(s, octets_of_eights(s, entries), signs[sub]);
            unroll!(half in [0, 1] {
                let codes = expand(s, Self::CODES, IQ2_LEVELS, &octets[2 * half..]);
                sink.group::<4>(2 * sub + half, codes, Some(odd_scale(s, scales, 4 * half, 4)));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

/// Gives every weight of an IQ1 octet the sign at bit `bit` of `word`.
#[inline(always)]
fn shifted<S: Simd>(s: S, octet: S::Int, word: S::Int, bit: usize) -> S::Int {
    select(s, SIGNS, s.shift_right_signed(s.shift_left(word, 31 - bit), 31), octet)
}

impl Unpack for Iq1S {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 8; // 16 * 9 * 127 = 18,288
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let indices: [_; 8] = blocks.words(offset_of!(Self, indices));
        let high = blocks.quads(offset_of!(Self, high));
        for sub in 0..8 {
            let high = s.shift_right(high[sub / 2], sub % 2 * 16);
            let entries = s.look_up_words(&IQ1, long_indices(s, indices[sub], high, 0, 3));
            let mut octets = octets_of_eights(s, entries);
            for octet in &mut octets {
                *octet = shifted(s, *octet, high, 15);
            }
            let codes = expand(s, Self::CODES, IQ1_LEVELS, &octets);
            sink.group::<8>(sub, codes, Some(odd_scale(s, high, 12, 3)));
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq1M {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 4;
    const SCALED: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let indices: [_; 8] = blocks.words(offset_of!(Self, indices));
        let high = blocks.quads(offset_of!(Self, high));
        let [_, _, scales @ ..] = blocks.quads(size_of::<Self>() - 16);
        for sub in 0..8 {
            let high = s.shift_right(high[sub / 2], sub % 2 * 16);
            let scales = s.shift_right(scales[sub / 4], sub / 2 % 2 * 16 + sub % 2 * 6);
            let entries = s.look_up_words(&IQ1, long_indices(s, indices[sub], high, 0, 4));
            let mut octets = octets_of_eights(s, entries);
            for i in 0..4 {
                octets[i] = shifted(s, octets[i], high, 4 * i + 3);
            }
            unroll!(half in [0, 1] {
                let codes = expand(s, Self::CODES, IQ1_LEVELS, &octets[2 * half..]);
                sink.group::<4>(2 * sub + half, codes, Some(odd_scale(s, scales, 3 * half, 3)));
            });
        }
        let [front, back] = scales;
        let low = select(s, 0x000f, s.shift_right(front, 12), s.shift_right(front, 24));
        let high = select(s, 0x0f00, s.shift_right(back, 4), s.shift_right(back, 16));
        sink.span(0, factors(s, select(s, 0x00ff, low, high), 0.125), &[]);
    }
}
