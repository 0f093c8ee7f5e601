//! The inner loop with `sdot`. Its indexed form takes each quad straight from sixteen activations.

use std::arch::aarch64::*;
use std::arch::asm;

use super::neon::{Arm, I, opaque};
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::{Simd, read, register_ops};

/// Adds to each lane the product of its four codes with quad `QUAD` of `x`. The intrinsic is not
/// stable yet.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot<const QUAD: usize>(mut sum: I, codes: I, x: I) -> I {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum, in(vreg) codes, in(vreg) x, const QUAD,
            options(nomem, nostack, preserves_flags)
        );
    }
    sum
}

impl<const ALONE: bool> Arm<1, ALONE> {
    register_ops! {
        fn add_products(partial: I, codes: I, x: I, quad: usize) -> I {
            match quad % 4 {
                0 => sdot::<0>(partial, codes, x),
                1 => sdot::<1>(partial, codes, x),
                2 => sdot::<2>(partial, codes, x),
                _ => sdot::<3>(partial, codes, x),
            }
        }
        fn bias(negated_halves: i32, shift: usize) -> I {
            let sum = vpaddlq_s16(vreinterpretq_s16_s32(opaque(vdupq_n_s32(negated_halves))));
            vshlq_s32(sum, vdupq_n_s32(shift as i32))
        }
    }
}

impl<const ALONE: bool> Dot for Arm<1, ALONE> {
    const TOKENS: usize = 4;
    type Alone = Arm<1, true>;

    #[inline(always)]
    fn alone(self) -> Self::Alone {
        self.dotprod_alone()
    }

    #[inline(always)]
    fn dot_pairs(self, sum: I, a: I, b: I) -> I {
        self.add_pair_products(sum, a, b)
    }

    #[inline(always)]
    fn prepare_codes(self, kind: Codes, quads: &mut [I]) {
        if !ALONE && let Codes::Biased { shift } = kind {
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
        let mut partials = [[self.splat_int(0); R]; T];
        // A panel loses its bias once for all tokens. For one token, it is cheaper to cancel it.
        if ALONE && let Codes::Biased { shift } = group.kind {
            for t in 0..T {
                partials[t] = [self.bias(group.negated_halves(tokens[t]), shift); R];
            }
        }
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = read(&group.activations(tokens[t])[quad - quad % 4..]);
                for r in 0..R {
                    partials[t][r] = self.add_products(partials[t][r], group.quads[quad][r], x, quad);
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
