//! A request to go on with a conversation. Every protocol's is put into OpenAI's words first.

use serde_json::{Map, Value, json};

use super::Server;
use super::failure::{Result, refuse};
use super::fields::{Fields, read};
use super::message::message;
use super::shape::{Calls, Reasoning, Shape};
use crate::generate::{ChatPrompt, Conversation, Prefill, Vocabulary};
use crate::hub::Modelfile;
use crate::text::{CallReader, ReplyParser, Thinking};

pub struct Chat {
    /// Its tools are added when it is rendered.
    pub conversation: Conversation,
    tools: Vec<Value>,
    choice: ToolChoice,
    pub one_call: bool,
    /// Whether the reasoning stays in the content.
    inline_reasoning: bool,
    pub reasoning_budget: Option<usize>,
    /// Whether the oldest turns are dropped from a conversation that is too long.
    pub truncates: bool,
}

#[derive(Default, PartialEq)]
enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl Chat {
    /// Takes the fields that shape the prompt.
    pub fn take(server: &Server, fields: &mut Fields) -> Result<Self> {
        fields.unsupported(&["functions", "function_call"])?;
        let (defaults, mut json_room) = (&server.defaults, server.limits.json_bytes() / 4);
        let messages = fields.or_default::<Vec<Fields>>("messages")?.into_iter();
        let messages = messages.map(|fields| message(fields, &mut json_room));
        let mut messages = messages.collect::<Result<Vec<_>>>()?;
        let mut variables: Map<_, _> = fields.or_default("chat_template_kwargs")?;
        if let Some(add) = fields.take::<bool>("add_generation_prompt")? {
            variables.insert("add_generation_prompt".into(), add.into());
        }
        let prefill = prefill(fields, &mut messages, &mut variables)?;
        let (thinking, reasoning_budget) = thinking(server, fields, &variables)?;
        for (name, value) in &defaults.variables {
            variables.entry(name).or_insert_with(|| value.clone());
        }
        let parses_special = fields.or_default("parse_special")?;
        let format = fields.text("reasoning_format")?;
        let chat = Self {
            conversation: Conversation {
                messages,
                tools: vec![],
                variables,
                thinking,
                prefill,
                parses_special,
            },
            tools: fields.or_default("tools")?,
            choice: fields.value("tool_choice").map(tool_choice).transpose()?.unwrap_or_default(),
            one_call: fields.take("parallel_tool_calls")? == Some(false),
            inline_reasoning: format.map_or(defaults.inline_reasoning, |kind| kind == "none"),
            reasoning_budget,
            truncates: false,
        };
        let is_function = |tool: &Value| {
            tool["function"]["name"].is_string()
                && tool.get("type").is_none_or(|kind| kind == "function")
        };
        if !chat.tools.iter().all(is_function) {
            refuse!(r#"each of tools must be {{"type": "function", "function": {{"name": ...}}}}"#);
        }
        if chat.requires_call() && chat.functions().is_empty() {
            refuse!("tool_choice asks for a function that is not among the tools");
        }
        Ok(chat)
    }

    pub fn is_empty(&self) -> bool {
        self.conversation.messages.is_empty() && self.conversation.prefill.is_none()
    }

    /// Puts a Modelfile's turns before the request's, and its system message if that has none.
    fn open_with(&mut self, modelfile: &Modelfile) {
        let messages = &mut self.conversation.messages;
        let (at, opening) = match messages.first().is_some_and(|first| first["role"] == "system") {
            true => (1, modelfile.messages.clone()),
            false => (0, modelfile.opening(None)),
        };
        messages.splice(at..at, opening.iter().map(|message| json!(message)));
    }

    /// The conversation as it is to be rendered. `is_new` is whether the prompt begins with it.
    fn whole(&mut self, server: &Server, is_new: bool) -> Result<Conversation> {
        if self.is_empty() {
            refuse!("messages is required, and cannot be empty");
        }
        // The tokens of an earlier exchange already hold the Modelfile's turns.
        if is_new {
            self.open_with(&server.modelfile);
        }
        let tools = if self.functions().is_empty() { vec![] } else { self.tools.clone() };
        Ok(Conversation { tools, ..std::mem::take(&mut self.conversation) })
    }

    pub fn render(&mut self, server: &Server) -> Result<ChatPrompt> {
        Ok(server.vocabulary.fitted_text(self.whole(server, true)?)?)
    }

    pub fn count_tokens(mut self, server: &Server) -> Result<usize> {
        Ok(server.vocabulary.chat_tokens(&self.render(server)?)?.len())
    }

    /// The prompt, after some `earlier` tokens. If it is longer than the `context` and may be
    /// truncated, it loses as few turns as leave some `room`.
    pub fn fit(
        &mut self,
        server: &Server,
        earlier: Vec<u32>,
        context: usize,
        room: usize,
    ) -> Result<(ChatPrompt, Vec<u32>)> {
        let (whole, vocabulary) = (self.whole(server, earlier.is_empty())?, &server.vocabulary);
        let prompt = |conversation| -> Result<_> {
            let (text, mut tokens) = (vocabulary.fitted_text(conversation)?, earlier.clone());
            vocabulary.append(&mut tokens, &text.quoted.text, text.quoted.specials())?;
            Ok((text, tokens))
        };
        if !self.truncates {
            return prompt(whole);
        }
        let all = prompt(whole.clone())?;
        // A result cannot stand without its call.
        let can_begin = |at: &usize| whole.messages[*at]["role"] != "tool";
        let starts = Vec::from_iter((1..whole.messages.len()).filter(can_begin));
        let Some(&last) = starts.last().filter(|_| all.1.len() > context) else { return Ok(all) };
        drop(all);
        let is_too_long = |&start: &usize| {
            prompt(since(&whole, start)).is_ok_and(|it| it.1.len() + room > context)
        };
        prompt(since(&whole, *starts.get(starts.partition_point(is_too_long)).unwrap_or(&last)))
    }

    /// Those that the model may call.
    fn functions(&self) -> Vec<&Value> {
        let is_allowed = |function: &&Value| match &self.choice {
            ToolChoice::Named(name) => function["name"] == **name,
            choice => *choice != ToolChoice::None,
        };
        self.tools.iter().map(|tool| &tool["function"]).filter(is_allowed).collect()
    }

    fn requires_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Named(_) | ToolChoice::Required)
    }

    /// The parser of the answer to `prompt`, and whether that answer begins within the reasoning.
    pub fn parser(&self, vocabulary: &Vocabulary, prompt: &ChatPrompt) -> (ReplyParser, bool) {
        let (functions, format) = (self.functions(), vocabulary.format.reasoning);
        let calls = vocabulary.format.calls.filter(|_| !functions.is_empty());
        let (opening, begun) = prompt.split();
        let parser = match self.inline_reasoning {
            true => ReplyParser::inline(format),
            false => ReplyParser::after(opening, format),
        };
        let parser = parser.with_calls(calls.map(|it| CallReader::new(it, functions.into_iter())));
        let parser = if self.one_call { parser.with_one_call() } else { parser };
        (parser.resume(begun), ReplyParser::after(opening, format).resume(begun).is_in_reasoning())
    }

    /// What a grammar must hold the answer to, where the content may have a `schema`.
    pub fn shape<'a>(
        &'a self,
        vocabulary: &Vocabulary,
        prompt: &'a ChatPrompt,
        schema: Option<&'a Value>,
    ) -> Shape<'a> {
        let (format, begun) = (vocabulary.format, prompt.split().1);
        let reasoning = Reasoning::after(prompt, format);
        let (functions, required) = (self.functions(), self.requires_call());
        let strict = functions.iter().any(|function| function["strict"] == true);
        // The grammar of a schema must leave room for calls.
        let is_held = !functions.is_empty() && (required || strict || schema.is_some());
        let several = !self.one_call && !matches!(self.choice, ToolChoice::Named(_));
        let calls = format.calls.filter(|_| is_held);
        let calls = calls.map(|format| Calls { format, functions, required, several });
        Shape { format: Some(format.reasoning), reasoning, schema, calls, begun }
    }
}

