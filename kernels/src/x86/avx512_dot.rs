//! The AVX-512 inner loop: one `vpdpbusd` for each quad, straight into 32-bit sums.

use std::arch::x86_64::*;

use super::Avx512;
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::{Simd, register_ops};

type I = __m512i;

impl Avx512 {
    register_ops! {
        fn add_products(partial: I, codes: I, x: I) -> I { _mm512_dpbusd_epi32(partial, codes, x) }
    }
}

impl Dot for Avx512 {
    const TOKENS: usize = 6;
    type Alone = Self;

    #[inline(always)]
    fn alone(self) -> Self {
        self
    }

    register_ops! {
        fn dot_pairs(sum: I, a: I, b: I) -> I { _mm512_dpwssd_epi32(sum, a, b) }
    }

    #[inline(always)]
    fn dot<const R: usize, const T: usize>(
        self,
        sums: &mut [[I; R]; T],
        group: Group<'_, Self, R>,
        tokens: [&impl Q8; T],
    ) {
        let bias = match group.kind {
            Codes::Unsigned => 0,
            Codes::Biased { shift } => 1 << shift,
            Codes::Signed { .. } => 128,
        };
        let mut partials = [[self.splat_int(0); R]; T];
        if bias != 0 {
            for t in 0..T {
                let halves = self.splat_int(group.negated_halves(tokens[t]));
                partials[t] =
                    [self.dot_pairs(partials[t][0], halves, self.splat_int(bias * 0x0001_0001)); R];
            }
        }
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = self.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
                for r in 0..R {
                    partials[t][r] = self.add_products(partials[t][r], group.quads[quad][r], x);
                }
            }
        });
        for t in 0..T {
            for r in 0..R {
                sums[t][r] = group.add_scaled(self, sums[t][r], partials[t][r], r);
            }
        }
    }
}
