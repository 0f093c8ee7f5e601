//! The inner loop without `sdot`: `smlal` into 16-bit sums, which are added up once for a group.

use std::arch::aarch64::*;

use super::Neon;
use super::neon::I;
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::{Simd, register_ops};

/// Four sums for each of rows 0 and 1, and of rows 2 and 3.
type Partial = [int16x8_t; 2];

impl Neon {
    register_ops! {
        fn no_products() -> Partial { [vdupq_n_s16(0); 2] }
        fn add_products(partial: Partial, codes: I, x: I) -> Partial {
            let (codes, x) = (vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(x));
            [vmlal_s8(partial[0], vget_low_s8(codes), vget_low_s8(x)), vmlal_high_s8(partial[1], codes, x)]
        }
        fn row_sums(partial: Partial) -> I { vpaddq_s32(vpaddlq_s16(partial[0]), vpaddlq_s16(partial[1])) }
    }
}

impl Dot for Neon {
    const TOKENS: usize = 4;
    type Alone = Self;

    #[inline(always)]
    fn alone(self) -> Self {
        self
    }

    #[inline(always)]
    fn dot_pairs(self, sum: I, a: I, b: I) -> I {
        self.add_pair_products(sum, a, b)
    }

    #[inline(always)]
    fn prepare_codes(self, kind: Codes, quads: &mut [I]) {
        if let Codes::Biased { shift } = kind {
            for quad in quads {
                *quad = self.remove_bias(*quad, shift);
            }
        }
    }

    #[inline(always)]
    fn dot<const R: usize, const T: usize>(
        self,
        sums: &mut [[I; R]; T],
        group: Group<'_, Self, R>,
        tokens: [&impl Q8; T],
    ) {
        // Sixteen bits hold only two products of whole bytes.
        let run = if group.kind == Codes::Signed { 2 } else { group.quads.len() };
        let mut partials = [[self.no_products(); R]; T];
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = self.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
                for r in 0..R {
                    partials[t][r] = self.add_products(partials[t][r], group.quads[quad][r], x);
                    if (quad + 1).is_multiple_of(run) {
                        sums[t][r] = group.add_scaled(self, sums[t][r], self.row_sums(partials[t][r]), r);
                        partials[t][r] = self.no_products();
                    }
                }
            }
        });
    }
}