/// A conversation from message number `start` on, with its system messages and the question that
/// this part answers.
fn since(whole: &Conversation, start: usize) -> Conversation {
    let question = whole.messages[..=start].iter().rposition(|message| message["role"] == "user");
    let (mut shorter, mut numbers) = (whole.clone(), 0..);
    shorter.messages.retain(|message| {
        let at = numbers.next();
        at >= Some(start) || at == question || message["role"] == "system"
    });
    shorter
}

/// Takes a last message from the assistant off `messages`, if it is to be continued.
fn prefill(
    fields: &mut Fields,
    messages: &mut Vec<Value>,
    variables: &mut Map<String, Value>,
) -> Result<Option<Prefill>> {
    let asked = fields.value("continue_final_message");
    let continues = match &asked {
        None => variables.get("add_generation_prompt") != Some(&false.into()),
        Some(Value::Bool(continues)) => *continues,
        Some(part) if part == "content" || part == "reasoning_content" => true,
        Some(other) => refuse!("continue_final_message must be true or false, not {other}"),
    };
    let is_begun = |last: &mut Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    let Some(last) = messages.pop_if(|last| continues && is_begun(last)) else {
        if continues && asked.is_some() {
            refuse!(
                "continue_final_message needs a last message from the assistant, with no calls"
            );
        }
        return Ok(None);
    };
    variables.remove("add_generation_prompt");
    let [reasoning, content] = ["reasoning_content", "content"]
        .map(|key| last[key].as_str().unwrap_or_default().to_owned());
    let has_content = !content.is_empty() || asked.is_some_and(|part| part == "content");
    Ok(Some(Prefill { reasoning, content: has_content.then_some(content) }))
}

