//! Unpacking blocks into tiles of signed bytes. Sixteen registers of quads are already such a tile.

use std::marker::PhantomData;

use crate::format::Block;
use crate::simd::Simd;
use crate::simd::dot::Codes;
use crate::simd::unpack::{Blocks, Factors, Sink, Unpack, select};

/// The registers of rows in a panel, and its columns.
pub const R: usize = 2;
pub const COLUMNS: usize = 256;

const TOP_BITS: i32 = 0x8080_8080_u32 as i32;
const EVEN_BYTES: u32 = 0x00ff_00ff;

#[repr(C)]
pub struct Panel<S: Simd> {
    /// For each register, the low bytes of its weights and, if they have scales, the high ones.
    pub planes: [[[S::Int; COLUMNS / 4]; 2]; R],
    pub factors: [[Factors<S>; R]; COLUMNS / 16],
    pub mins: [[S::Int; COLUMNS / 32]; R],
}

impl<S: Simd> Panel<S> {
    #[inline(always)]
    pub fn new(s: S) -> Self {
        let (zero, factors) = (s.splat_int(0), Factors::of(s, s.splat(0.0)));
        Self { planes: [[[zero; _]; 2]; R], factors: [[factors; R]; _], mins: [[zero; _]; R] }
    }

    /// Unpacks the first `count` blocks of each of the first rows of `blocks`.
    #[inline(always)]
    pub fn fill<B: Unpack>(&mut self, s: S, blocks: &[B], row_len: usize, count: usize) {
        for block in 0..count {
            for register in 0..R {
                let rows = &blocks[register * S::LANES * row_len + block..];
                let mut sink = Keep { s, panel: self, block, register, format: PhantomData::<B> };
                B::unpack(s, Blocks::new(s, rows, row_len), &mut sink);
            }
        }
    }
}

/// Keeps the groups of one block and one register.
struct Keep<'a, S: Simd, B> {
    s: S,
    panel: &'a mut Panel<S>,
    block: usize,
    register: usize,
    format: PhantomData<B>,
}

/// Turns codes into their levels plus 128. No byte carries into the next.
#[inline(always)]
fn excess_128<S: Simd>(s: S, kind: Codes, codes: S::Int) -> S::Int {
    let difference =
        s.splat_int(i32::from_le_bytes([128u8.wrapping_sub(kind.bias::<S>() as u8); 4]));
    match kind {
        Codes::Signed { .. } => s.xor(codes, difference),
        _ => s.add_int(codes, difference),
    }
}

impl<S: Simd, B: Unpack> Sink<S> for Keep<'_, S, B> {
    #[inline(always)]
    fn group<const Q: usize>(&mut self, index: usize, quads: [S::Int; Q], scales: Option<S::Int>) {
        let (s, first) = (self.s, self.block * B::LEN / 4 + index * Q);
        let ([low, high], flip) = (&mut self.panel.planes[self.register], s.splat_int(TOP_BITS));
        for quad in 0..Q {
            let codes = excess_128(s, B::CODES, quads[quad]);
            let Some(scales) = scales else {
                low[first + quad] = s.xor(codes, flip);
                continue;
            };
            // Each half of a lane becomes `scale * level + 0x8080`, which is positive and so borrows
            // nothing from the other. Its two bytes are then 128 above the signed ones that we want.
            let offset = s.add_int(s.mul_int(scales, s.splat_int(-128 * 0x0001_0001)), flip);
            let mask = s.splat_int(EVEN_BYTES as i32);
            let even = s.add_int(s.mul_int(s.and(codes, mask), scales), offset);
            let odd = s.add_int(s.mul_int(s.and(s.shift_right(codes, 8), mask), scales), offset);
            low[first + quad] = s.xor(select(s, EVEN_BYTES, even, s.shift_left(odd, 8)), flip);
            high[first + quad] = s.xor(select(s, EVEN_BYTES, s.shift_right(even, 8), odd), flip);
        }
    }

    #[inline(always)]
    fn span(&mut self, index: usize, factors: Factors<S>, mins: &[S::Int]) {
        self.panel.factors[self.block * B::SPANS + index][self.register] = factors;
        self.panel.mins[self.register][..mins.len()].copy_from_slice(mins);
    }
}
