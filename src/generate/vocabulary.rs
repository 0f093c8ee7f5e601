//! Turning prompts into tokens, within the budget.

use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::text::{ChatOptions, ChatTemplate, Message, Tokenizer};

/// The memory that a byte of text takes: as tokens, in a template, and while its word is merged.
pub const BYTES_TO_ENCODE: u64 = 16;
const BYTES_TO_RENDER: u64 = 48;
const BYTES_TO_MERGE: u64 = 64;

/// The part of a budget that is free for working on text.
#[derive(Clone, Copy)]
pub struct Room {
    pub budget: u64,
    pub bytes: u64,
}

/// A model's tokenizer and chat template.
pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    pub room: Option<Room>,
}

impl Vocabulary {
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::new(metadata)?;
        Ok(Self { template: ChatTemplate::new(metadata, &tokenizer)?, tokenizer, room: None })
    }

    fn make_room(&self, needed: u64) -> Result<()> {
        let Some(Room { budget, bytes }) = self.room.filter(|room| needed > room.bytes) else {
            return Ok(());
        };
        Err(Error::BudgetTooSmall {
            task: "tokenize this text".into(),
            budget,
            minimum: budget + needed - bytes,
        })
    }

    /// The text as it is, after the start token if the model wants one and the text has none.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        // No word is longer than two neighbouring runs, one of white space and one without.
        let runs =
            text.as_bytes().chunk_by(|a, b| a.is_ascii_whitespace() == b.is_ascii_whitespace());
        let word = text.len().min(2 * runs.map(<[u8]>::len).max().unwrap_or(0) + 1);
        self.make_room(BYTES_TO_ENCODE * text.len() as u64 + BYTES_TO_MERGE * word as u64)?;
        let mut tokens = self.tokenizer.encode(text.as_bytes())?;
        if let Some(start) =
            self.tokenizer.bos_to_add().filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        tokens.shrink_to_fit();
        Ok(tokens)
    }

    pub fn chat_prompt(&self, messages: &[Message], thinking: Option<bool>) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            fail!(Template, "the model has no chat template: give it a raw prompt, with --raw");
        };
        self.make_room(
            BYTES_TO_RENDER
                * messages.iter().map(|message| message.content.len() as u64).sum::<u64>(),
        )?;
        self.raw_prompt(
            &template.render(messages, &ChatOptions { thinking, frugal: self.room.is_some() })?,
        )
    }
}
