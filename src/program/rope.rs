//! Rotary position embedding (RoPE), with linear, YaRN and LongRoPE scaling.
//!
//! The host writes each position's cosines and sines, so every device scales RoPE the same way.

use std::f64::consts::TAU;
use std::ops::Range;

use nibmul_kernels::Pairing;

use crate::error::Result;
use crate::weights::Vector;

/// One layer's RoPE settings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// llama.cpp calls `Adjacent` the normal type of RoPE, and `Halves` the NeoX type.
    pub pairing: Pairing,
    /// The leading dimensions of a head that rotate.
    pub dimensions: usize,
    pub freq_base: f32,
    /// How many times longer the context was made. It divides every frequency that YaRN does not spare.
    pub scaling_factor: f32,
    pub yarn: Option<Yarn>,
    /// Multiplies the rotated dimensions of queries and keys.
    pub attention_factor: f32,
    /// One divisor for each frequency, as in Llama 3.
    pub freq_factors: Option<Vector>,
    /// In LongRoPE, these divisors take their place in a context of more than so many positions.
    pub long_factors: Option<(usize, Vector)>,
    /// Positions are rounded down to a multiple of this, which is usually 1.
    pub position_step: usize,
    /// Whether it turns the other way, which undoes the rotation.
    pub reversed: bool,
}

/// YaRN stretches only the slow pairs of dimensions, since the fast ones tell neighbours apart.
#[derive(Clone, Copy, Debug, PartialEq)]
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

impl Rope {
    /// RoPE with no scaling of any kind.
    pub fn unscaled(pairing: Pairing, dimensions: usize, freq_base: f32) -> Self {
        Self {
            pairing,
            dimensions,
            freq_base,
            scaling_factor: 1.0,
            yarn: None,
            attention_factor: 1.0,
            freq_factors: None,
            long_factors: None,
            position_step: 1,
            reversed: false,
        }
    }

    /// The floats in one position's table: a cosine and a signed sine for each dimension.
    pub fn table_len(&self) -> usize {
        2 * self.dimensions
    }

    /// The radians that each pair turns from one position to the next.
    fn frequencies(&self, freq_factors: Option<&[f32]>) -> Vec<f64> {
        let (pairs, base) = (self.dimensions / 2, self.freq_base);
        let frequency = |pair| {
            let original = nibmul_kernels::Rope::frequency(base, pair, pairs);
            let ramp = self.yarn.map_or(1.0, |yarn| yarn.ramp(base, self.dimensions, pair));
            let stretched = original / f64::from(self.scaling_factor);
            let scaled = ramp * stretched + (1.0 - ramp) * original;
            let radians = scaled / f64::from(freq_factors.map_or(1.0, |factors| factors[pair]));
            if self.reversed { -radians } else { radians }
        };
        (0..pairs).map(frequency).collect()
    }
}

/// Writes a batch's cosines and sines: every token's table for one kind of RoPE, then for the next.
#[derive(Default)]
pub struct RopeTables(Vec<(Rope, Vec<f64>)>);

impl RopeTables {
    /// `vector` gives the values of any [`Rope::freq_factors`].
    pub fn new(
        ropes: &[Rope],
        context: usize,
        mut vector: impl FnMut(Vector) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let entry = |rope: &Rope| {
            let long = rope.long_factors.filter(|&(short_context, _)| context > short_context);
            let factors = long.map(|(_, factors)| factors).or(rope.freq_factors);
            let factors = factors.map(&mut vector).transpose()?;
            Ok((*rope, rope.frequencies(factors.as_deref())))
        };
        ropes.iter().map(entry).collect::<Result<_>>().map(Self)
    }

    /// The floats that each token of a batch takes.
    pub fn token_len(ropes: &[Rope]) -> usize {
        ropes.iter().map(Rope::table_len).sum()
    }

    /// The floats that a batch of `tokens` takes.
    pub fn batch_len(&self, tokens: usize) -> usize {
        self.0.iter().map(|(rope, _)| tokens * rope.table_len()).sum()
    }

    /// Where the tables for `rope` are, in a batch of `tokens`.
    pub fn locate(&self, rope: &Rope, tokens: usize) -> Range<usize> {
        let earlier = self.0.iter().take_while(|(other, _)| other != rope);
        let start: usize = earlier.map(|(other, _)| tokens * other.table_len()).sum();
        start..start + tokens * rope.table_len()
    }

    pub fn fill(&self, positions: impl Iterator<Item = usize> + Clone, mut out: &mut [f32]) {
        for (rope, frequencies) in &self.0 {
            for position in positions.clone() {
                let table = out.split_off_mut(..rope.table_len()).expect("the batch has room");
                let position = position - position % rope.position_step;
                nibmul_kernels::Rope::fill(rope.pairing, frequencies, position, table);
                table.iter_mut().for_each(|value| *value *= rope.attention_factor);
            }
        }
    }
}
