//! From a conversation to the text of a prompt, which may end inside the assistant's answer.

use serde_json::{Map, Value, json};

use super::Vocabulary;
use crate::error::Result;
use crate::text::{
    Author, ChatTemplate, Message, Quoted, ReasoningFormat, Thinking, history, skip_reasoning,
};

/// These stand in for a prefill while the template runs, since it might trim or reword the real one.
const REASONING_PLACE: &str = "zqreasoningqz";
const CONTENT_PLACE: &str = "zqcontentqz";

#[derive(Clone, Default)]
pub struct Conversation {
    /// In OpenAI's shape, but with a string as content and an object as a call's arguments.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Anything else that the template reads.
    pub variables: Map<String, Value>,
    /// `None` leaves the reasoning to the template.
    pub thinking: Option<Thinking>,
    pub prefill: Option<Prefill>,
    /// Whether a control token that a message spells is that token.
    pub parses_special: bool,
}

/// The beginning of the answer.
#[derive(Clone)]
pub struct Prefill {
    pub reasoning: String,
    /// `None` while the reasoning is to go on.
    pub content: Option<String>,
}

pub struct ChatPrompt {
    pub quoted: Quoted,
    /// Where the answer begins in the text. Only a prefill comes after that.
    answer_start: usize,
    /// Whether the model was asked not to reason.
    pub skips_reasoning: bool,
}

impl ChatPrompt {
    /// The text before the answer, and what there is of the answer.
    pub fn split(&self) -> (&str, &str) {
        self.quoted.text.split_at(self.answer_start)
    }
}

impl Vocabulary {
    /// The prompt for plain `messages`, which reach the template as they are.
    pub fn chat_text<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message>,
        thinking: Option<Thinking>,
    ) -> Result<ChatPrompt> {
        let messages = messages.into_iter().map(|message| json!(message)).collect();
        let mut conversation = Conversation { messages, thinking, ..Conversation::default() };
        self.quote(&mut conversation)?;
        self.write_prompt(conversation)
    }

    pub fn chat_tokens(&self, ChatPrompt { quoted, .. }: &ChatPrompt) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append(&mut tokens, &quoted.text, quoted.specials()).map(|()| tokens)
    }

    pub fn chat_prompt(
        &self,
        messages: &[Message],
        thinking: Option<Thinking>,
    ) -> Result<Vec<u32>> {
        self.chat_tokens(&self.chat_text(messages, thinking)?)
    }

    /// The prompt for a client's conversation, which is first fitted to the template.
    pub fn fitted_text(&self, mut conversation: Conversation) -> Result<ChatPrompt> {
        self.quote(&mut conversation)?;
        let Conversation { messages, tools, .. } = &mut conversation;
        history::rearrange(self.habits(!tools.is_empty())?, self.call_format(), messages, tools)?;
        self.write_prompt(conversation)
    }

    fn quote(&self, conversation: &mut Conversation) -> Result<()> {
        let Self { quoter, tokenizer, .. } = self;
        let Conversation { messages, tools, variables, prefill, parses_special, .. } = conversation;
        let trusted = parses_special.then_some(Author::Trusted);
        for message in messages {
            let author = match message["role"].as_str() {
                Some("system") => Author::Operator,
                Some("assistant") => Author::Model,
                _ => Author::Outsider,
            };
            quoter.mark_all(tokenizer, trusted.unwrap_or(author), message)?;
        }
        for value in tools.iter_mut().chain(variables.values_mut()) {
            quoter.mark_all(tokenizer, trusted.unwrap_or(Author::Operator), value)?;
        }
        let Some(Prefill { reasoning, content }) = prefill else { return Ok(()) };
        let mut texts = content.iter_mut().chain([reasoning]);
        texts.try_for_each(|text| quoter.mark(tokenizer, trusted.unwrap_or(Author::Model), text))
    }

    fn write_prompt(&self, conversation: Conversation) -> Result<ChatPrompt> {
        let Conversation { mut messages, mut tools, variables, thinking, prefill, .. } =
            conversation;
        let template = self.template_for(!tools.is_empty())?;
        history::rename_parts(template.source(), &mut messages, &mut tools);
        let mut variables = Value::from(variables);
        variables["messages"] = messages.into();
        if !tools.is_empty() {
            variables["tools"] = tools.into();
        }
        let format = self.format.reasoning;
        let mut writer = Writer { vocabulary: self, template, format, variables, thinking };
        let (opening, begun) = match prefill {
            None => (writer.open_turn()?, String::new()),
            Some(prefill) => writer.continue_turn(prefill)?,
        };
        let mut quoted = Quoted::default();
        quoted.push(&opening);
        let answer_start = quoted.text.len();
        quoted.push(&begun);
        let skips_reasoning = writer.variables["enable_thinking"] == false;
        Ok(ChatPrompt { quoted, answer_start, skips_reasoning })
    }
}

