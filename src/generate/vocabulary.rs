//! Turning prompts into tokens, within the budget.

use serde_json::{Map, Value, json};

use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::setting::Setting;
use crate::text::{
    ChatTemplate, Message, ReplyFormat, Thinking, Tokenizer, history, skip_reasoning,
};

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
    pub format: ReplyFormat,
    /// The control tokens in the format's tags, which a reply must spell out for its parser.
    pub markup: Vec<u32>,
    pub room: Option<Room>,
}

impl Vocabulary {
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::new(metadata)?;
        let template = ChatTemplate::new(metadata, &tokenizer)?;
        let format = ReplyFormat::of_template(template.as_ref().map_or("", ChatTemplate::source));
        let markup = tokenizer.controls_within(&format.tags());
        Ok(Self { tokenizer, template, format, markup, room: None })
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

    /// Runs the chat template on `messages`, and anything else that it reads. A `thinking` of `None`
    /// leaves the reasoning to the template.
    pub fn render(
        &self,
        mut variables: Map<String, Value>,
        thinking: Option<Thinking>,
    ) -> Result<String> {
        let (template, reasoning) = (self.template()?, self.format.reasoning);
        thinking.inspect(|thinking| thinking.set(&mut variables, template.source(), reasoning));
        let opens_turn = variables.get("add_generation_prompt") != Some(&false.into());
        let variables = Value::from(variables);
        self.make_room(BYTES_TO_RENDER * json_bytes(&variables) as u64)?;
        let mut prompt = template.render(variables, self.room.is_some())?;
        if opens_turn {
            history::open_turn(template.source(), &mut prompt);
            if thinking == Some(Thinking::Off) {
                skip_reasoning(&mut prompt, reasoning);
            }
        }
        Ok(prompt)
    }

    pub fn chat_text(&self, messages: &[Message], thinking: Option<Thinking>) -> Result<String> {
        self.render(Map::from_iter([("messages".into(), json!(messages))]), thinking)
    }

    pub fn chat_prompt(
        &self,
        messages: &[Message],
        thinking: Option<Thinking>,
    ) -> Result<Vec<u32>> {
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
