//! The decode loop.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use super::draft::{Drafter, MAX_BATCH};
use super::sample::Sampler;
use super::transcript::Transcript;
use super::vocabulary::Vocabulary;
use super::{Blueprint, Options, Plan, Runner, Sampling};
use crate::error::{Result, fail};
use crate::text::Message;
use crate::weights::CacheStats;

/// What to generate. Start from [`Session::request`], which has the model's own defaults.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The longest answer. By default it may fill the context.
    pub max_tokens: Option<usize>,
    /// Strings that end the answer. No part of one is ever shown.
    pub stop: Vec<String>,
    /// Whether to ban the tokens that would end the answer.
    pub ignore_eos: bool,
}

impl Request {
    pub(crate) fn check(&self) -> Result<()> {
        if self.stop.iter().any(String::is_empty) {
            fail!(InvalidInput, "a stop string cannot be empty");
        }
        self.sampling.check()
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StopReason {
    /// The model ended its turn.
    Eos,
    /// It reached [`Request::max_tokens`].
    Length,
    /// A stop string appeared, or the caller broke off.
    Stop,
    /// The context is full.
    Context,
}

/// A finished answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// All the text that was streamed.
    pub text: String,
    /// Its tokens, without the one that ended the turn.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// From the call to the logits of the first token.
    pub prefill_time: Duration,
    /// From there to the end.
    pub decode_time: Duration,
}

/// A loaded model that answers one prompt at a time.
pub struct Session {
    pub(crate) runner: Runner,
    vocabulary: Vocabulary,
    sampling: Sampling,
}

impl Session {
    /// Loads the GGUF file at `path`. A budget that cannot work is refused before any weight is read.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let blueprint = Blueprint::open(path.as_ref())?;
        let plan = Plan::new(&blueprint, options, None)?;
        Self::load(blueprint, plan)
    }

    pub(crate) fn load(
        Blueprint { model, catalog, mut vocabulary, sampling, .. }: Blueprint,
        plan: Plan,
    ) -> Result<Self> {
        vocabulary.room = plan.room();
        Ok(Self { runner: Runner::load(model, &catalog, plan)?, vocabulary, sampling })
    }

    /// The tokens that ask for the next turn of a conversation, through the file's chat template.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.vocabulary.chat_prompt(messages, None)
    }

    /// The tokens of a text that the model is to continue. Special tokens in it are parsed.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.raw_prompt(text)
    }

    /// A request with the sampling that the file recommends.
    pub fn request(&self) -> Request {
        Request { sampling: self.sampling.clone(), ..Request::default() }
    }

    /// The expert cache's counters since loading, or `None` for a dense model.
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.runner.model.mixtures().next().map(|_| self.runner.device.traffic().experts)
    }

    /// Continues `prompt`, and gives `on_text` each piece of the answer as soon as it is certain.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer> {
        let (runner, tokenizer) = (&mut self.runner, &self.vocabulary.tokenizer);
        let (started, width) = (Instant::now(), tokenizer.vocabulary_len());
        request.check()?;
        runner.plan.check_prompt(prompt, width)?;
        let mut transcript =
            Transcript::new(tokenizer, request, runner.plan.context - prompt.len() + 1, on_text);
        let (mut sampler, mut drafter) = (Sampler::new(&request.sampling, width), Drafter::new());
        let mut choose = |logits: &mut [f32]| {
            if request.ignore_eos {
                tokenizer
                    .end_tokens()
                    .iter()
                    .for_each(|&end| logits[end as usize] = f32::NEG_INFINITY);
            }
            sampler.sample(logits)
        };

        runner.reset()?;
        runner.feed(prompt, 1)?;
        let mut next = choose(runner.logits(0..1)?);
        let prefill_time = started.elapsed();

        let mut batch = Vec::with_capacity(MAX_BATCH);
        let stop_reason = 'answer: loop {
            if let Some(reason) = transcript.push(next) {
                break reason;
            }
            batch.clear();
            batch.push(next);
            if runner.plan.draft {
                let most = runner.plan.logit_rows().min(transcript.room()) - 1;
                drafter.propose(runner.history(), &mut batch, most);
                if batch.len() > 1 && !runner.save()? {
                    batch.truncate(1);
                }
            }
            runner.feed(&batch, batch.len())?;

            // A guess stands if it is the very token that sampling chooses.
            let mut accepted = 0;
            for logits in runner.logits(0..batch.len())?.chunks_mut(width) {
                next = choose(logits);
                if batch.get(accepted + 1) != Some(&next) {
                    break;
                }
                accepted += 1;
                if let Some(reason) = transcript.push(next) {
                    break 'answer reason;
                }
            }
            drafter.learn(batch.len() - 1, accepted);
            runner.rewind(batch.len() - 1 - accepted)?;
        };
        let (text, tokens) = transcript.finish();
        Ok(Answer {
            text,
            tokens,
            stop_reason,
            prefill_time,
            decode_time: started.elapsed() - prefill_time,
        })
    }
}
