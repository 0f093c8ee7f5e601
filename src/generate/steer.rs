//! All that stands between the model's logits and the sampler, and the logprobs of what it chose.

use nibmul_kernels::exp;

use super::Request;
use super::sample::Sampler;
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Value};
use crate::text::Tokenizer;

/// Limits the answer to some language.
pub trait Constraint: Send + Sync {
    /// Sets the logit of every token that cannot come next to minus infinity.
    fn forbid(&mut self, logits: &mut [f32]) -> Result<()>;

    fn accept(&mut self, token: u32) -> Result<()>;
}

/// llama.cpp's penalties on the tokens among the `last`, those of the prompt included.
#[derive(Clone, Copy, Debug)]
pub struct Penalties {
    pub last: usize,
    /// Divides a positive logit, and multiplies a negative one.
    pub repeat: f32,
    pub presence: f32,
    pub frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { last: 64, repeat: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

impl Penalties {
    /// The defaults, but for what the file recommends.
    pub(super) fn of_model(metadata: &Metadata) -> Result<Self> {
        let read = |name: &str| match metadata.value(&format!("general.sampling.penalty_{name}")) {
            Some(Value::Number(number)) => number.float(),
            _ => None,
        };
        let off = Self::default();
        let penalties = Self {
            // A negative number stands for the whole context.
            last: read("last_n")
                .map_or(off.last, |n| if n < 0.0 { usize::MAX } else { n as usize }),
            repeat: read("repeat").filter(|&by| by != 0.0).unwrap_or(off.repeat),
            presence: read("present").unwrap_or(off.presence),
            frequency: read("freq").unwrap_or(off.frequency),
        };
        match penalties.check() {
            Ok(()) => Ok(penalties),
            Err(error) => fail!(InvalidModel, "in the model's general.sampling, {error}"),
        }
    }

    pub fn check(&self) -> Result<()> {
        for (name, value, least) in [
            ("repeat_penalty", self.repeat, 0.01),
            ("presence_penalty", self.presence, -100.0),
            ("frequency_penalty", self.frequency, -100.0),
        ] {
            if !(least..=100.0).contains(&value) {
                fail!(InvalidInput, "{name} must be from {least} to 100, not {value}");
            }
        }
        Ok(())
    }

    fn are_off(&self) -> bool {
        (self.repeat, self.presence, self.frequency) == (1.0, 0.0, 0.0)
    }

    fn apply(&self, history: &[u32], logits: &mut [f32]) {
        if self.are_off() {
            return;
        }
        let mut recent = history[history.len().saturating_sub(self.last)..].to_vec();
        recent.sort_unstable();
        for same in recent.chunk_by(PartialEq::eq) {
            let logit = &mut logits[same[0] as usize];
            let scaled = if *logit > 0.0 { *logit / self.repeat } else { *logit * self.repeat };
            *logit = scaled - (same.len() as f32 * self.frequency + self.presence);
        }
    }
}

#[derive(Default)]
pub struct Steering {
    pub penalties: Penalties,
    /// What to add to the logits of some tokens.
    pub bias: Vec<(u32, f32)>,
    /// These apply in order.
    pub constraints: Vec<Box<dyn Constraint>>,
    /// Asks for [`Logprobs`], with this many of the best tokens.
    pub logprobs: Option<usize>,
}

/// Log-probabilities under the model itself, before any steering or sampling.
#[derive(Clone, Debug)]
pub struct Logprobs {
    pub chosen: (u32, f32),
    pub best: Vec<(u32, f32)>,
}

pub struct Chooser {
    sampler: Sampler,
    steering: Steering,
    ignore_eos: bool,
    pub is_greedy: bool,
}

impl Chooser {
    pub fn new(request: &Request, steering: Steering, vocabulary_len: usize) -> Self {
        let sampler = Sampler::new(&request.sampling, vocabulary_len);
        let Steering { penalties, bias, constraints, logprobs } = &steering;
        let unsteered =
            penalties.are_off() && bias.is_empty() && constraints.is_empty() && logprobs.is_none();
        let is_greedy = unsteered && !request.ignore_eos && request.sampling.temperature == 0.0;
        Self { sampler, steering, ignore_eos: request.ignore_eos, is_greedy }
    }

    /// The token after `history`.
    pub fn choose(
        &mut self,
        tokenizer: &Tokenizer,
        history: &[u32],
        logits: &mut [f32],
    ) -> Result<(u32, Option<Logprobs>)> {
        let Steering { penalties, bias, constraints, logprobs } = &mut self.steering;
        let unsteered = logprobs.map(|count| (count, logits.to_vec()));
        bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        penalties.apply(history, logits);
        if self.ignore_eos {
            tokenizer.end_tokens().iter().for_each(|&end| logits[end as usize] = f32::NEG_INFINITY);
        }
        constraints.iter_mut().try_for_each(|constraint| constraint.forbid(logits))?;
        let token = self.sampler.sample(logits);
        if logits[token as usize] == f32::NEG_INFINITY {
            fail!(InvalidInput, "every token that could come next is banned");
        }
        if !tokenizer.is_end(token) {
            constraints.iter_mut().try_for_each(|constraint| constraint.accept(token))?;
        }
        Ok((token, unsteered.map(|(count, logits)| self.logprobs(&logits, token, count))))
    }

    fn logprobs(&mut self, logits: &[f32], token: u32, count: usize) -> Logprobs {
        let best = self.sampler.keep_best(logits, count.max(1));
        let total: f64 = logits.iter().map(|logit| f64::from(exp(logit - best[0].0))).sum();
        let logprobs = |token: u32| {
            (token, (f64::from(logits[token as usize] - best[0].0) - libm::log(total)) as f32)
        };
        Logprobs {
            chosen: logprobs(token),
            best: best.iter().take(count).map(|best| logprobs(best.1)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_count_only_the_last_tokens() {
        let mut logits = [4.0, 4.0, -4.0, 4.0];
        let penalties = Penalties { last: 3, repeat: 2.0, presence: 0.5, frequency: 0.25 };
        penalties.apply(&[3, 0, 2, 0], &mut logits);
        assert_eq!(logits, [1.0, 4.0, -8.75, 4.0]);
    }
}
