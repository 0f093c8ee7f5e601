//! The integer inner loop that each instruction set writes for itself.
//!
//! Lanes are rows. A lane holds a *quad*, four consecutive codes of its row, and every lane meets
//! the same four activations. So no sum ever crosses lanes, and one row's result is the same
//! whether a register holds 4, 8 or 16 of them.

use super::Simd;
use crate::encoding::Q8;

/// How to read the bytes that a format unpacks to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    /// As they are.
    Unsigned,
    /// Less `1 << shift`.
    Biased { shift: usize },
    /// As two's complement, of magnitude `largest` at most, once [`Simd::SIGN_FLIP`] is undone.
    Signed { largest: usize },
}

impl Codes {
    /// What is added to a level, modulo 256, to give its code.
    #[inline(always)]
    pub const fn bias<S: Simd>(self) -> i8 {
        match self {
            Self::Unsigned => 0,
            Self::Biased { shift } => 1 << shift,
            Self::Signed { .. } => S::SIGN_FLIP,
        }
    }

    /// How many products with activations are sure to sum within 16 bits: a power of two.
    #[inline(always)]
    pub fn products_in_16_bits(self, quads: usize) -> usize {
        match self {
            Self::Signed { largest } => 1 << (i16::MAX as usize / (127 * largest)).ilog2(),
            _ => 2 * quads,
        }
    }

    /// Whether all of a group's products, less the bias, are sure to sum within 16 bits.
    #[inline(always)]
    #[cfg(target_arch = "x86_64")]
    pub fn sum_fits_16_bits(self, quads: usize) -> bool {
        matches!(self, Self::Biased { shift } if (4 * quads * 127) << shift < 1 << 15)
    }
}

/// Four or eight quads that share a scale, from `R` registers of rows.
///
/// Unless the codes are `Signed`, a group is short enough that half of its products, less the
/// bias, sum within 16 bits.
pub struct Group<'a, S: Simd, const R: usize> {
    pub kind: Codes,
    /// Among the groups that meet one block of activations.
    pub index: usize,
    pub quads: &'a [[S::Int; R]],
    pub scales: Option<[S::Int; R]>,
}

impl<S: Simd, const R: usize> Group<'_, S, R> {
    /// The activations that this group meets.
    #[inline(always)]
    pub fn activations<'x>(&self, block: &'x impl Q8) -> &'x [[i8; 4]] {
        &block.codes().as_chunks().0[self.index * self.quads.len()..][..self.quads.len()]
    }

    /// The sums of those activations that cancel a bias.
    #[inline(always)]
    pub fn negated_halves(&self, block: &impl Q8) -> i32 {
        block.negated_halves(self.index, 4 * self.quads.len())
    }

    /// Adds register `r`'s products, one integer in each lane, times their scales.
    #[inline(always)]
    pub fn add_scaled(&self, s: S, sum: S::Int, products: S::Int, r: usize) -> S::Int {
        match self.scales {
            Some(scales) => s.add_int(sum, s.mul_int(products, scales[r])),
            None => s.add_int(sum, products),
        }
    }
}

/// A group of `Q` quads from one register of rows, with its signs still apart.
#[derive(Clone, Copy)]
pub struct Magnitudes<'a, S: Simd, const Q: usize> {
    /// What the codes will be, once they have their signs.
    pub kind: Codes,
    /// Two quads, an *octet*, share a byte of signs.
    pub octets: &'a [[S::Int; 2]],
    pub signs: S::Int,
    /// For each octet, which byte of a lane of `signs` is its own.
    pub bytes: &'a [usize],
}

impl<S: Simd, const Q: usize> Magnitudes<'_, S, Q> {
    /// Gives the group's signs to `octets`, and adds `bias`.
    #[inline(always)]
    pub fn sign(self, s: S, octets: &[[S::Int; 2]], bias: i8) -> [S::Int; Q] {
        let mut quads = [self.signs; Q];
        for i in 0..Q / 2 {
            [quads[2 * i], quads[2 * i + 1]] =
                s.with_signs(octets[i], self.signs, self.bytes[i], bias);
        }
        quads
    }

    /// The group as ordinary codes.
    #[inline(always)]
    pub fn codes(self, s: S) -> [S::Int; Q] {
        self.sign(s, self.octets, self.kind.bias::<S>())
    }
}

pub trait Dot: Simd {
    /// The most tokens whose sums fit in registers: 4 or 6.
    const TOKENS: usize;
    /// Whether a few tokens may do without a panel. That was timed only on x86-64.
    const SHARES_UNPACKING: bool = false;
    /// The most tokens that do without a panel in a format whose groups have no scales.
    const SMALL_DIRECT_TOKENS: usize = 1;
    /// The set that multiplies a single token. It is this one, unless this one needs pairs.
    type Alone: Dot;

    fn alone(self) -> Self::Alone;

    /// Puts a group's codes into the form that `dot` wants, once for all tokens.
    #[inline(always)]
    fn prepare_codes(self, _kind: Codes, _quads: &mut [Self::Int]) {}

    /// The same for a group's scales, which arrive as one integer in each lane.
    #[inline(always)]
    fn prepare_scales(self, scales: Self::Int) -> Self::Int {
        scales
    }

    /// Adds the group's exact, scaled products with each of `T` tokens to `sums`.
    fn dot<const R: usize, const T: usize>(
        self,
        sums: &mut [[Self::Int; R]; T],
        group: Group<'_, Self, R>,
        tokens: [&impl Q8; T],
    );

    /// Like `dot` for one token and the group at `index`, if this set is faster with the signs apart.
    #[inline(always)]
    fn dot_magnitudes<const Q: usize>(
        self,
        _sum: Self::Int,
        _index: usize,
        _group: Magnitudes<'_, Self, Q>,
        _scales: Self::Int,
        _token: &impl Q8,
    ) -> Option<Self::Int> {
        None
    }

    /// After a span's last group, puts `sums` in order if `dot` keeps them in another.
    #[inline(always)]
    fn finish<const R: usize, const T: usize>(self, _sums: &mut [[Self::Int; R]; T]) {}

    /// Adds to each lane of `sum` the two products of its pair in `a` and the 16-bit halves of `b`.
    /// Shared code must take `a` from [`Simd::byte_pair`], and give every lane the same `b`.
    fn dot_pairs(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;

    /// The same four times over, with each `b` in memory.
    #[inline(always)]
    fn dot_four_pairs(self, mut sum: Self::Int, a: [Self::Int; 4], b: &[[i16; 2]; 4]) -> Self::Int {
        for pair in 0..4 {
            sum = self.dot_pairs(sum, a[pair], self.splat_int(bytemuck::cast(b[pair])));
        }
        sum
    }
}

/// A loop over a group's quads that is certain to be unrolled.
macro_rules! for_each_quad {
    ($quad:ident in $group:ident $body:block) => {
        $crate::simd::unroll!($quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if $quad < $group.quads.len() $body
        })
    };
}
pub(crate) use for_each_quad;
