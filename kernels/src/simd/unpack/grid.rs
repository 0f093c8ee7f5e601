//! The IQ formats, whose blocks hold indices into a grid.
//!
//! The indices of all rows are put together in registers, two in each lane, and then looked up.
//! Eight weights, an *octet*, share a byte of signs.

use std::mem::offset_of;

use super::{Blocks, Codes, Factors, Magnitudes, Simd, Sink, Unpack, moved, unroll};
use crate::format::grids;
use crate::format::iq1::{Iq1M, Iq1S};
use crate::format::iq2::{Iq2S, Iq2Xs, Iq2Xxs};
use crate::format::iq3::{Iq3S, Iq3Xxs};
use crate::simd::codebook::{Indices, Quads, octets};

const LOW_HALF: u32 = 0x0000_ffff;
const EVEN_BYTES: u32 = 0x00ff_00ff;
/// The bytes of a lane, for signs that lie in the order of their octets.
const IN_ORDER: &[usize] = &[0, 1, 2, 3];

static IQ3_XXS: Quads<256> = Quads::new(&grids::IQ3_XXS);
static IQ3_S: Quads<512> = Quads::new(&grids::IQ3_S);
static IQ2_XXS: [u64; 256] = octets(&grids::IQ2_XXS, 1, 0);
static IQ2_XS: [u64; 512] = octets(&grids::IQ2_XS, 1, 0);
static IQ2_S: [u64; 1024] = octets(&grids::IQ2_S, 1, 0);
/// `8 * level + 1`, with a bias of 16.
static IQ1: [u64; 2048] = octets(&grids::IQ1, 8, 17);

/// A lane's four bytes as indices: bytes 0 and 2, then bytes 1 and 3.
type Four<S, const N: usize> = [Indices<S, N>; 2];

/// Indices into a grid of 256, from every `step`th word.
#[inline(always)]
fn byte_indices<S: Simd, const W: usize>(s: S, words: &[S::Int], step: usize) -> [Four<S, 256>; W] {
    let mut indices = [[Indices::new(s, s.splat_int(0)); 2]; W];
    for word in 0..W {
        let bytes = words[step * word];
        indices[word] = [Indices::new(s, bytes), Indices::new(s, s.shift_right(bytes, 8))];
    }
    indices
}

/// Indices into a larger grid. In `high`, each of them has `step` bits for its top.
#[inline(always)]
fn long_indices<S: Simd, const N: usize, const W: usize>(
    s: S,
    words: [S::Int; W],
    high: &[S::Int],
    step: usize,
) -> [Four<S, N>; W] {
    let mut indices = [[Indices::new(s, s.splat_int(0)); 2]; W];
    unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
        if word < W {
            let first = word * (4 * step).next_power_of_two();
            let (bytes, high, first) = (words[word], high[first / 32], first % 32);
            let tops = s.select(LOW_HALF, moved(s, high, first, 8), moved(s, high, first + 2 * step, 24));
            let even = s.select(EVEN_BYTES, bytes, tops);
            let odd = s.select(EVEN_BYTES, s.shift_right(bytes, 8), s.shift_right(tops, step));
            indices[word] = [Indices::new(s, even), Indices::new(s, odd)];
        }
    });
    indices
}

/// The two octets that four indices choose in a grid of quads.
#[inline(always)]
fn four_quads<S: Simd, const N: usize>(
    s: S,
    grid: &Quads<N>,
    [even, odd]: &Four<S, N>,
) -> [[S::Int; 2]; 2] {
    let ([a, c], [b, d]) = (s.look_up_quads(grid, even), s.look_up_quads(grid, odd));
    [[a, b], [c, d]]
}

