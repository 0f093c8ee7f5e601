//! The inner loop with `smmla`, which multiplies eight columns of two tokens by two rows.
//!
//! While a span lasts, the sums of tokens `t` and `t + 1` are kept as `smmla` leaves them: rows 0
//! and 1 of both in the place of `t`, and rows 2 and 3 of both in the place of `t + 1`.

use std::arch::aarch64::*;
use std::arch::asm;

use super::I8mm;
use super::neon::{Arm, I};
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::{Simd, read, register_ops};

/// The intrinsic is not stable yet.
#[target_feature(enable = "neon,i8mm")]
#[inline]
fn smmla(mut sums: I, tokens: I, rows: I) -> I {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) tokens, in(vreg) rows,
            options(nomem, nostack, preserves_flags)
        );
    }
    sums
}

impl I8mm {
    register_ops! {
        fn add_products(partial: I, tokens: I, rows: I) -> I { smmla(partial, tokens, rows) }
        // Eight columns of rows 0 and 1, and of rows 2 and 3.
        fn pair_quads(first: I, second: I) -> [I; 2] { [vzip1q_s32(first, second), vzip2q_s32(first, second)] }
        // The low halves of both, and the high halves of both.
        fn pair_halves(a: I, b: I) -> [I; 2] {
            let (a, b) = (vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b));
            [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
        }
    }
}

impl Dot for I8mm {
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
        for pair in quads.as_chunks_mut::<2>().0 {
            *pair = self.pair_quads(pair[0], pair[1]);
            if let Codes::Biased { shift } = kind {
                *pair = [self.remove_bias(pair[0], shift), self.remove_bias(pair[1], shift)];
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
        for pair in 0..T.div_ceil(2) {
            // An odd token out is paired with itself.
            let (t, u) = (2 * pair, (2 * pair + 1).min(T - 1));
            let mut partials = [[self.splat_int(0); 2]; R];
            for_each_quad!(quad in group {
                let first = quad - quad % 4;
                let (a, b) = (read(&group.activations(tokens[t])[first..]), read(&group.activations(tokens[u])[first..]));
                let x = self.pair_halves(a, b)[quad / 2 % 2];
                for r in 0..R {
                    partials[r][quad % 2] = self.add_products(partials[r][quad % 2], x, group.quads[quad][r]);
                }
            });
            for r in 0..R {
                let [low, high] = partials[r];
                if t == u {
                    sums[t][r] =
                        group.add_scaled(self, sums[t][r], self.pair_halves(low, high)[0], r);
                } else {
                    let scales = match group.scales {
                        Some(scales) => self.pair_halves(scales[r], scales[r]),
                        None => [self.splat_int(1); 2],
                    };
                    sums[t][r] = self.add_int(sums[t][r], self.mul_int(low, scales[0]));
                    sums[u][r] = self.add_int(sums[u][r], self.mul_int(high, scales[1]));
                }
            }
        }
    }

    #[inline(always)]
    fn finish<const R: usize, const T: usize>(self, sums: &mut [[I; R]; T]) {
        for pair in 0..T / 2 {
            for r in 0..R {
                [sums[2 * pair][r], sums[2 * pair + 1][r]] =
                    self.pair_halves(sums[2 * pair][r], sums[2 * pair + 1][r]);
            }
        }
    }
}
