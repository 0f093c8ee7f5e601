//! One request while it is answered: from rows of logits to tokens and text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::draft::{DraftCounts, Ngrams};
use super::embed::{Embedder, Pooler};
use super::rows::{self, Row, Rows};
use super::steer::Chooser;
use super::transcript::{Listener, Transcript};
use super::{Answer, Request, Steering, StopReason};
use crate::device::{Device, Span};
use crate::error::Result;
use crate::text::Tokenizer;

/// A [`Request`], and what only the server and the chat ask for.
#[derive(Default)]
pub struct Job {
    pub request: Request,
    pub steering: Steering,
    /// Whether to run the whole prompt, even if it was seen before.
    pub fresh: bool,
    /// A context no longer than the plan's, and no shorter than the prompt.
    pub context: Option<usize>,
    /// Control tokens that count as text.
    pub spelled: Vec<u32>,
    /// Asks for the prompt's embedding in place of an answer. The job must be `fresh`.
    pub embedder: Option<Arc<Embedder>>,
    /// Whether another job goes on with this answer if it fills the context. What is held back
    /// then, such as half of a character, is left for that job to show.
    pub may_go_on: bool,
    /// The tokens of the answer that this job goes on with. The prompt must end with them.
    pub begun: Vec<u32>,
}

pub struct Task {
    chooser: Chooser,
    transcript: Transcript,
    ngrams: Ngrams,
    drafts: DraftCounts,
    started: Instant,
    prefill_time: Option<Duration>,
    pub reused_tokens: usize,
    pub paused: bool,
    /// The passes in a row that gave other prompts their room first.
    pub passed_over: usize,
    pooler: Option<Pooler>,
    ending: Option<Result<StopReason>>,
}

impl Task {
    /// The context has `room` for so many tokens.
    pub fn new(job: Job, room: usize, tokenizer: &Tokenizer) -> Self {
        Self {
            started: Instant::now(),
            transcript: Transcript::new(&job, room, tokenizer),
            chooser: Chooser::new(&job.request, job.steering, tokenizer.vocabulary_len()),
            ngrams: Ngrams::new(),
            drafts: DraftCounts::default(),
            prefill_time: None,
            reused_tokens: 0,
            paused: false,
            passed_over: 0,
            pooler: job.embedder.map(Pooler::new),
            ending: None,
        }
    }

    pub fn is_over(&self) -> bool {
        self.ending.is_some()
    }

    /// Whether the argmax is all that it needs of a row.
    pub fn is_greedy(&self) -> bool {
        self.chooser.is_greedy
    }

    pub fn is_decoding(&self) -> bool {
        self.prefill_time.is_some()
    }

    pub fn embeds(&self) -> bool {
        self.pooler.is_some()
    }

    /// Pools the hidden states of `span`, in a prompt of `len` tokens. They are the outputs of the
    /// batch from number `first` on.
    pub fn pool(
        &mut self,
        device: &mut dyn Device,
        span: Span,
        first: usize,
        len: usize,
    ) -> Result<()> {
        let Some(pooler) = &mut self.pooler else { return Ok(()) };
        for token in 0..span.tokens {
            if pooler.wants(span.position + token, len) {
                pooler.add(rows::hidden(device, first + token)?);
            }
        }
        self.ending = (span.position + span.tokens == len).then_some(Ok(StopReason::Length));
        Ok(())
    }

    /// The most drafts that the answer has room for.
    pub fn draft_room(&self) -> usize {
        if self.is_over() { 0 } else { self.transcript.room() - 1 }
    }

    /// Appends up to `most` drafts to `tokens`: those that are `made` already, or else n-grams.
    pub fn draft(&self, tokens: &mut Vec<u32>, made: Option<&[u32]>, most: usize) {
        let most = most.min(self.draft_room());
        match made {
            Some(drafts) => tokens.extend(drafts.iter().take(most)),
            None => self.ngrams.propose(tokens, most),
        }
    }

    /// Chooses a token from each of `count` rows. Every row but the first follows a draft at the
    /// end of `tokens`. Returns how many of `tokens` stand, and the next one unless the answer is over.
    pub fn choose(
        &mut self,
        tokenizer: &Tokenizer,
        tokens: &[u32],
        (rows, count): (&mut Rows<'_>, usize),
        listener: &mut Listener<'_>,
    ) -> (usize, Option<u32>) {
        self.prefill_time.get_or_insert_with(|| self.started.elapsed());
        let drafts = count - 1;
        let (mut len, mut next) = (tokens.len() - drafts, None);
        for row in rows.take(count, tokenizer.vocabulary_len()) {
            let choice = match row {
                Row::Logits(logits) => self.chooser.choose(tokenizer, &tokens[..len], logits),
                Row::Argmax(token) => Ok((token, None)),
            };
            next = choice.as_ref().ok().map(|choice| choice.0);
            self.ending =
                choice.map(|choice| self.transcript.push(tokenizer, choice, listener)).transpose();
            // A draft stands if it is the very token that sampling chooses.
            if self.is_over() || tokens.get(len) != next.as_ref() {
                break;
            }
            len += 1;
        }
        let accepted = drafts - (tokens.len() - len);
        self.ngrams.learn(drafts, accepted);
        self.drafts += DraftCounts { proposed: drafts, accepted };
        (len, next.filter(|_| !self.is_over()))
    }

    /// The answer so far. One that is not over counts as broken off.
    pub fn finish(self) -> Result<Answer> {
        let time = self.started.elapsed();
        let prefill_time = self.prefill_time.unwrap_or(time);
        Ok(Answer {
            stop_reason: self.ending.unwrap_or(Ok(StopReason::Stop))?,
            stop_string: self.transcript.stop_string().map(Into::into),
            embedding: self.pooler.map(Pooler::finish).unwrap_or_default(),
            text: self.transcript.text,
            tokens: self.transcript.tokens,
            reused_tokens: self.reused_tokens,
            drafts: self.drafts,
            prefill_time,
            decode_time: time - prefill_time,
        })
    }
}
