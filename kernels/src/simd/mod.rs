//! The vectorized kernels, written once over the operations that an instruction set supplies.
//! The files mirror `scalar`.
//!
//! Everything here is `#[inline(always)]` and avoids closures, so that it is compiled inside
//! [`Simd::enter`], where the instructions are enabled.

pub mod attention;
pub mod codebook;
pub mod delta;
pub mod dot;
pub mod encode;
pub mod float_matmul;
mod math;
pub mod matmul;
#[cfg(target_arch = "x86_64")]
pub mod tiles;
mod unpack;
pub mod vector;
mod walk;

use bytemuck::Pod;
use codebook::{Indices, Quads};
#[cfg(target_arch = "x86_64")]
pub use unpack::Unpack;

/// An instruction set's registers, as `LANES` lanes of 32 bits. A value proves that the CPU has it.
///
/// Loads and stores use the start of their slice, and panic if it is too short.
pub trait Simd: Copy {
    const LANES: usize;
    const REGISTERS: usize;
    /// What to XOR into signed codes, for a set that can multiply only unsigned ones.
    const SIGN_FLIP: i8 = 0;
    type Float: Pod;
    type Int: Pod;

    /// Runs `kernel`, which must be `#[inline(always)]`, with the instructions enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Starts loading a line into the second-level cache, where it cannot push out the rows in use.
    /// Any address is allowed.
    fn prefetch(self, address: *const u8);
    /// Starts loading a line into the first-level cache too, on the sets where that was timed.
    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        self.prefetch(address);
    }

    fn splat(self, value: f32) -> Self::Float;
    fn load_f16(self, bytes: &[u8]) -> Self::Float;
    fn load_i8(self, bytes: &[u8]) -> Self::Float;
    fn load_bf16(self, bytes: &[u8]) -> Self::Float;
    fn store_f16(self, halves: &mut [u16], vector: Self::Float);

    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// NaN where `b` is.
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// NaN where `b` is.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `if a <= b { 0.0 } else { value }`.
    fn zero_if_at_most(self, a: Self::Float, b: Self::Float, value: Self::Float) -> Self::Float;
    /// Exchanges lanes `2i` and `2i + 1`.
    fn swap_pairs(self, vector: Self::Float) -> Self::Float;

    fn to_bits(self, vector: Self::Float) -> Self::Int;
    fn with_bits(self, bits: Self::Int) -> Self::Float;
    fn to_float(self, integers: Self::Int) -> Self::Float;
    /// Widens the half-precision number in the low 16 bits of each lane.
    fn widen_f16(self, halves: Self::Int) -> Self::Float;
    /// Rounds two registers to nearest even, and stores them as bytes.
    fn store_rounded(self, codes: &mut [i8], low: Self::Float, high: Self::Float);

    fn splat_int(self, value: i32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn max_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn largest_int(self, vector: Self::Int) -> i32;
    fn shift_left(self, vector: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, vector: Self::Int, bits: usize) -> Self::Int;
    fn shift_right_signed(self, vector: Self::Int, bits: usize) -> Self::Int;
    /// Replaces each byte, which must be under 16, by that entry of `table`.
    fn look_up(self, table: &[i8; 16], indices: Self::Int) -> Self::Int;
    /// The entries that the low and the high 16 bits of each lane choose.
    fn look_up_quads<const N: usize>(
        self,
        grid: &Quads<N>,
        indices: &Indices<Self, N>,
    ) -> [Self::Int; 2];
    /// The same for entries of two quads, which are called *octets*.
    fn look_up_octets<const N: usize>(
        self,
        grid: &[u64; N],
        indices: &Indices<Self, N>,
    ) -> [[Self::Int; 2]; 2];
    /// Negates weight `i` of each lane's octet if the lane has bit `i` in byte `index` of `signs`,
    /// and adds `bias` to all.
    fn with_signs(
        self,
        octet: [Self::Int; 2],
        signs: Self::Int,
        index: usize,
        bias: i8,
    ) -> [Self::Int; 2];

    /// Loads 16 bytes from each of `LANES` rows, transposed: vector `i` has, in lane `r`, bytes
    /// `4i..4i + 4` of row `r`.
    ///
    /// # Safety
    /// The 16 bytes at `first + r * stride` must be readable for every lane `r`.
    unsafe fn load_transposed(self, first: *const u8, stride: usize) -> [Self::Int; 4];

    /// The same for 32 bytes, if this set has a faster way than two such loads.
    ///
    /// # Safety
    /// The 32 bytes at `first + r * stride` must be readable for every lane `r`.
    #[inline(always)]
    unsafe fn load_transposed_wide(
        self,
        _first: *const u8,
        _stride: usize,
    ) -> Option<[[Self::Int; 4]; 2]> {
        None
    }

    /// In every byte, moves the `count` bits at bit `from` to bit `to`, and clears the rest.
    #[inline(always)]
    fn byte_field(self, bytes: Self::Int, from: usize, count: usize, to: usize) -> Self::Int {
        let lowered = self.shift_right(bytes, from.saturating_sub(to));
        let moved = self.shift_left(lowered, to.saturating_sub(from));
        self.and(moved, self.splat_int(0x0101_0101 * (((1 << count) - 1) << to)))
    }

    /// The bits of `set` where `mask` has a one, and those of `clear` elsewhere.
    #[inline(always)]
    fn select(self, mask: u32, set: Self::Int, clear: Self::Int) -> Self::Int {
        self.or(
            self.and(set, self.splat_int(mask as i32)),
            self.and(clear, self.splat_int(!mask as i32)),
        )
    }

    /// Byte `index` of each lane, zero-extended.
    #[inline(always)]
    fn byte(self, bytes: Self::Int, index: usize) -> Self::Int {
        self.and(self.shift_right(bytes, 8 * index), self.splat_int(0xff))
    }

    /// Bytes `first` and `first + 1` of each lane, zero-extended to 16 bits, as the pairs that
    /// [`Dot::dot_pairs`](dot::Dot::dot_pairs) takes: by default, in the halves of the lane.
    #[inline(always)]
    fn byte_pair(self, bytes: Self::Int, first: usize) -> Self::Int {
        self.or(self.byte(bytes, first), self.shift_left(self.byte(bytes, first + 1), 16))
    }

    /// In every byte, puts the two bits at bit `from` of `high` above the low (0) or high (1)
    /// nibble of `packed`.
    #[inline(always)]
    fn six_bit_codes(
        self,
        packed: [Self::Int; 4],
        side: usize,
        high: [Self::Int; 4],
        from: usize,
    ) -> [Self::Int; 4] {
        let mut codes = unpack::nibbles(self, packed, side);
        unroll!(quad in [0, 1, 2, 3] {
            codes[quad] = self.or(codes[quad], self.byte_field(high[quad], from, 2, 4));
        });
        codes
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Float {
        read(values)
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Self::Float {
        read(bytes)
    }

    #[inline(always)]
    fn store(self, values: &mut [f32], vector: Self::Float) {
        write(values, vector);
    }
}

/// Defines trait methods from intrinsics that take no pointers. Memory goes through [`read`] and
/// [`write`], which check bounds.
macro_rules! register_ops {
    ($($visibility:vis fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $visibility fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions, which need nothing else.
            unsafe { $body }
        }
    )*};
}
pub(crate) use register_ops;

/// The start of `items`, as a register. Panics if they are too few.
#[inline(always)]
pub fn read<T: Pod, V: Pod>(items: &[T]) -> V {
    bytemuck::pod_read_unaligned(&bytemuck::cast_slice(items)[..size_of::<V>()])
}

/// Overwrites the start of `items` with a register. Panics if it does not fit.
#[inline(always)]
pub fn write<T: Pod, V: Pod>(items: &mut [T], register: V) {
    bytemuck::cast_slice_mut(items)[..size_of::<V>()]
        .copy_from_slice(bytemuck::bytes_of(&register));
}

/// Repeats a block of code with `$index` as each of the constants, which a loop would not promise.
/// With `< LEN`, only those under that constant count. Short loops in code that is inlined many
/// times also compile faster this way.
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {{$({
        let $index: usize = $value;
        $body
    })*}};
    ($index:ident in [$($value:literal),*] < $len:tt $body:block) => {{
        const { assert!($len <= [$($value),*].len()) };
        $(if const { $value < $len } {
            let $index: usize = $value;
            $body
        })*
    }};
}
pub(crate) use unroll;
