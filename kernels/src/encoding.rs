//! Activations in the form that a matrix product reads.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::Format;

/// A way to store activations. Each weight [`Format`] asks for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// Unchanged, for weights that are floats themselves.
    F32,
    /// Bytes, with one scale for every 32.
    Q8x32,
    /// Bytes, with one scale for every 256.
    Q8x256,
}

impl Encoding {
    /// The 32-bit words that hold `len` activations, rounded up to whole blocks.
    pub fn words(self, len: usize) -> usize {
        match self {
            Self::F32 => len,
            Self::Q8x32 => len.div_ceil(32) * size_of::<Q8x32>() / 4,
            Self::Q8x256 => len.div_ceil(256) * size_of::<Q8x256>() / 4,
        }
    }

    pub(crate) fn block_len(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Q8x32 => 32,
            Self::Q8x256 => 256,
        }
    }
}

impl Format {
    /// The form in which these weights take their activations.
    pub fn encoding(self) -> Encoding {
        match self.block_len() {
            1 => Encoding::F32,
            32 => Encoding::Q8x32,
            _ => Encoding::Q8x256,
        }
    }
}

/// The encoded activations of some tokens.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) encoding: Encoding,
    pub(crate) columns: usize,
    stride: usize,
    words: &'a [u32],
    picks: Option<&'a [u32]>,
}

impl<'a> Input<'a> {
    /// Views the output of [`Kernels::encode`](crate::Kernels::encode) as tokens of `columns`.
    ///
    /// # Panics
    /// Panics unless `words` holds whole tokens.
    pub fn new(encoding: Encoding, columns: usize, words: &'a [u32]) -> Self {
        let stride = encoding.words(columns);
        assert!(stride > 0 && words.len().is_multiple_of(stride), "words are not whole tokens");
        Self { encoding, columns, stride, words, picks: None }
    }

    /// Only the tokens with these indices, in this order: those that one expert serves.
    ///
    /// # Panics
    /// Panics if the tokens were already picked.
    pub fn pick(self, picks: &'a [u32]) -> Self {
        assert!(self.picks.is_none(), "the tokens were already picked");
        Self { picks: Some(picks), ..self }
    }

    /// A run of the tokens.
    pub fn slice(self, tokens: Range<usize>) -> Self {
        let Range { start, end } = tokens;
        match self.picks {
            Some(picks) => Self { picks: Some(&picks[start..end]), ..self },
            None => Self { words: &self.words[start * self.stride..end * self.stride], ..self },
        }
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.picks.map_or(self.words.len() / self.stride, <[u32]>::len)
    }

    /// One token, as the blocks of its encoding.
    #[inline]
    pub(crate) fn token<X: Pod>(&self, index: usize) -> &'a [X] {
        let index = self.picks.map_or(index, |picks| picks[index] as usize);
        bytemuck::cast_slice(&self.words[index * self.stride..][..self.stride])
    }
}

/// A block of activations as bytes from -127 to 127, with sums that every row would otherwise
/// work out again.
pub(crate) trait Q8: Pod {
    const LEN: usize;

    fn scale(&self) -> f32;
    fn codes(&self) -> &[i8];
    fn codes_mut(&mut self) -> &mut [i8];
    /// See [`negated_halves`]. A group is 16 codes of a large block, or all of a small one.
    fn negated_halves(&self, group: usize) -> i32;
    /// Stores the scale, and derives the sums from the codes.
    fn seal(&mut self, scale: f32);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8x32 {
    scale: f32,
    pub sum: f32,
    negated_halves: [i16; 2],
    codes: [i8; 32],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8x256 {
    codes: [i8; 256],
    scale: f32,
    /// One for every 32 codes, paired.
    pub sums: [[i16; 2]; 4],
    negated_halves: [[i16; 2]; 16],
}

/// Minus the sum of codes 0 and 1 of every four, and minus that of codes 2 and 3: the two 16-bit
/// lanes in which AVX2 accumulates. Shifted left, they cancel the bias of a format's codes.
#[inline(always)]
fn negated_halves(codes: &[i8]) -> [i16; 2] {
    // Flipping the sign bits adds 128 to each byte, so that a word can sum them side by side.
    let mut pairs = 0;
    for quad in codes.as_chunks::<4>().0 {
        let unsigned = bytemuck::cast::<_, u32>(*quad) ^ 0x8080_8080;
        pairs += (unsigned & 0x00ff_00ff) + (unsigned >> 8 & 0x00ff_00ff);
    }
    let excess = 128 * codes.len() as i16 / 2;
    [excess - pairs as i16, excess - (pairs >> 16) as i16]
}

macro_rules! q8_fields {
    () => {
        #[inline(always)]
        fn scale(&self) -> f32 {
            self.scale
        }

        #[inline(always)]
        fn codes(&self) -> &[i8] {
            &self.codes
        }

        #[inline(always)]
        fn codes_mut(&mut self) -> &mut [i8] {
            &mut self.codes
        }
    };
}

impl Q8 for Q8x32 {
    const LEN: usize = 32;

    q8_fields!();

    #[inline(always)]
    fn negated_halves(&self, _group: usize) -> i32 {
        bytemuck::cast(self.negated_halves)
    }

    #[inline(always)]
    fn seal(&mut self, scale: f32) {
        self.scale = scale;
        self.negated_halves = negated_halves(&self.codes);
        self.sum = f32::from(-self.negated_halves[0] - self.negated_halves[1]);
    }
}

impl Q8 for Q8x256 {
    const LEN: usize = 256;

    q8_fields!();

    #[inline(always)]
    fn negated_halves(&self, group: usize) -> i32 {
        bytemuck::cast(self.negated_halves[group])
    }

    #[inline(always)]
    fn seal(&mut self, scale: f32) {
        self.scale = scale;
        for group in 0..16 {
            self.negated_halves[group] = negated_halves(&self.codes[16 * group..][..16]);
        }
        for sub in 0..8 {
            let ([a, b], [c, d]) = (self.negated_halves[2 * sub], self.negated_halves[2 * sub + 1]);
            self.sums[sub / 2][sub % 2] = -(a + b + c + d);
        }
    }
}
