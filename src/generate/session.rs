//! The library's face: a request, its answer, and a model that takes one at a time.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use super::{DraftCounts, Engine, Job, ModelSpec, Options, Plan, Sampling, Sharing};
use crate::error::{Result, fail};
use crate::text::Message;
use crate::weights::CacheStats;

const ONLY_SLOT: usize = 0;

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
    /// The prompt's tokens that did not have to be run, because the last call began with them too.
    pub reused_tokens: usize,
    pub(crate) stop_string: Option<String>,
    /// It is empty unless the job asked for it.
    pub(crate) embedding: Vec<f32>,
    pub(crate) drafts: DraftCounts,
    /// From the call to the logits of the first token.
    pub prefill_time: Duration,
    /// From there to the end.
    pub decode_time: Duration,
}

impl Answer {
    pub(crate) fn empty() -> Self {
        Self {
            text: String::new(),
            tokens: vec![],
            stop_reason: StopReason::Stop,
            reused_tokens: 0,
            stop_string: None,
            embedding: vec![],
            drafts: DraftCounts::default(),
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }
}

/// A loaded model that answers one prompt at a time.
///
/// What a prompt shares with the last one and its answer is not run again. That changes no bit.
pub struct Session {
    pub(crate) engine: Engine,
    sampling: Sampling,
    warnings: Vec<String>,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Session").field("sampling", &self.sampling).finish_non_exhaustive()
    }
}

impl Session {
    /// Loads the GGUF file at `path`. A budget that cannot work is refused before any weight is read.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let spec = ModelSpec::open(path.as_ref())?;
        let options = Options { sharing: Sharing::in_turn(0), ..options.clone() };
        let plan = Plan::new(&spec, &options, None)?;
        Self::load(spec, plan)
    }

    pub(crate) fn load(spec: ModelSpec, plan: Plan) -> Result<Self> {
        let warnings = spec.warnings(plan.workload.context);
        let sampling = spec.sampling.clone();
        Ok(Self { engine: Engine::load(spec, plan)?, sampling, warnings })
    }

    /// What could make the answers wrong, such as a metadata key that nibmul does not know. Each
    /// is one line with no control characters. The library prints nothing, so show them to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The tokens that ask for the next turn of a conversation, through the file's chat template.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.engine.vocabulary.chat_prompt(messages, None)
    }

    /// The tokens of a text that the model is to continue. Special tokens in it are parsed.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.engine.vocabulary.raw_prompt(text)
    }

    /// A request with the sampling that the file recommends.
    pub fn request(&self) -> Request {
        Request { sampling: self.sampling.clone(), ..Request::default() }
    }

    /// The expert cache's counters since loading, or `None` for a dense model.
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.engine.cache_stats()
    }

    /// Continues `prompt`, and gives `on_text` each piece of the answer as soon as it is certain.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer> {
        self.answer(prompt, Job { request: request.clone(), ..Job::default() }, on_text, || true)
    }

    /// Gives `on_logits` the logits after each of `tokens`, from number `first` on: one number for
    /// each token of the vocabulary, before any sampling. With a `first` of `tokens.len() - 1`, that
    /// is only the prediction of what comes next.
    ///
    /// The tokens before `first` are not run again if the last call began with them too, so a
    /// decoding loop of your own costs one token for each call.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut on_logits: impl FnMut(&[f32]),
    ) -> Result<()> {
        if first >= tokens.len() && !tokens.is_empty() {
            fail!(InvalidInput, "there is no token number {first} among {}", tokens.len());
        }
        // It is still taken if the last `on_text` panicked.
        let _ = self.engine.finish(ONLY_SLOT);
        self.engine.score(tokens, first, |logits| {
            on_logits(logits);
            Ok(())
        })
    }

    /// Does what [`Self::generate`] does, for as long as the answer `is_wanted`, which is asked before each batch.
    pub(crate) fn answer(
        &mut self,
        prompt: &[u32],
        job: Job,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Answer> {
        // It is still taken if the last `on_text` panicked.
        let _ = self.engine.finish(ONLY_SLOT);
        self.engine.start(prompt, job)?;
        while !self.engine.is_over(ONLY_SLOT) && is_wanted() {
            self.engine.step(|_, piece| match piece.text {
                "" => ControlFlow::Continue(()),
                text => on_text(text),
            })?;
        }
        self.engine.finish(ONLY_SLOT)
    }
}
