//! Choosing a token from logits, in llama.cpp's order: top-k, top-p, min-p, then temperature.

use std::hash::{BuildHasher, RandomState};

use nibmul_kernels::exp;

use crate::error::{Result, fail};
use crate::gguf::{Metadata, Value};

pub const BYTES_PER_TOKEN: usize = size_of::<Candidate>();

/// How tokens are chosen. Ties always go to the lower id.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 always takes the most likely token.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities sum to this. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the best. 0 keeps all.
    pub min_p: f32,
    /// The same seed gives the same answer on every CPU. By default it is random.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: None }
    }
}

impl Sampling {
    /// The defaults, but for what the file recommends.
    pub(super) fn of_model(metadata: &Metadata) -> Result<Self> {
        let default = Self::default();
        let read = |key: &str| metadata.get::<f32>(&format!("general.sampling.{key}"));
        // Some files turn top-k off with -1.
        let top_k = match metadata.value("general.sampling.top_k") {
            Some(Value::Number(number)) => number.float().map(|top_k| top_k as usize),
            _ => None,
        };
        let settings = Self {
            temperature: read("temp")?.unwrap_or(default.temperature),
            top_k: top_k.unwrap_or(default.top_k),
            top_p: read("top_p")?.unwrap_or(default.top_p),
            min_p: read("min_p")?.unwrap_or(default.min_p),
            seed: None,
        };
        settings
            .check()
            .or_else(|error| fail!(InvalidModel, "in the model's general.sampling, {error}"))?;
        Ok(settings)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(0.0..f32::INFINITY).contains(&self.temperature) {
            fail!(InvalidInput, "the temperature must be 0 or more, not {}", self.temperature);
        }
        for (name, value) in [("top-p", self.top_p), ("min-p", self.min_p)] {
            if !(0.0..=1.0).contains(&value) {
                fail!(InvalidInput, "{name} must be from 0 to 1, not {value}");
            }
        }
        Ok(())
    }
}

/// A logit and its token.
type Candidate = (f32, u32);

fn best_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

pub struct Sampler {
    settings: Sampling,
    random: u64,
    candidates: Vec<Candidate>,
}

impl Sampler {
    pub fn new(settings: &Sampling, vocabulary_len: usize) -> Self {
        let random = settings.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        Self { settings: settings.clone(), random, candidates: Vec::with_capacity(vocabulary_len) }
    }

    /// A logit of minus infinity bans its token.
    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        self.keep_best(
            logits,
            if temperature == 0.0 {
                1
            } else if top_k == 0 {
                logits.len()
            } else {
                top_k
            },
        );
        let point = self.uniform();
        let Some(&(best, best_token)) = self.candidates.first() else { return 0 };
        let weight = |candidate: &Candidate, temperature: f32| {
            f64::from(exp((candidate.0 - best) / temperature))
        };
        // The number of leading candidates whose weights reach a share of all of theirs.
        let reaching = |candidates: &[Candidate], share: f64, temperature: f32| {
            let mut left = share
                * candidates.iter().map(|candidate| weight(candidate, temperature)).sum::<f64>();
            let last = candidates.iter().position(|candidate| {
                left -= weight(candidate, temperature);
                left <= 0.0
            });
            last.map_or(candidates.len(), |last| last + 1)
        };
        if self.candidates.len() == 1 {
            return best_token;
        }
        if top_p < 1.0 {
            self.candidates.truncate(reaching(&self.candidates, top_p.into(), 1.0));
        }
        self.candidates.retain(|candidate| weight(candidate, 1.0) >= min_p.into());
        self.candidates[reaching(&self.candidates, point, temperature) - 1].1
    }

    /// Leaves the best `count` in order. Once a cut is known, most runs of logits are below it and
    /// are passed over whole.
    pub fn keep_best(&mut self, logits: &[f32], count: usize) -> &[Candidate] {
        const RUN: usize = 32;
        let mut cut = f32::NEG_INFINITY;
        self.candidates.clear();
        for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
            if run.iter().fold(false, |any, &logit| any | (logit > cut)) {
                self.candidates
                    .extend(run.iter().copied().zip(first..).filter(|&(logit, _)| logit > cut));
                if self.candidates.len() / 2 >= count {
                    cut = self.candidates.select_nth_unstable_by(count - 1, best_first).1.0;
                    self.candidates.truncate(count);
                }
            }
        }
        self.candidates.sort_unstable_by(best_first);
        self.candidates.truncate(count);
        &self.candidates
    }

    /// SplitMix64, written out because a seed must keep its meaning in every release.
    fn uniform(&mut self) -> f64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.random;
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ bits >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFF: Sampling =
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: Some(7) };

    /// Four likely tokens, far apart among many banned ones.
    fn assert_shares(settings: Sampling, expected: [f32; 4]) {
        let mut logits = vec![f32::NEG_INFINITY; 200];
        for (index, probability) in [0.2f32, 0.4, 0.1, 0.3].into_iter().enumerate() {
            logits[50 * index] = probability.ln();
        }
        let (mut sampler, mut shares) = (Sampler::new(&settings, logits.len()), [0.0; 4]);
        for _ in 0..4000 {
            let token = sampler.sample(&logits) as usize;
            assert_eq!(token % 50, 0);
            shares[token / 50] += 1.0 / 4000.0;
        }
        let total: f32 = expected.iter().sum();
        for (share, expected) in shares.into_iter().zip(expected) {
            assert!(
                (share - expected / total).abs() < 0.025 && (share == 0.0) == (expected == 0.0),
                "{shares:?}"
            );
        }
    }

    #[test]
    fn each_filter_keeps_what_it_says() {
        assert_shares(OFF, [2.0, 4.0, 1.0, 3.0]);
        assert_shares(Sampling { temperature: 0.0, ..OFF }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 0.5, ..OFF }, [4.0, 16.0, 1.0, 9.0]);
        assert_shares(Sampling { top_k: 2, ..OFF }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, ..OFF }, [2.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.0, ..OFF }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..OFF }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { min_p: 0.4, temperature: 0.5, ..OFF }, [4.0, 16.0, 0.0, 9.0]);
    }

    #[test]
    fn greedy_ties_go_to_the_lower_id() {
        let logits: Vec<_> = (0..100).map(|token| f32::from(token % 40 == 39)).collect();
        assert_eq!(Sampler::new(&Sampling { temperature: 0.0, ..OFF }, 100).sample(&logits), 39);
    }

    #[test]
    fn a_seed_keeps_its_meaning() {
        let first_of_splitmix = 0xe220_a839_7b1d_cdafu64;
        let uniform = Sampler::new(&Sampling { seed: Some(0), ..OFF }, 0).uniform();
        assert_eq!(uniform, (first_of_splitmix >> 11) as f64 / 2f64.powi(53));
    }
}
