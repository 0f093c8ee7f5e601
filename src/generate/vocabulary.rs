//! Turning prompts into tokens, within the budget.

use serde_json::{Value, json};

use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::setting::Setting;
use crate::text::{ChatTemplate, Message, Tokenizer};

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

    /// Only the text's own tokens. `special` is whether special tokens in it are parsed.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let needed =
            |word: usize| BYTES_TO_ENCODE * text.len() as u64 + BYTES_TO_MERGE * word as u64;
        // Finding the longest word takes a pass of its own, which most texts are too short to need.
        if self.make_room(needed(text.len())).is_err() {
            self.make_room(needed(self.tokenizer.longest_word(text.as_bytes(), special)?))?;
        }
        self.tokenizer.encode_with(text.as_bytes(), special)
    }

    /// Adds the start token, if the model wants one and `tokens` has none.
    pub fn add_start(&self, tokens: &mut Vec<u32>) {
        if let Some(start) =
            self.tokenizer.bos_to_add().filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
    }

    /// The text as it is, after the start token.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode(text, true)?;
        self.add_start(&mut tokens);
        tokens.shrink_to_fit();
        Ok(tokens)
    }

    /// Begins a prompt with `text`, or goes on with one.
    pub fn append(&self, prompt: &mut Vec<u32>, text: &str) -> Result<()> {
        match prompt.is_empty() {
            true => *prompt = self.raw_prompt(text)?,
            false => prompt.extend(self.encode(text, true)?),
        }
        Ok(())
    }

    pub fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        check_ids(tokens, self.tokenizer.vocabulary_len())
    }

    /// Empty if the model has no chat template.
    pub fn template_source(&self) -> &str {
        self.template.as_ref().map_or("", ChatTemplate::source)
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        let Some(template) = &self.template else {
            fail!(
                Template,
                "the model has no chat template: give it one with {}, or a raw prompt with {}",
                Setting::ChatTemplate,
                Setting::RawPrompt
            );
        };
        Ok(template)
    }

    /// Runs the chat template on an object with `messages`, and anything else that it reads.
    pub fn render(&self, variables: Value) -> Result<String> {
        let template = self.template()?;
        self.make_room(BYTES_TO_RENDER * json_bytes(&variables) as u64)?;
        template.render(variables, self.room.is_some())
    }

    /// `thinking` is whether the model reasons first. `None` leaves that to the template.
    pub fn chat_text(&self, messages: &[Message], thinking: Option<bool>) -> Result<String> {
        let mut variables = json!({ "messages": messages });
        if let Some(thinking) = thinking {
            variables["enable_thinking"] = thinking.into();
        }
        self.render(variables)
    }

    pub fn chat_prompt(&self, messages: &[Message], thinking: Option<bool>) -> Result<Vec<u32>> {
        self.raw_prompt(&self.chat_text(messages, thinking)?)
    }
}

pub(super) fn check_ids(tokens: &[u32], vocabulary_len: usize) -> Result<()> {
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary_len) {
        let last = vocabulary_len - 1;
        fail!(InvalidInput, "there is no token {token}: this model's ids are from 0 to {last}");
    }
    Ok(())
}

/// The text in `value`, and a byte for each of its parts.
fn json_bytes(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(json_bytes).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, item)| key.len() + json_bytes(item)).sum()
        }
        _ => 0,
    }
}
