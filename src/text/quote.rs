//! Keeping users' text as text on its way through a chat template.
//!
//! A template returns one string, in which a control token that a user typed looks like one that
//! the template wrote. So each that is typed gets a [`MARK`] after its first character. The marks
//! are taken out of the template's result, and the tokenizer parses no special token where one was.

use serde_json::Value;

use super::{Specials, Tokenizer};
use crate::error::Result;

/// Unicode keeps this code for a program's own use. A text that has it anyway gets it doubled.
pub const MARK: char = '\u{FDD0}';

/// Who wrote a text, which decides the special tokens that it may hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// A user or a tool gets no control token, and none of the template's tags.
    Outsider,
    /// A system message or a tool's description may name tags such as `<tool_call>`.
    Operator,
    /// An earlier answer may also hold the control tokens of reasoning and calls.
    Model,
    /// A client that asks for it may write any token.
    Trusted,
}

/// The tokens that are markup for one model.
pub struct Quoter {
    /// The visible special tokens that its templates spell, in order.
    tags: Vec<u32>,
    /// The tags of its replies.
    reply_tags: Vec<&'static str>,
}

impl Quoter {
    pub fn new<'a>(
        tokenizer: &Tokenizer,
        sources: impl Iterator<Item = &'a str>,
        reply_tags: Vec<&'static str>,
    ) -> Self {
        let mut tags = Vec::new();
        for source in sources {
            // Runs of white space can be special tokens too, and those are not markup.
            let note = |id| {
                tags.extend(matches!(tokenizer.piece(id), [b'<' | b'[', ..]).then_some(id));
                false
            };
            // A vocabulary that makes this fail fails again on the first prompt.
            let _ = tokenizer.find_specials(source, note);
        }
        tags.sort_unstable();
        tags.dedup();
        Self { tags, reply_tags }
    }

    fn forbids(&self, tokenizer: &Tokenizer, author: Author, id: u32) -> bool {
        let piece = str::from_utf8(tokenizer.piece(id)).unwrap_or_default();
        // Converters leave some markers visible, such as Harmony's `<|start|>`.
        let is_marker = piece.starts_with('<') && piece.contains(['|', '｜']);
        let is_control = is_marker || tokenizer.is_control(id);
        match author {
            Author::Outsider => is_control || self.tags.binary_search(&id).is_ok(),
            Author::Operator => is_control,
            Author::Trusted => false,
            Author::Model => is_control && !self.reply_tags.iter().any(|tag| tag.contains(piece)),
        }
    }

    /// Marks the tokens in `text` that its `author` may not write.
    pub fn mark(&self, tokenizer: &Tokenizer, author: Author, text: &mut String) -> Result<()> {
        // A template may trim a text, and then go on with another that completes a token.
        let starts =
            tokenizer.find_specials(text.trim_end(), |id| self.forbids(tokenizer, author, id))?;
        if starts.is_empty() && !text.contains(MARK) {
            return Ok(());
        }
        let (mut starts, mut marked) = (starts.into_iter().peekable(), String::new());
        for (at, character) in text.char_indices() {
            marked.push(character);
            if character == MARK || starts.next_if(|&start| start <= at).is_some() {
                marked.push(MARK);
            }
        }
        *text = marked;
        Ok(())
    }

    /// The same for every string in `value`, the keys included.
    pub fn mark_all(&self, tokenizer: &Tokenizer, author: Author, value: &mut Value) -> Result<()> {
        match value {
            Value::String(text) => self.mark(tokenizer, author, text)?,
            Value::Array(items) => {
                items.iter_mut().try_for_each(|item| self.mark_all(tokenizer, author, item))?;
            }
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    // A call's arguments often repeat what a tool or a user gave.
                    let is_echo = author == Author::Model && key == "tool_calls";
                    let author = if is_echo { Author::Outsider } else { author };
                    self.mark(tokenizer, author, &mut key)?;
                    self.mark_all(tokenizer, author, &mut field)?;
                    fields.insert(key, field);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// A text without its marks, and the offsets of the characters that had one.
#[derive(Default)]
pub struct Quoted {
    pub text: String,
    typed: Vec<usize>,
}

impl Quoted {
    /// Appends a `marked` text.
    pub fn push(&mut self, mut marked: &str) {
        while let Some(at) = marked.find(MARK) {
            self.text += &marked[..at];
            let rest = marked[at..].trim_start_matches(MARK);
            let count = marked[at..marked.len() - rest.len()].chars().count();
            if count % 2 == 1 {
                self.typed.extend(self.text.char_indices().next_back().map(|(start, _)| start));
            }
            self.text.extend(std::iter::repeat_n(MARK, count / 2));
            marked = rest;
        }
        self.text += marked;
    }

    pub fn specials(&self) -> Specials<'_> {
        Specials::Except(&self.typed)
    }
}
