//! Ending the reasoning for the model once it has had its budget of tokens.

use std::sync::Arc;

use crate::error::Result;
use crate::generate::{Constraint, Vocabulary};

/// No tag is longer than this many bytes.
const TAIL_BYTES: usize = 64;

pub struct ReasoningLimit {
    vocabulary: Arc<Vocabulary>,
    /// The tokens of reasoning that may still come.
    left: usize,
    is_reasoning: bool,
    /// The last bytes of the answer. A tag can be cut into several tokens.
    tail: [u8; TAIL_BYTES],
    /// The tokens of the closing tag, and how many of them have been forced.
    closing: Vec<u32>,
    forced: usize,
}

impl ReasoningLimit {
    pub fn new(vocabulary: Arc<Vocabulary>, tokens: usize, is_reasoning: bool) -> Self {
        // Tokenizing it could put a space first, so this takes the longest token each time.
        let (mut closing, mut rest) = (Vec::new(), vocabulary.format.reasoning.close);
        while let Some((len, id)) = (1..=rest.len())
            .rev()
            .find_map(|len| Some((len, vocabulary.tokenizer.id(rest.get(..len)?)?)))
        {
            closing.push(id);
            rest = &rest[len..];
        }
        Self { vocabulary, left: tokens, is_reasoning, tail: [0; TAIL_BYTES], closing, forced: 0 }
    }

    /// The token that must come next. A character that is begun is finished first.
    fn due(&self) -> Option<u32> {
        let is_whole = self.tail.utf8_chunks().last().is_some_and(|it| it.invalid().is_empty());
        let is_due = self.is_reasoning && self.left == 0 && is_whole;
        self.closing.get(self.forced).copied().filter(|_| is_due)
    }
}

impl Constraint for ReasoningLimit {
    fn forbid(&mut self, logits: &mut [f32]) -> Result<()> {
        if let Some(token) = self.due() {
            logits.fill(f32::NEG_INFINITY);
            logits[token as usize] = 0.0;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.forced += usize::from(self.due().is_some());
        self.left = self.left.saturating_sub(self.is_reasoning.into());
        let format = self.vocabulary.format.reasoning;
        for &byte in self.vocabulary.tokenizer.piece(token) {
            self.tail.rotate_left(1);
            self.tail[TAIL_BYTES - 1] = byte;
            let tag = if self.is_reasoning { format.close } else { format.open.trim() };
            if self.tail.ends_with(tag.as_bytes()) {
                (self.is_reasoning, self.forced) = (!self.is_reasoning, 0);
            }
        }
        Ok(())
    }
}