/// How hard the model is to think, and the most tokens that it may take for that.
fn thinking(
    server: &Server,
    fields: &mut Fields,
    variables: &Map<String, Value>,
) -> Result<(Option<Thinking>, Option<usize>)> {
    let mut reasoning = Fields::default();
    match fields.value("reasoning") {
        Some(object @ Value::Object(_)) => reasoning = read("reasoning", object)?,
        effort => reasoning.set("effort", effort),
    }
    let (think, reasons) = (fields.value("think"), server.vocabulary.format.reasons);
    let insists = think.is_some();
    let effort = think.or(fields.value("reasoning_effort")).or(reasoning.value("effort"));
    let asked = match effort.or(reasoning.value("enabled")) {
        None => None,
        Some(Value::Bool(on)) => Some(if on { Thinking::On } else { Thinking::Off }),
        Some(Value::String(level)) if level.is_empty() => None,
        Some(level) => match level.as_str().and_then(Thinking::of_level) {
            Some(thinking) => Some(thinking),
            None => refuse!("{level} is not a level of reasoning, such as low, medium or high"),
        },
    };
    // Ollama refuses this. OpenAI's clients send an effort to every model, so that is passed over.
    if insists && !reasons && asked.is_some_and(|thinking| thinking != Thinking::Off) {
        refuse!("this model does not support thinking");
    }
    let has_own_switch = ["enable_thinking", "thinking", "reasoning_effort"]
        .iter()
        .any(|&key| variables.contains_key(key));
    let thinking = asked.or(server.defaults.thinking.filter(|_| !has_own_switch));

    fields.rename("thinking_budget_tokens", "reasoning_budget_tokens");
    let budget = fields.signed("reasoning_budget_tokens")?.or(reasoning.signed("max_tokens")?);
    let budget = budget.map_or(server.defaults.reasoning_budget, |it| it.map(|n| n as usize));
    let thinking = if budget == Some(0) { Some(Thinking::Off) } else { thinking };
    Ok((thinking.filter(|&it| reasons || it == Thinking::Off), budget.filter(|_| reasons)))
}

fn tool_choice(choice: Value) -> Result<ToolChoice> {
    Ok(match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => refuse!("tool_choice must be auto, none, required or a function, not {choice}"),
    })
}
