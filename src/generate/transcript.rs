//! The answer as it grows, and the reasons for it to end.

use std::ops::ControlFlow;

use super::{Job, Logprobs, StopReason};
use crate::text::{TextStream, Tokenizer};

/// A token, and the text that it made certain. What was held back at the end comes with no token.
pub struct Piece<'a> {
    pub token: Option<u32>,
    pub text: &'a str,
    pub logprobs: Option<Logprobs>,
}

/// Takes each piece of an answer, and may break it off.
pub type Listener<'a> = dyn FnMut(Piece<'_>) -> ControlFlow<()> + 'a;

pub struct Transcript {
    stream: TextStream,
    /// Control tokens that count as text.
    spelled: Vec<u32>,
    pub text: String,
    pub tokens: Vec<u32>,
    /// The most tokens, and what it means to reach them.
    limit: (usize, StopReason),
    may_go_on: bool,
}

fn shown<'a>(tokenizer: &'a Tokenizer, spelled: &[u32], token: u32) -> &'a [u8] {
    let is_hidden = tokenizer.is_control(token) && !spelled.contains(&token);
    if is_hidden { &[] } else { tokenizer.piece(token) }
}

impl Transcript {
    /// The context has `room` for so many tokens.
    pub fn new(job: &Job, room: usize, tokenizer: &Tokenizer) -> Self {
        let limit = match job.request.max_tokens {
            Some(most) if most <= room => (most, StopReason::Length),
            _ => (room, StopReason::Context),
        };
        let (text, tokens) = (String::with_capacity(8 * limit.0), Vec::with_capacity(limit.0));
        let (mut stream, spelled) = (TextStream::new(&job.request.stop), job.spelled.clone());
        for &token in &job.begun {
            stream.push(shown(tokenizer, &spelled, token));
        }
        Self { stream, spelled, text, tokens, limit, may_go_on: job.may_go_on }
    }

    /// The tokens that can still be added.
    pub fn room(&self) -> usize {
        self.limit.0 - self.tokens.len()
    }

    /// The stop string that ended the answer.
    pub fn stop_string(&self) -> Option<&str> {
        self.stream.stopped_by()
    }

    /// Adds a token, and says why if the answer is now over.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        (token, logprobs): (u32, Option<Logprobs>),
        listener: &mut Listener<'_>,
    ) -> Option<StopReason> {
        if self.room() > 0 {
            if tokenizer.is_end(token) {
                return Some(self.flush(listener, StopReason::Eos));
            }
            self.tokens.push(token);
            let text = self.stream.push(shown(tokenizer, &self.spelled, token));
            self.text.push_str(text);
            if listener(Piece { token: Some(token), text, logprobs }).is_break()
                || self.stop_string().is_some()
            {
                return Some(StopReason::Stop);
            }
        }
        (self.room() == 0).then(|| self.flush(listener, self.limit.1))
    }

    /// Shows what was held back.
    fn flush(&mut self, listener: &mut Listener<'_>, reason: StopReason) -> StopReason {
        if self.may_go_on && reason == StopReason::Context {
            return reason;
        }
        let text = self.stream.finish();
        if !text.is_empty() {
            self.text.push_str(text);
            let _ = listener(Piece { token: None, text, logprobs: None });
        }
        reason
    }
}
