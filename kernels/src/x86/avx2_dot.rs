//! The AVX2 inner loop: `vpmaddubsw` into 16-bit sums, and one `vpmaddwd` for a whole group.

use std::arch::x86_64::*;

use super::avx2::{Avx2, pinned};
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, Magnitudes, for_each_quad};
use crate::simd::{Simd, register_ops};

type I = __m256i;

impl Avx2 {
    register_ops! {
        // Sums may wrap on the way: only a run's total, bias cancelled, has to fit. Unpinned, the
        // additions would be reordered into a tree whose branches spill.
        fn add_products(partial: I, products: I) -> I { pinned(_mm256_add_epi16(partial, products)) }
        fn products(kind: Codes, codes: I, x: I) -> I {
            match kind {
                // `vpmaddubsw` needs one side unsigned, so the signs move to the activations.
                Codes::Signed { .. } => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                _ => _mm256_maddubs_epi16(codes, x),
            }
        }
        fn pin(sum: I) -> I { pinned(sum) }
        fn bias(negated_halves: i32, shift: usize) -> I {
            _mm256_sll_epi16(_mm256_set1_epi32(negated_halves), _mm_cvtsi32_si128(shift as i32))
        }
    }
}

impl Dot for Avx2 {
    const TOKENS: usize = 4;
    const SHARES_UNPACKING: bool = true;
    type Alone = Self;

    #[inline(always)]
    fn alone(self) -> Self {
        self
    }

    register_ops! {
        // A scale multiplies both 16-bit halves of its lane.
        fn prepare_scales(scales: I) -> I {
            let low_twice = _mm_set_epi64x(0x0d0c_0d0c_0908_0908, 0x0504_0504_0100_0100);
            _mm256_shuffle_epi8(scales, _mm256_broadcastsi128_si256(low_twice))
        }
        fn dot_pairs(sum: I, a: I, b: I) -> I { _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)) }
    }

    // `vpmaddubsw` would take the signs off the codes again, so they go straight to the activations.
    #[inline(always)]
    fn dot_magnitudes<const Q: usize>(
        self,
        mut sum: I,
        index: usize,
        group: Magnitudes<'_, Self, Q>,
        scales: I,
        token: &impl Q8,
    ) -> Option<I> {
        let mut x = [sum; Q];
        for quad in 0..Q {
            x[quad] =
                self.splat_int(bytemuck::cast(token.codes().as_chunks::<4>().0[index * Q + quad]));
        }
        let x = group.sign(self, x.as_chunks().0, 0);
        let scales = self.prepare_scales(scales);
        let run = (group.kind.products_in_16_bits(Q) / 2).min(Q);
        let mut partial = sum;
        for quad in 0..Q {
            let products =
                self.products(Codes::Unsigned, group.octets[quad / 2][quad % 2], x[quad]);
            partial = if quad.is_multiple_of(run) {
                products
            } else {
                self.add_products(partial, products)
            };
            if (quad + 1).is_multiple_of(run) {
                sum = self.pin(self.dot_pairs(sum, partial, scales));
            }
        }
        Some(sum)
    }

    #[inline(always)]
    fn dot<const R: usize, const T: usize>(
        self,
        sums: &mut [[I; R]; T],
        group: Group<'_, Self, R>,
        tokens: [&impl Q8; T],
    ) {
        let mut partials = [[self.splat_int(0); R]; T];
        if let Codes::Biased { shift } = group.kind {
            for t in 0..T {
                partials[t] = [self.bias(group.negated_halves(tokens[t]), shift); R];
            }
        }
        // Each 16-bit sum takes two products from each quad. Only signed codes need several runs.
        let run = (group.kind.products_in_16_bits(group.quads.len()) / 2).min(group.quads.len());
        let biased = matches!(group.kind, Codes::Biased { .. });
        let scales = group.scales.unwrap_or([self.splat_int(0x0001_0001); R]);
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = self.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
                for r in 0..R {
                    let products = self.products(group.kind, group.quads[quad][r], x);
                    let first = quad.is_multiple_of(run) && !biased;
                    partials[t][r] = if first { products } else { self.add_products(partials[t][r], products) };
                    if (quad + 1).is_multiple_of(run) && quad + 1 < group.quads.len() {
                        sums[t][r] = self.pin(self.dot_pairs(sums[t][r], partials[t][r], scales[r]));
                    }
                }
            }
        });
        for t in 0..T {
            for r in 0..R {
                let sum = self.dot_pairs(sums[t][r], partials[t][r], scales[r]);
                sums[t][r] = if T > 1 { self.pin(sum) } else { sum };
            }
        }
    }
}
