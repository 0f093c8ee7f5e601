//! Fetching grid entries into 128-bit pieces of a register, for AVX2 and AVX-512 alike.
//!
//! Left to itself, the compiler loads every entry into a register of its own, and then merges them.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::simd::codebook::Index;

#[target_feature(enable = "avx2")]
#[inline]
pub fn two_octets<const N: usize>(grid: &[u64; N], [a, b]: [Index<N>; 2]) -> __m128i {
    let octets;
    // SAFETY: an `Index<N>` is less than `N`, so both loads are inside the grid.
    unsafe {
        asm!(
            "vmovq {octets}, [{grid} + 8 * {a}]",
            "vmovhps {octets}, {octets}, [{grid} + 8 * {b}]",
            octets = out(xmm_reg) octets, grid = in(reg) grid, a = in(reg) a.get(), b = in(reg) b.get(),
            options(readonly, nostack, preserves_flags)
        );
    }
    octets
}
