//! The inner loop of AVX-512 and AVX-VNNI: one `vpdpbusd` for each quad, straight into 32-bit sums.

use std::arch::x86_64::*;

use super::{Avx512, AvxVnni};
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::register_ops;

trait Vnni: Dot {
    fn add_products(self, partial: Self::Int, codes: Self::Int, x: Self::Int) -> Self::Int;
}

macro_rules! vnni_set {
    ($set:ty, $int:ty, $tokens:literal, $quads:ident, $pairs:ident) => {
        impl Vnni for $set {
            register_ops! {
                fn add_products(partial: $int, codes: $int, x: $int) -> $int { $quads(partial, codes, x) }
            }
        }

        impl Dot for $set {
            const TOKENS: usize = $tokens;
            const SHARES_UNPACKING: bool = size_of::<$int>() == 32;
            type Alone = Self;

            #[inline(always)]
            fn alone(self) -> Self {
                self
            }

            register_ops! {
                fn dot_pairs(sum: $int, a: $int, b: $int) -> $int { $pairs(sum, a, b) }
            }

            #[inline(always)]
            fn dot<const R: usize, const T: usize>(
                self,
                sums: &mut [[$int; R]; T],
                group: Group<'_, Self, R>,
                tokens: [&impl Q8; T],
            ) {
                dot(self, sums, group, tokens);
            }
        }
    };
}

vnni_set!(Avx512, __m512i, 6, _mm512_dpbusd_epi32, _mm512_dpwssd_epi32);
vnni_set!(AvxVnni, __m256i, 4, _mm256_dpbusd_avx_epi32, _mm256_dpwssd_avx_epi32);

#[inline(always)]
fn dot<S: Vnni, const R: usize, const T: usize>(
    s: S,
    sums: &mut [[S::Int; R]; T],
    group: Group<'_, S, R>,
    tokens: [&impl Q8; T],
) {
    let bias = match group.kind {
        Codes::Unsigned => 0,
        Codes::Biased { shift } => 1 << shift,
        Codes::Signed { .. } => 128,
    };
    let mut partials = [[s.splat_int(0); R]; T];
    if bias != 0 {
        for t in 0..T {
            let halves = s.splat_int(group.negated_halves(tokens[t]));
            partials[t] = [s.dot_pairs(partials[t][0], halves, s.splat_int(bias * 0x0001_0001)); R];
        }
    }
    for_each_quad!(quad in group {
        for t in 0..T {
            let x = s.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
            for r in 0..R {
                partials[t][r] = s.add_products(partials[t][r], group.quads[quad][r], x);
            }
        }
    });
    for t in 0..T {
        for r in 0..R {
            sums[t][r] = group.add_scaled(s, sums[t][r], partials[t][r], r);
        }
    }
}
