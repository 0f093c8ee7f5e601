//! The gated delta net, its relatives, and the convolution before them. Lanes are channels, or values.

use super::Simd;
use super::math::logistic;
use crate::Grid;
use crate::scalar::delta::{STRIPE, TAPS};

#[inline(always)]
pub fn convolve<S: Simd>(
    s: S,
    taps: &[f32],
    biases: &[f32],
    history: &mut [f32],
    values: &mut [f32],
) {
    let channels = values.len();
    for (index, taps) in taps.chunks_exact(TAPS * S::LANES).enumerate() {
        let channel = index * S::LANES;
        // SAFETY: the chunk holds four floats, 16 bytes, for each lane.
        let taps = unsafe { s.load_transposed(taps.as_ptr().cast(), 16) };
        let mut window = [s.load(&values[channel..]); TAPS];
        for age in 0..TAPS - 1 {
            window[age] = s.load(&history[age * channels + channel..]);
        }
        let mut sum = if biases.is_empty() { s.splat(0.0) } else { s.load(&biases[channel..]) };
        for age in 0..TAPS {
            sum = s.fma(window[age], s.with_bits(taps[age]), sum);
        }
        for age in 0..TAPS - 1 {
            s.store(&mut history[age * channels + channel..], window[age + 1]);
        }
        s.store(&mut values[channel..], logistic(s, sum, sum));
    }
}

/// One register for each part of a stripe. Only the first `STRIPE / LANES` exist after compilation.
type Stripe<S> = [<S as Simd>::Float; STRIPE / 4];

#[inline(always)]
pub fn steps<S: Simd>(
    s: S,
    state: &mut [f32],
    tokens: &[[&[f32]; 2]],
    [decays, rates]: [&[f32]; 2],
    values: Grid<'_>,
) {
    let (registers, first_key) = (STRIPE / S::LANES, tokens[0][1]);
    let stripes = state.as_chunks_mut::<STRIPE>().0.chunks_exact_mut(first_key.len());
    for (stripe, mut values) in stripes.zip(values.strips(STRIPE)) {
        let mut recalled = [s.splat(0.0); STRIPE / 4];
        for (cells, &key) in stripe.iter().zip(first_key) {
            for r in 0..registers {
                recalled[r] = s.fma(s.load(&cells[r * S::LANES..]), s.splat(key), recalled[r]);
            }
        }
        for (index, &token) in tokens.iter().enumerate() {
            let (value, decay) = (values.token(index), decays[index]);
            let mut corrections = recalled;
            for r in 0..registers {
                let error = s.fma(recalled[r], s.splat(-decay), s.load(&value[r * S::LANES..]));
                corrections[r] = s.mul(s.splat(rates[index]), error);
            }
            let out;
            [out, recalled] = match tokens.get(index + 1) {
                Some(&[_, next]) => update::<S, true>(s, stripe, token, next, decay, corrections),
                None => update::<S, false>(s, stripe, token, first_key, decay, corrections),
            };
            for r in 0..registers {
                s.store(&mut value[r * S::LANES..], out[r]);
            }
        }
    }
}

/// Moves a stripe over one token. Returns its output and, if there is `MORE`, what the `next` key
/// recalls. In one pass, those two chains of additions hide each other's latency.
#[inline(always)]
fn update<S: Simd, const MORE: bool>(
    s: S,
    stripe: &mut [[f32; STRIPE]],
    [query, key]: [&[f32]; 2],
    next: &[f32],
    decay: f32,
    corrections: Stripe<S>,
) -> [Stripe<S>; 2] {
    let stripe_len = STRIPE * stripe.len();
    let [mut out, mut recalled] = [[s.splat(0.0); STRIPE / 4]; 2];
    for (((cells, &key), &query), &next) in stripe.iter_mut().zip(key).zip(query).zip(next) {
        if !MORE {
            // The next stripe arrives while this one, already cached, is updated.
            let ahead = cells.as_ptr().wrapping_add(stripe_len);
            s.prefetch(ahead.cast());
            s.prefetch(ahead.wrapping_add(STRIPE / 2).cast());
        }
        for r in 0..STRIPE / S::LANES {
            let cells = &mut cells[r * S::LANES..];
            let decayed = s.mul(s.load(cells), s.splat(decay));
            let updated = s.fma(corrections[r], s.splat(key), decayed);
            s.store(cells, updated);
            out[r] = s.fma(updated, s.splat(query), out[r]);
            if MORE {
                recalled[r] = s.fma(updated, s.splat(next), recalled[r]);
            }
        }
    }
    [out, recalled]
}

#[inline(always)]
pub fn scan<S: Simd>(
    s: S,
    state: &mut [f32],
    [query, key, decays]: [&[f32]; 3],
    value: &mut [f32],
    rate: f32,
    corrects: bool,
) {
    let registers = STRIPE / S::LANES;
    let stripes = state.as_chunks_mut::<STRIPE>().0.chunks_exact_mut(key.len());
    for (stripe, value) in stripes.zip(value.as_chunks_mut::<STRIPE>().0) {
        let mut recalled = [s.splat(0.0); STRIPE / 4];
        if corrects {
            for ((cells, &key), &decay) in stripe.iter().zip(key).zip(decays) {
                for r in 0..registers {
                    recalled[r] =
                        s.fma(s.load(&cells[r * S::LANES..]), s.splat(key * decay), recalled[r]);
                }
            }
        }
        let mut corrections = recalled;
        for r in 0..registers {
            corrections[r] =
                s.mul(s.splat(rate), s.sub(s.load(&value[r * S::LANES..]), recalled[r]));
        }
        let mut out = [s.splat(0.0); STRIPE / 4];
        for (((cells, &key), &query), &decay) in stripe.iter_mut().zip(key).zip(query).zip(decays) {
            for r in 0..registers {
                let cells = &mut cells[r * S::LANES..];
                let updated =
                    s.fma(corrections[r], s.splat(key), s.mul(s.load(cells), s.splat(decay)));
                s.store(cells, updated);
                out[r] = s.fma(updated, s.splat(query), out[r]);
            }
        }
        for r in 0..registers {
            s.store(&mut value[r * S::LANES..], out[r]);
        }
    }
}
