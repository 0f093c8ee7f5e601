//! The answer as it grows, and the reasons for it to end.

use std::ops::ControlFlow;

use super::{Request, StopReason};
use crate::text::{TextStream, Tokenizer};

pub struct Transcript<'a, F> {
    tokenizer: &'a Tokenizer,
    stream: TextStream,
    on_text: F,
    text: String,
    tokens: Vec<u32>,
    /// The most tokens, and what it means to reach them.
    limit: (usize, StopReason),
}

impl<'a, F: FnMut(&str) -> ControlFlow<()>> Transcript<'a, F> {
    /// The context has `room` for so many tokens.
    pub fn new(tokenizer: &'a Tokenizer, request: &Request, room: usize, on_text: F) -> Self {
        let limit = match request.max_tokens {
            Some(most) if most <= room => (most, StopReason::Length),
            _ => (room, StopReason::Context),
        };
        let (text, tokens) = (String::with_capacity(8 * limit.0), Vec::with_capacity(limit.0));
        Self { tokenizer, stream: TextStream::new(&request.stop), on_text, text, tokens, limit }
    }

    /// The tokens that can still be added.
    pub fn room(&self) -> usize {
        self.limit.0 - self.tokens.len()
    }

    /// Adds a token, and says why if the answer is now over.
    pub fn push(&mut self, token: u32) -> Option<StopReason> {
        if self.room() > 0 {
            if self.tokenizer.is_end(token) {
                return Some(StopReason::Eos);
            }
            self.tokens.push(token);
            let bytes =
                if self.tokenizer.is_control(token) { &[] } else { self.tokenizer.piece(token) };
            let shown = self.stream.push(bytes);
            self.text.push_str(shown);
            if !shown.is_empty() && (self.on_text)(shown).is_break() {
                self.stream = TextStream::new(&[]);
                return Some(StopReason::Stop);
            }
        }
        if self.stream.stopped() {
            Some(StopReason::Stop)
        } else {
            (self.room() == 0).then_some(self.limit.1)
        }
    }

    /// Shows what was held back, and returns the text and the tokens.
    pub fn finish(mut self) -> (String, Vec<u32>) {
        let shown = self.stream.finish();
        if !shown.is_empty() {
            self.text.push_str(shown);
            let _ = (self.on_text)(shown);
        }
        (self.text, self.tokens)
    }
}
