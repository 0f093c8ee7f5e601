//! Turning prompts into tokens, within the budget.

use std::sync::OnceLock;

use serde_json::Value;

use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::setting::Setting;
use crate::text::{
    Author, CallFormat, ChatTemplate, Habits, Quoted, Quoter, ReplyFormat, Specials, Tokenizer,
};

/// The memory that a byte of text takes: as tokens, in a template, and while its word is merged.
pub const BYTES_TO_ENCODE: u64 = 16;
pub const BYTES_TO_RENDER: u64 = 48;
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
    tool_template: Option<ChatTemplate>,
    /// Without tools, and with them.
    habits: [OnceLock<Habits>; 2],
    pub(super) quoter: Quoter,
    pub format: ReplyFormat,
    /// The control tokens in the format's tags, which a reply must spell out for its parser.
    pub markup: Vec<u32>,
    pub room: Option<Room>,
}

impl Vocabulary {
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::new(metadata)?;
        let template = ChatTemplate::new(metadata, ChatTemplate::KEY, &tokenizer)?;
        let tool_template = ChatTemplate::new(metadata, ChatTemplate::TOOL_USE_KEY, &tokenizer)?;
        let mut format =
            ReplyFormat::of_template(template.as_ref().map_or("", ChatTemplate::source));
        if let Some(template) = &tool_template {
            format.calls = ReplyFormat::of_template(template.source()).calls;
        }
        let sources = template.iter().chain(&tool_template).map(ChatTemplate::source);
        let quoter = Quoter::new(&tokenizer, sources, format.tags());
        let (markup, habits) = (tokenizer.controls_within(&format.tags()), Default::default());
        Ok(Self { tokenizer, template, tool_template, habits, quoter, format, markup, room: None })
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

    /// Only the text's own tokens.
    pub fn encode(&self, text: &str, specials: Specials<'_>) -> Result<Vec<u32>> {
        let needed =
            |word: usize| BYTES_TO_ENCODE * text.len() as u64 + BYTES_TO_MERGE * word as u64;
        // Finding the longest word takes a pass of its own, which most texts are too short to need.
        if self.make_room(needed(text.len())).is_err() {
            self.make_room(needed(self.tokenizer.longest_word(text.as_bytes(), specials)?))?;
        }
        self.tokenizer.encode_with(text.as_bytes(), specials)
    }

    /// Adds the start token, if the model wants one and `tokens` has none.
    pub fn add_start(&self, tokens: &mut Vec<u32>) {
        if let Some(start) =
            self.tokenizer.bos_to_add().filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
    }

    /// The tokens of a user's text, in which a control token stays text.
    pub fn encode_typed(&self, mut text: String) -> Result<Vec<u32>> {
        let mut quoted = Quoted::default();
        self.quoter.mark(&self.tokenizer, Author::Outsider, &mut text)?;
        quoted.push(&text);
        self.encode(&quoted.text, quoted.specials())
    }

    /// The text as it is, after the start token.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append(&mut tokens, text, Specials::ALL).map(|()| tokens)
    }

    /// Begins a prompt with `text`, or goes on with one.
    pub fn append(&self, prompt: &mut Vec<u32>, text: &str, specials: Specials<'_>) -> Result<()> {
        let mut tokens = self.encode(text, specials)?;
        if prompt.is_empty() {
            self.add_start(&mut tokens);
            tokens.shrink_to_fit();
            *prompt = tokens;
        } else {
            prompt.extend(tokens);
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

    pub(super) fn template_for(&self, has_tools: bool) -> Result<&ChatTemplate> {
        self.tool_template.as_ref().filter(|_| has_tools).map_or_else(|| self.template(), Ok)
    }

    /// The first call renders some small conversations.
    pub fn habits(&self, has_tools: bool) -> Result<&Habits> {
        let template = self.template_for(has_tools)?;
        let habits = &self.habits[usize::from(has_tools)];
        Ok(habits.get_or_init(|| Habits::of(template, self.format, has_tools)))
    }

    /// The format of the model's calls, if its template bears that out and shows their results.
    pub fn call_format(&self) -> Option<&'static CallFormat> {
        let works = |habits: &Habits| habits.results && !habits.has_other_calls;
        self.format.calls.filter(|_| self.habits(true).is_ok_and(works))
    }

    /// Runs a `template` within the room for text.
    pub(super) fn render(&self, template: &ChatTemplate, variables: &mut Value) -> Result<String> {
        // Every template gets this much, whatever the budget.
        const BASE: u64 = 4 << 20;
        let needed = BYTES_TO_RENDER * json_bytes(variables) as u64;
        self.make_room(needed)?;
        let spare = self.room.map_or(u64::MAX, |room| room.bytes.saturating_sub(needed + BASE));
        template.render(variables, spare.try_into().unwrap_or(usize::MAX))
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
