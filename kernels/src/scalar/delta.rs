//! The gated delta net, its relatives, and the convolution before them.

use super::math::silu;
use crate::Grid;

pub const TAPS: usize = 4;
/// The state is stored as `[stripe][key][value]`, with this many values in a stripe. Values are
/// independent, and a stripe stays in the first-level cache from one pass to the next.
pub const STRIPE: usize = 32;

pub fn convolve(taps: &[f32], biases: &[f32], history: &mut [f32], values: &mut [f32]) {
    let channels = values.len();
    for (channel, value) in values.iter_mut().enumerate() {
        let mut window = [*value; TAPS];
        for age in 0..TAPS - 1 {
            window[age] = history[age * channels + channel];
        }
        let mut sum = biases.get(channel).copied().unwrap_or(0.0);
        for age in 0..TAPS {
            sum = window[age].mul_add(taps[TAPS * channel + age], sum);
        }
        for age in 0..TAPS - 1 {
            history[age * channels + channel] = window[age + 1];
        }
        *value = silu(sum);
    }
}

pub fn steps(
    state: &mut [f32],
    tokens: &[[&[f32]; 2]],
    [decays, rates]: [&[f32]; 2],
    mut values: Grid<'_>,
) {
    for (token, [query, key]) in tokens.iter().enumerate() {
        step(state, query, key, values.token(token), decays[token], rates[token]);
    }
}

fn step(state: &mut [f32], query: &[f32], key: &[f32], value: &mut [f32], decay: f32, rate: f32) {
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

pub fn scan(
    state: &mut [f32],
    [query, key, decays]: [&[f32]; 3],
    value: &mut [f32],
    rate: f32,
    corrects: bool,
) {
    for (index, value) in value.iter_mut().enumerate() {
        let column = &mut state[index / STRIPE * STRIPE * key.len() + index % STRIPE..];
        let mut recalled = 0.0;
        for row in (0..key.len()).filter(|_| corrects) {
            recalled = column[row * STRIPE].mul_add(key[row] * decays[row], recalled);
        }
        let correction = rate * (*value - recalled);
        *value = 0.0;
        for row in 0..key.len() {
            let cell = &mut column[row * STRIPE];
            *cell = correction.mul_add(key[row], *cell * decays[row]);
            *value = cell.mul_add(query[row], *value);
        }
    }
}