struct Writer<'a> {
    vocabulary: &'a Vocabulary,
    template: &'a ChatTemplate,
    format: &'static ReasoningFormat,
    variables: Value,
    thinking: Option<Thinking>,
}

impl Writer<'_> {
    fn render(&mut self) -> Result<String> {
        if let Some(thinking) = self.thinking {
            thinking.set(&mut self.variables, self.template.source());
        }
        self.vocabulary.render(self.template, &mut self.variables)
    }

    /// The conversation, and the opening of the assistant's turn.
    fn open_turn(&mut self) -> Result<String> {
        let mut prompt = self.render()?;
        if self.variables["add_generation_prompt"] != false {
            history::open_turn(self.template.source(), &mut prompt);
            if self.thinking == Some(Thinking::Off) {
                skip_reasoning(&mut prompt, self.format);
            }
        }
        Ok(prompt)
    }

    /// The conversation and a whole `turn`, up to that one's content. It is empty if the template
    /// refuses the turn.
    fn up_to_content(&mut self, turn: Value) -> String {
        let mut turn = [turn];
        history::rename_parts(self.template.source(), &mut turn, &mut []);
        self.messages().extend(turn);
        self.variables["add_generation_prompt"] = false.into();
        let mut text = self.render().unwrap_or_default();
        self.messages().pop();
        self.variables["add_generation_prompt"] = true.into();
        text.truncate(text.rfind(CONTENT_PLACE).unwrap_or(0));
        text
    }

    fn messages(&mut self) -> &mut Vec<Value> {
        self.variables["messages"].as_array_mut().expect("they were put there as a list")
    }

    /// The prompt up to where the answer begins, and the answer so far. The template's own
    /// white space and tags are used wherever it shows them.
    fn continue_turn(
        &mut self,
        Prefill { reasoning, content }: Prefill,
    ) -> Result<(String, String)> {
        let format = self.format;
        let (next, header) = format.header.as_ref().map_or(("", ""), |it| (it.next, it.content));
        let mut turn = json!({"role": "assistant", "content": CONTENT_PLACE});
        let text = content.as_deref().unwrap_or_default();
        let has_own_tag = text.trim_start().starts_with(format.open.trim());
        if reasoning.is_empty() && !has_own_tag {
            self.thinking = Some(Thinking::Off);
            let opening = self.open_turn()?;
            let whole = self.up_to_content(turn);
            let lead = whole.strip_prefix(&opening).unwrap_or(header);
            return Ok((opening, [lead, text].concat()));
        }

        self.thinking = self.thinking.filter(|&it| it != Thinking::Off).or(Some(Thinking::On));
        let mut opening = self.open_turn()?;
        if reasoning.is_empty() {
            let before_tag = opening.trim_end().strip_suffix(format.open.trim());
            opening.truncate(before_tag.map_or(opening.len(), str::len));
            return Ok((opening, text.into()));
        }
        turn["reasoning_content"] = REASONING_PLACE.into();
        let whole = self.up_to_content(turn);
        let mut between = [format.close, next, header].concat();
        match whole.rsplit_once(REASONING_PLACE) {
            Some((before, after)) if format.is_opened_by(before) => {
                (opening, between) = (before.into(), after.into());
            }
            _ if format.is_opened_by(&opening) => {}
            _ => opening += format.open,
        }
        Ok((opening, content.map_or(reasoning.clone(), |text| reasoning + &between + &text)))
    }
}
