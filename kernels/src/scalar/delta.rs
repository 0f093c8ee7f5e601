//! The gated delta net and the convolution before it.

use super::math::silu;

pub const TAPS: usize = 4;
/// The state is stored as `[stripe][key][value]`, with this many values in a stripe. Values are
/// independent, and a stripe stays in the first-level cache between its two passes.
pub const STRIPE: usize = 32;

pub fn convolve(taps: &[f32], history: &mut [f32], values: &mut [f32]) {
    let channels = values.len();
    for (channel, value) in values.iter_mut().enumerate() {
        let mut window = [*value; TAPS];
        for age in 0..TAPS - 1 {
            window[age] = history[age * channels + channel];
        }
        let mut sum = 0.0;
        for age in 0..TAPS {
            sum = window[age].mul_add(taps[TAPS * channel + age], sum);
        }
        for age in 0..TAPS - 1 {
            history[age * channels + channel] = window[age + 1];
        }
        *value = silu(sum);
    }
}

pub fn step(
    state: &mut [f32],
    query: &[f32],
    key: &[f32],
    value: &mut [f32],
    decay: f32,
    rate: f32,
) {
    for (index, value) in value.iter_mut().enumerate() {
        let column = &mut state[index / STRIPE * STRIPE * key.len() + index % STRIPE..];
        let cells = column.iter().step_by(STRIPE);
        let recalled = cells.zip(key).fold(0.0, |sum, (cell, &key)| cell.mul_add(key, sum));
        let correction = rate * recalled.mul_add(-decay, *value);
        *value = 0.0;
        for ((cell, &key), &query) in column.iter_mut().step_by(STRIPE).zip(key).zip(query) {
            *cell = correction.mul_add(key, *cell * decay);
            *value = cell.mul_add(query, *value);
        }
    }
}
