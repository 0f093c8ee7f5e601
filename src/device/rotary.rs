//! Rotary position embedding (RoPE), with linear and YaRN scaling.
//!
//! The host writes each position's cosines and sines, so every device scales RoPE the same way.

use std::f64::consts::TAU;

use nibmul_kernels::{Pairing, Rope};

use crate::weights::Vector;

/// A model's RoPE settings.
#[derive(Clone, Debug)]
pub struct Rotary {
    pub pairing: Pairing,
    /// The leading dimensions of a head that rotate.
    pub dimensions: usize,
    pub base: f32,
    /// How many times longer the context was made. It divides every frequency that YaRN does not spare.
    pub stretch: f32,
    pub yarn: Option<Yarn>,
    /// Multiplies the rotated dimensions of queries and keys.
    pub attention_factor: f32,
    /// Divides each frequency.
    pub divisors: Option<Vector>,
}

/// YaRN stretches only the slow pairs of dimensions, since the fast ones tell neighbours apart.
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    /// The context that the model was trained for before it was stretched.
    pub original_context: usize,
    /// A pair that turns at least this many times in that context keeps its frequency.
    pub beta_fast: f32,
    /// A pair that turns at most this many times is fully stretched.
    pub beta_slow: f32,
    /// Whether the ramp between those two is widened to whole pairs.
    pub truncate: bool,
}

impl Yarn {
    /// How much of the stretch a pair gets, from 0 to 1.
    fn ramp(&self, base: f32, dimensions: usize, pair: usize) -> f64 {
        let pair_that_turns = |turns: f32| {
            let radians = TAU * f64::from(turns);
            dimensions as f64 * libm::log(self.original_context as f64 / radians)
                / (2.0 * libm::log(base.into()))
        };
        let (mut start, mut end) =
            (pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow));
        if self.truncate {
            (start, end) = (start.floor(), end.ceil());
        }
        // The published definition limits the end by dimensions, although it counts pairs.
        let (start, end) = (start.max(0.0), end.min(dimensions as f64 - 1.0));
        ((pair as f64 - start) / (end - start).max(0.001)).clamp(0.0, 1.0)
    }
}

impl Rotary {
    /// Works out the frequencies, given the values of any `divisors`.
    pub fn tables(&self, divisors: Option<&[f32]>) -> RopeTables {
        let pairs = self.dimensions / 2;
        let frequency = |pair| {
            let original = Rope::frequency(self.base, pair, pairs);
            let ramp = self.yarn.map_or(1.0, |yarn| yarn.ramp(self.base, self.dimensions, pair));
            let scaled = ramp * (original / f64::from(self.stretch)) + (1.0 - ramp) * original;
            scaled / f64::from(divisors.map_or(1.0, |divisors| divisors[pair]))
        };
        RopeTables {
            pairing: self.pairing,
            frequencies: (0..pairs).map(frequency).collect(),
            attention_factor: self.attention_factor,
        }
    }
}

/// Writes the table of cosines and sines for any position.
pub struct RopeTables {
    pairing: Pairing,
    frequencies: Vec<f64>,
    attention_factor: f32,
}

impl RopeTables {
    /// The floats in one position's table.
    pub fn table_len(&self) -> usize {
        4 * self.frequencies.len()
    }

    pub fn fill(&self, position: usize, table: &mut [f32]) {
        Rope::fill(self.pairing, &self.frequencies, position, table);
        table.iter_mut().for_each(|value| *value *= self.attention_factor);
    }
}