/// The four octets that they choose in a grid of octets.
#[inline(always)]
fn four_octets<S: Simd, const N: usize>(
    s: S,
    grid: &[u64; N],
    [even, odd]: &Four<S, N>,
) -> [[S::Int; 2]; 4] {
    let ([a, c], [b, d]) = (s.look_up_octets(grid, even), s.look_up_octets(grid, odd));
    [a, b, c, d]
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
    let pairs = s.select(LOW_HALF, word, s.shift_left(word, 2));
    let bytes = s.select(EVEN_BYTES, pairs, s.shift_left(pairs, 1));
    (with_parity(s, bytes), s.or(s.shift_right(word, 27), s.splat_int(1)))
}

/// `2 * scale + 1`, for the `bits` bits at bit `from`.
#[inline(always)]
fn odd_scale<S: Simd>(s: S, word: S::Int, from: usize, bits: usize) -> S::Int {
    s.or(s.and(moved(s, word, from, 1), s.splat_int((2 << bits) - 1)), s.splat_int(1))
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
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let indices: [_; 16] = byte_indices(s, &blocks.words::<16>(offset_of!(Self, indices)), 1);
        let rest: [_; 8] = blocks.words(offset_of!(Self, rest));
        for sub in 0..8 {
            let [a, b] = four_quads(s, &IQ3_XXS, &indices[2 * sub]);
            let [c, d] = four_quads(s, &IQ3_XXS, &indices[2 * sub + 1]);
            let (signs, scale) = signs_and_scale(s, rest[sub]);
            let group =
                Magnitudes { kind: Self::CODES, octets: &[a, b, c, d], signs, bytes: IN_ORDER };
            sink.magnitudes::<8>(s, sub, group, scale);
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.25), &[]);
    }
}

impl Unpack for Iq3S {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 8; // 16 * 15 * 127 = 30,480
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let tail: [_; 12] = blocks.words(size_of::<Self>() - 48);
        let [_, high_front, high_back, signs @ .., scales] = tail;
        let words: [_; 16] = blocks.words(offset_of!(Self, indices));
        let indices = long_indices(s, words, &[high_front, high_back], 1);
        for sub in 0..8 {
            let [a, b] = four_quads(s, &IQ3_S, &indices[2 * sub]);
            let [c, d] = four_quads(s, &IQ3_S, &indices[2 * sub + 1]);
            let (signs, scale) = (signs[sub], odd_scale(s, s.shift_right(scales, 4 * sub), 0, 4));
            let group =
                Magnitudes { kind: Self::CODES, octets: &[a, b, c, d], signs, bytes: IN_ORDER };
            sink.magnitudes::<8>(s, sub, group, scale);
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 1.0), &[]);
    }
}

