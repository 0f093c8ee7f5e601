//! The inner loop without `sdot`: `smlal` into 16-bit sums, which are added up once for a group.

use std::arch::aarch64::*;
use std::arch::asm;

use super::Neon;
use super::neon::I;
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::{Simd, register_ops};

/// Four sums for each of rows 0 and 1, and of rows 2 and 3.
type Partial = [int16x8_t; 2];

// With the intrinsics, a broadcast `x` turns `smull2` and `smlal2` into two instructions each.
#[inline(always)]
fn products(codes: I, x: I) -> Partial {
    let (low, high);
    // SAFETY: every AArch64 CPU has these instructions, and they touch only these registers.
    unsafe {
        asm!(
            "smull {0:v}.8h, {2:v}.8b, {3:v}.8b",
            "smull2 {1:v}.8h, {2:v}.16b, {3:v}.16b",
            out(vreg) low, lateout(vreg) high, in(vreg) codes, in(vreg) x,
            options(nomem, nostack, preserves_flags)
        );
    }
    [low, high]
}

#[inline(always)]
fn add_products([mut low, mut high]: Partial, codes: I, x: I) -> Partial {
    // SAFETY: as in `products`.
    unsafe {
        asm!(
            "smlal {0:v}.8h, {2:v}.8b, {3:v}.8b",
            "smlal2 {1:v}.8h, {2:v}.16b, {3:v}.16b",
            inout(vreg) low, inout(vreg) high, in(vreg) codes, in(vreg) x,
            options(nomem, nostack, preserves_flags)
        );
    }
    [low, high]
}

/// Has `sum` finished here. The compiler would otherwise put off every group's scaling to the end
/// of the block, and hold on to all that it needs for that.
#[inline(always)]
fn pin(mut sum: I) -> I {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {:v} */", inout(vreg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Neon {
    register_ops! {
        fn no_products() -> Partial { [vdupq_n_s16(0); 2] }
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
        // Each 16-bit sum takes one product from each quad.
        let run = group.kind.products_in_16_bits(group.quads.len()).min(group.quads.len());
        let mut partials = [[self.no_products(); R]; T];
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = self.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
                for r in 0..R {
                    let codes = group.quads[quad][r];
                    partials[t][r] = if quad.is_multiple_of(run) {
                        products(codes, x)
                    } else {
                        add_products(partials[t][r], codes, x)
                    };
                    if (quad + 1).is_multiple_of(run) {
                        let products = self.row_sums(partials[t][r]);
                        sums[t][r] = pin(group.add_scaled(self, sums[t][r], products, r));
                    }
                }
            }
        });
    }
}
