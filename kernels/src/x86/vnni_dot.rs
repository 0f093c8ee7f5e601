//! The inner loop of AVX-512 and AVX-VNNI: one `vpdpbusd` for each quad, straight into 32-bit sums.

use std::arch::x86_64::*;

use super::{Avx512, AvxVnni};
use crate::encoding::Q8;
use crate::simd::dot::{Codes, Dot, Group, for_each_quad};
use crate::simd::register_ops;

trait Vnni: Dot {
    fn add_products(self, partial: Self::Int, codes: Self::Int, x: Self::Int) -> Self::Int;

    /// The same for four quads in a row, whose activations no other register of rows shares.
    #[inline(always)]
    fn add_four(
        self,
        mut partial: Self::Int,
        codes: [Self::Int; 4],
        x: &[[i8; 4]; 4],
    ) -> Self::Int {
        for quad in 0..4 {
            partial =
                self.add_products(partial, codes[quad], self.splat_int(bytemuck::cast(x[quad])));
        }
        partial
    }
}

/// Four chained instructions that broadcast straight from memory. Given intrinsics, the compiler
/// spends an instruction on each broadcast, and splits `vpdpwssd` in two.
macro_rules! four_broadcasts {
    ($name:ident, $instruction:literal, $word:ty) => {
        #[target_feature(enable = "avx512f,avx512vnni")]
        #[inline]
        fn $name(mut sum: __m512i, [a, b, c, d]: [__m512i; 4], x: &[$word; 4]) -> __m512i {
            // SAFETY: the instruction is enabled, and the four read the 16 bytes of `x`.
            unsafe {
                std::arch::asm!(
                    concat!($instruction, " {sum}, {a}, dword ptr [{x}]{{1to16}}"),
                    concat!($instruction, " {sum}, {b}, dword ptr [{x} + 4]{{1to16}}"),
                    concat!($instruction, " {sum}, {c}, dword ptr [{x} + 8]{{1to16}}"),
                    concat!($instruction, " {sum}, {d}, dword ptr [{x} + 12]{{1to16}}"),
                    sum = inout(zmm_reg) sum, x = in(reg) x,
                    a = in(zmm_reg) a, b = in(zmm_reg) b, c = in(zmm_reg) c, d = in(zmm_reg) d,
                    options(pure, readonly, nostack, preserves_flags)
                );
            }
            sum
        }
    };
}
four_broadcasts!(four_quads, "vpdpbusd", [i8; 4]);
four_broadcasts!(four_pairs, "vpdpwssd", [i16; 2]);

macro_rules! vnni_set {
    ($set:ty, $int:ty, $tokens:literal, $small:literal, $quads:ident, $pairs:ident $(, $four_quads:ident, $four_pairs:ident)?) => {
        impl Vnni for $set {
            register_ops! {
                fn add_products(partial: $int, codes: $int, x: $int) -> $int { $quads(partial, codes, x) }
                $(fn add_four(partial: $int, codes: [$int; 4], x: &[[i8; 4]; 4]) -> $int { $four_quads(partial, codes, x) })?
            }
        }

        impl Dot for $set {
            const TOKENS: usize = $tokens;
            const SHARES_UNPACKING: bool = true;
            const SMALL_DIRECT_TOKENS: usize = $small;
            type Alone = Self;

            #[inline(always)]
            fn alone(self) -> Self {
                self
            }

            register_ops! {
                fn dot_pairs(sum: $int, a: $int, b: $int) -> $int { $pairs(sum, a, b) }
                $(fn dot_four_pairs(sum: $int, a: [$int; 4], b: &[[i16; 2]; 4]) -> $int { $four_pairs(sum, a, b) })?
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

/// As an intrinsic, the compiler splits this instruction in two, to shorten a chain that is not our limit.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dot_pairs_512(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

vnni_set!(Avx512, __m512i, 6, 4, _mm512_dpbusd_epi32, dot_pairs_512, four_quads, four_pairs);
vnni_set!(AvxVnni, __m256i, 4, 1, _mm256_dpbusd_avx_epi32, _mm256_dpwssd_avx_epi32);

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
    if R == 1 {
        for (four, quads) in group.quads.as_chunks::<4>().0.iter().enumerate() {
            let codes = [quads[0][0], quads[1][0], quads[2][0], quads[3][0]];
            for t in 0..T {
                let x = &group.activations(tokens[t]).as_chunks().0[four];
                partials[t][0] = s.add_four(partials[t][0], codes, x);
            }
        }
    } else {
        for_each_quad!(quad in group {
            for t in 0..T {
                let x = s.splat_int(bytemuck::cast(group.activations(tokens[t])[quad]));
                for r in 0..R {
                    partials[t][r] = s.add_products(partials[t][r], group.quads[quad][r], x);
                }
            }
        });
    }
    // If the products fit 16 bits, one instruction scales and adds them.
    let is_short = group.kind.sum_fits_16_bits(group.quads.len());
    for t in 0..T {
        for r in 0..R {
            sums[t][r] = match group.scales {
                Some(scales) if is_short => {
                    s.dot_pairs(sums[t][r], partials[t][r], s.and(scales[r], s.splat_int(0xffff)))
                }
                _ => group.add_scaled(s, sums[t][r], partials[t][r], r),
            };
        }
    }
}