impl Unpack for Iq2Xxs {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 8;
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let words: [_; 16] = blocks.words(offset_of!(Self, subs));
        let indices: [_; 8] = byte_indices(s, &words, 2);
        for sub in 0..8 {
            let octets = four_octets(s, &IQ2_XXS, &indices[sub]);
            let (signs, scale) = signs_and_scale(s, words[2 * sub + 1]);
            let group = Magnitudes { kind: Self::CODES, octets: &octets, signs, bytes: IN_ORDER };
            sink.magnitudes::<8>(s, sub, group, scale);
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq2Xs {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let words: [_; 16] = blocks.words(offset_of!(Self, octets));
        let [_, _, scales @ ..] = blocks.quads(size_of::<Self>() - 16);
        let mut indices = [Indices::new(s, words[0]); 16];
        for word in 1..16 {
            indices[word] = Indices::new(s, words[word]);
        }
        for sub in 0..8 {
            let (front, back) = (words[2 * sub], words[2 * sub + 1]);
            let scales = s.shift_right(scales[sub / 4], sub % 4 * 8);
            // The front's signs go to the even bytes, and the back's to the odd ones.
            let signs = s.select(EVEN_BYTES, s.shift_right(front, 9), s.shift_right(back, 1));
            let signs = with_parity(s, signs);
            unroll!(half in [0, 1] {
                let octets = &s.look_up_octets(&IQ2_XS, &indices[2 * sub + half]);
                let group = Magnitudes { kind: Self::CODES, octets, signs, bytes: &[half, 2 + half] };
                sink.magnitudes::<4>(s, 2 * sub + half, group, odd_scale(s, scales, 4 * half, 4));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq2S {
    const CODES: Codes = Codes::Signed { largest: 43 };
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let signs: [_; 8] = blocks.words(offset_of!(Self, signs));
        let tail = blocks.quads(offset_of!(Self, high));
        let indices = long_indices(s, blocks.words::<8>(offset_of!(Self, indices)), &tail, 2);
        for sub in 0..8 {
            let scales = s.shift_right(tail[2 + sub / 4], sub % 4 * 8);
            let octets = four_octets(s, &IQ2_S, &indices[sub]);
            unroll!(half in [0, 1] {
                let (octets, bytes) = (&octets[2 * half..], &IN_ORDER[2 * half..]);
                let group = Magnitudes { kind: Self::CODES, octets, signs: signs[sub], bytes };
                sink.magnitudes::<4>(s, 2 * sub + half, group, odd_scale(s, scales, 4 * half, 4));
            });
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

/// Turns an IQ1 octet's `8 * level + 1` into `8 * level - 1`, in the lanes whose `word` has `bit`.
#[inline(always)]
fn shifted<S: Simd>(s: S, [front, back]: [S::Int; 2], word: S::Int, bit: usize) -> [S::Int; 2] {
    let negative = s.shift_right_signed(s.shift_left(word, 31 - bit), 31);
    let step = s.and(negative, s.splat_int(-0x0202_0202));
    [s.add_int(front, step), s.add_int(back, step)]
}

impl Unpack for Iq1S {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 8; // 16 * 9 * 127 = 18,288
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let high = blocks.quads(offset_of!(Self, high));
        let indices = long_indices(s, blocks.words::<8>(offset_of!(Self, indices)), &high, 3);
        for sub in 0..8 {
            let high = s.shift_right(high[sub / 2], sub % 2 * 16);
            let octets = four_octets(s, &IQ1, &indices[sub]);
            let mut codes = [high; 8];
            for i in 0..4 {
                [codes[2 * i], codes[2 * i + 1]] = shifted(s, octets[i], high, 15);
            }
            sink.group(sub, codes, Some(odd_scale(s, high, 12, 3)));
        }
        sink.span(0, factors(s, blocks.quads(0)[0], 0.125), &[]);
    }
}

impl Unpack for Iq1M {
    const CODES: Codes = Codes::Biased { shift: 4 };
    const QUADS: usize = 4;
    const SCALED: bool = true;
    const LOOPS: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, blocks: Blocks<'_, S, Self>, sink: &mut impl Sink<S>) {
        let high = blocks.quads(offset_of!(Self, high));
        let indices = long_indices(s, blocks.words::<8>(offset_of!(Self, indices)), &high, 4);
        let [_, _, scales @ ..] = blocks.quads(size_of::<Self>() - 16);
        for sub in 0..8 {
            let high = s.shift_right(high[sub / 2], sub % 2 * 16);
            let scales = s.shift_right(scales[sub / 4], sub / 2 % 2 * 16 + sub % 2 * 6);
            let octets = four_octets(s, &IQ1, &indices[sub]);
            unroll!(half in [0, 1] {
                let [a, b] = shifted(s, octets[2 * half], high, 8 * half + 3);
                let [c, d] = shifted(s, octets[2 * half + 1], high, 8 * half + 7);
                sink.group(2 * sub + half, [a, b, c, d], Some(odd_scale(s, scales, 3 * half, 3)));
            });
        }
        let [front, back] = scales;
        let low = s.select(0x000f, s.shift_right(front, 12), s.shift_right(front, 24));
        let high = s.select(0x0f00, s.shift_right(back, 4), s.shift_right(back, 16));
        sink.span(0, factors(s, s.select(0x00ff, low, high), 0.125), &[]);
    }
}
