//! Activations in the form that a matrix product reads.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

/// A way to store activations. Each weight [`Format`](crate::Format) asks for one.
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
    /// The 32-bit words that hold `len` activations, rounded up to whole blocks. Their layout is
    /// private. Products are fastest if they start on a cache line.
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

    /// The bytes from token `index` on and those of one token, unless the tokens were picked.
    #[inline]
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn evenly_spaced(&self, index: usize) -> Option<(&'a [u8], usize)> {
        let rest = || (bytemuck::cast_slice(&self.words[index * self.stride..]), 4 * self.stride);
        self.picks.is_none().then(rest)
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
    const ENCODING: Encoding;

    fn scale(&self) -> f32;
    fn codes(&self) -> &[i8];
    fn codes_mut(&mut self) -> &mut [i8];
    /// See [`negated_halves`]. The block is cut into groups of `len` codes, which is 16 or 32.
    fn negated_halves(&self, group: usize, len: usize) -> i32;
    /// Stores the scale, and derives the sums from the codes.
    fn seal(&mut self, scale: f32);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8x32 {
    scale: f32,
    pub sum: f32,
    halves_of_32: [[i16; 2]; 1],
    halves_of_16: [[i16; 2]; 2],
    codes: [i8; 32],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Q8x256 {
    codes: [i8; 256],
    scale: f32,
    /// One for every 32 codes, paired.
    pub sums_of_32: [[i16; 2]; 4],
    /// One for every 16 codes, paired.
    pub sums_of_16: [[i16; 2]; 8],
    halves_of_32: [[i16; 2]; 8],
    halves_of_16: [[i16; 2]; 16],
    /// Whole cache lines keep the codes aligned, and then a matrix unit loads them twice as fast.
    padding: [u32; 11],
}

// A matrix unit reads the codes in place, from the start of a block.
const _: () = assert!(std::mem::offset_of!(Q8x256, codes) == 0);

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

/// Fills in a block's [`negated_halves`], for its groups of both lengths.
#[inline(always)]
fn sum_halves(codes: &[i8], of_16: &mut [[i16; 2]], of_32: &mut [[i16; 2]]) {
    for group in 0..of_16.len() {
        of_16[group] = negated_halves(&codes[16 * group..][..16]);
    }
    for group in 0..of_32.len() {
        let ([a, b], [c, d]) = (of_16[2 * group], of_16[2 * group + 1]);
        of_32[group] = [a + c, b + d];
    }
}

#[inline(always)]
fn sum([first, second]: [i16; 2]) -> i16 {
    -first - second
}

macro_rules! q8_fields {
    () => {
        #[inline(always)]
        fn negated_halves(&self, group: usize, len: usize) -> i32 {
            bytemuck::cast(if len == 16 {
                self.halves_of_16[group]
            } else {
                self.halves_of_32[group]
            })
        }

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
    const ENCODING: Encoding = Encoding::Q8x32;

    q8_fields!();

    #[inline(always)]
    fn seal(&mut self, scale: f32) {
        self.scale = scale;
        sum_halves(&self.codes, &mut self.halves_of_16, &mut self.halves_of_32);
        self.sum = f32::from(sum(self.halves_of_32[0]));
    }
}

impl Q8 for Q8x256 {
    const LEN: usize = 256;
    const ENCODING: Encoding = Encoding::Q8x256;

    q8_fields!();

    #[inline(always)]
    fn seal(&mut self, scale: f32) {
        self.scale = scale;
        sum_halves(&self.codes, &mut self.halves_of_16, &mut self.halves_of_32);
        for group in 0..16 {
            self.sums_of_16[group / 2][group % 2] = sum(self.halves_of_16[group]);
        }
        for group in 0..8 {
            self.sums_of_32[group / 2][group % 2] = sum(self.halves_of_32[group]);
        }
        self.padding = Zeroable::zeroed();
    }
}
