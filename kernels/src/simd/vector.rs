//! Operations on one vector.

use super::Simd;
use super::math::{Sum, clamped_swiglu, exp, gelu, logistic, softmax_weight};
use crate::attention::Partial;
use crate::scalar::math::SUM_LANES;
use crate::scalar::vector as scalar;
use crate::{Activation, Pairing, Rope};

/// Sets each whole register of `$out` to an expression in its own and `$input`'s values, and
/// evaluates to what is left of the two slices.
macro_rules! update {
    ($s:ident, $out:ident, $input:ident, |$a:ident, $b:ident| $result:expr) => {{
        let (mut outs, mut inputs) =
            ($out.chunks_exact_mut(S::LANES), $input.chunks_exact(S::LANES));
        for (out, input) in (&mut outs).zip(&mut inputs) {
            let ($a, $b) = ($s.load(out), $s.load(input));
            $s.store(out, $result);
        }
        (outs.into_remainder(), inputs.remainder())
    }};
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (steps, tail) = values.as_chunks::<SUM_LANES>();
    let mut sum = Sum::zero(s);
    for step in steps {
        for register in 0..Sum::<S>::REGISTERS {
            let value = s.load(&step[register * S::LANES..]);
            sum.0[register] = s.fma(value, value, sum.0[register]);
        }
    }
    scalar::finish_squares(sum.lanes(s), tail)
}

#[inline(always)]
pub fn scale_by<S: Simd>(s: S, values: &mut [f32], scale: f32, weights: &[f32]) {
    let rest = update!(s, values, weights, |x, weight| s.mul(s.mul(x, s.splat(scale)), weight));
    scalar::scale_by(rest.0, scale, rest.1);
}

#[inline(always)]
pub fn add_scaled<S: Simd>(s: S, total: &mut [f32], scale: f32, values: &[f32]) {
    let rest = update!(s, total, values, |total, x| s.fma(x, s.splat(scale), total));
    scalar::add_scaled(rest.0, scale, rest.1);
}

#[inline(always)]
pub fn gate<S: Simd>(s: S, activation: Activation, gates: &[f32], values: &mut [f32]) {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let rest = match activation {
        Activation::Silu => update!(s, values, gates, |x, g| s.mul(x, logistic(s, g, g))),
        Activation::Sigmoid => update!(s, values, gates, |x, g| s.mul(x, logistic(s, one, g))),
        Activation::Gelu => update!(s, values, gates, |x, g| s.mul(x, gelu(s, g))),
        Activation::ClampedSwiglu => update!(s, values, gates, |x, g| clamped_swiglu(s, g, x)),
        Activation::Relu => {
            update!(s, values, gates, |x, g| s.zero_if_at_most(g, zero, s.mul(x, g)))
        }
    };
    scalar::gate(activation, rest.1, rest.0);
}

#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, values: &mut [f32], cap: f32) {
    let mut registers = values.chunks_exact_mut(S::LANES);
    for values in &mut registers {
        let sigmoid = logistic(s, s.splat(1.0), s.mul(s.load(values), s.splat(2.0 / cap)));
        s.store(values, s.fma(sigmoid, s.splat(2.0 * cap), s.splat(-cap)));
    }
    scalar::soft_cap(registers.into_remainder(), cap);
}

#[inline(always)]
pub fn exponentials<S: Simd>(s: S, values: &mut [f32]) {
    let mut registers = values.chunks_exact_mut(S::LANES);
    for values in &mut registers {
        s.store(values, exp(s, s.load(values)));
    }
    scalar::exponentials(registers.into_remainder());
}

#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, scores: &mut [f32]) -> Partial {
    let (steps, tail) = scores.as_chunks_mut::<SUM_LANES>();
    let mut largest = Sum::<S>([s.splat(f32::NEG_INFINITY); 4]);
    for step in steps.iter() {
        for register in 0..Sum::<S>::REGISTERS {
            let scores = s.load(&step[register * S::LANES..]);
            largest.0[register] = s.max(largest.0[register], scores);
        }
    }
    let mut lanes = largest.lanes(s);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] =
                if lanes[lane] > lanes[lane + half] { lanes[lane] } else { lanes[lane + half] };
        }
    }
    let max = tail.iter().copied().fold(lanes[0], f32::max);
    let mut sum = Sum::zero(s);
    for step in steps {
        for register in 0..Sum::<S>::REGISTERS {
            let scores = &mut step[register * S::LANES..];
            let weights = softmax_weight(s, s.sub(s.load(scores), s.splat(max)));
            s.store(scores, weights);
            sum.0[register] = s.add(sum.0[register], weights);
        }
    }
    scalar::finish_weights(sum.lanes(s), tail, max)
}

#[inline(always)]
pub fn rotate<S: Simd>(s: S, rope: Rope<'_>, head: &mut [f32]) {
    let pairs = head.len() / 2;
    let whole = pairs - pairs % S::LANES;
    for pair in (0..whole).step_by(S::LANES) {
        let adjacent = rope.pairing == Pairing::Adjacent;
        let (i, j) = if adjacent { (2 * pair, 2 * pair + S::LANES) } else { (pair, pair + pairs) };
        let (x, y) = (s.load(&head[i..]), s.load(&head[j..]));
        let partners = if adjacent { (s.swap_pairs(x), s.swap_pairs(y)) } else { (y, x) };
        for (at, own, partner) in [(i, x, partners.0), (j, y, partners.1)] {
            let turned = s.mul(partner, s.load(&rope.sines[at..]));
            s.store(&mut head[at..], s.fma(own, s.load(&rope.cosines[at..]), turned));
        }
    }
    scalar::rotate_from(whole, rope, head);
}

#[inline(always)]
pub fn to_halves<S: Simd>(s: S, values: &[f32], halves: &mut [u16]) {
    let limit = half::f16::MAX.to_f32_const();
    let whole = values.len() - values.len() % S::LANES;
    for at in (0..whole).step_by(S::LANES) {
        let clamped = s.min(s.splat(limit), s.max(s.splat(-limit), s.load(&values[at..])));
        s.store_f16(&mut halves[at..], clamped);
    }
    scalar::to_halves(&values[whole..], &mut halves[whole..]);
}

/// Sixteen streams side by side, each fetched ahead, keep more lines in flight than one does.
#[inline(always)]
pub fn stream<S: Simd>(s: S, bytes: &[u8]) -> u32 {
    let lines = bytes.as_chunks::<64>().0;
    // As in `walk`: many distant runs, an odd number of lines apart.
    const RUNS: usize = 16;
    let run = (lines.len() / RUNS).saturating_sub(1) | usize::from(lines.len() >= RUNS);
    let mut all = s.splat_int(0);
    for index in 0..run {
        for lane in 0..RUNS {
            let line = &lines[lane * run + index];
            s.prefetch(line.as_ptr().wrapping_add(512));
            for register in line.chunks_exact(4 * S::LANES) {
                all = s.or(all, s.to_bits(s.load_f32(register)));
            }
        }
    }
    for register in lines[RUNS * run..].as_flattened().chunks_exact(4 * S::LANES) {
        all = s.or(all, s.to_bits(s.load_f32(register)));
    }
    scalar::stream(bytemuck::bytes_of(&s.with_bits(all)))
}
