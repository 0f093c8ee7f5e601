//! Float weights times float activations, in tiles of rows by tokens.

use super::Simd;
use super::math::Sum;
use crate::format::Block;
use crate::format::float::{Bf16, F16, F32};
use crate::scalar::float_matmul::finish_dot;
use crate::scalar::math::SUM_LANES;
use crate::{Grid, Input, Matrix};

pub trait Widen: Block {
    fn widen<S: Simd>(s: S, weights: &[Self]) -> S::Float;
}

macro_rules! widen_with {
    ($($block:ty: $load:ident),*) => {$(
        impl Widen for $block {
            #[inline(always)]
            fn widen<S: Simd>(s: S, weights: &[Self]) -> S::Float {
                s.$load(bytemuck::cast_slice(weights))
            }
        }
    )*};
}
widen_with!(F32: load_f32, F16: load_f16, Bf16: load_bf16);

/// The rows that stay in cache while every token passes over them.
const STRIP_ROWS: usize = 16;

#[inline(always)]
pub fn matmul<B: Widen>(s: impl Simd, matrix: Matrix<'_>, input: Input<'_>, out: Grid<'_>) {
    for (index, mut out) in out.strips(STRIP_ROWS).enumerate() {
        let strip = matrix.slice(index * STRIP_ROWS..index * STRIP_ROWS + out.width());
        let tiled = input.tokens() - input.tokens() % 3;
        for token in (0..tiled).step_by(3) {
            rows::<_, B, 2, 3>(s, strip, input, token, &mut out);
        }
        for token in tiled..input.tokens() {
            rows::<_, B, 4, 1>(s, strip, input, token, &mut out);
        }
    }
}

/// All rows, `R` at a time, against `T` tokens from `first_token`.
#[inline(always)]
fn rows<S: Simd, B: Widen, const R: usize, const T: usize>(
    s: S,
    matrix: Matrix<'_>,
    input: Input<'_>,
    first_token: usize,
    out: &mut Grid<'_>,
) {
    let (last_row, steps) = (out.width() - 1, matrix.columns / SUM_LANES);
    let mut x = [(&[][..], &[][..]); T];
    for t in 0..T {
        let (whole, tail) = input.token::<f32>(first_token + t).as_chunks::<SUM_LANES>();
        x[t] = (&whole[..steps], tail);
    }
    for first_row in (0..=last_row).step_by(R) {
        // Past the end, the last row is simply computed again.
        let mut weights = [(&[][..], &[][..]); R];
        for r in 0..R {
            let row: &[B] = bytemuck::cast_slice(matrix.row(last_row.min(first_row + r)));
            let (whole, tail) = row.as_chunks::<SUM_LANES>();
            weights[r] = (&whole[..steps], tail);
        }
        let mut sums = [[Sum::zero(s); R]; T];
        for step in 0..steps {
            for r in 0..R {
                let row = &weights[r].0[step];
                if T == 1 {
                    s.prefetch(row.as_ptr().wrapping_add(R * matrix.columns).cast());
                }
                for register in 0..Sum::<S>::REGISTERS {
                    let weight = B::widen(s, &row[register * S::LANES..]);
                    for t in 0..T {
                        let sum = &mut sums[t][r].0[register];
                        *sum = s.fma(weight, s.load(&x[t].0[step][register * S::LANES..]), *sum);
                    }
                }
            }
        }
        let mut lanes = [[[0.0; SUM_LANES]; R]; T];
        for t in 0..T {
            for r in 0..R {
                lanes[t][r] = sums[t][r].lanes(s);
            }
        }
        for t in 0..T {
            for r in 0..R {
                let dot = finish_dot(lanes[t][r], weights[r].1, x[t].1);
                out.token(first_token + t)[last_row.min(first_row + r)] = dot;
            }
        }
    }
}
