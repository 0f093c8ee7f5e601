//! A conversation, in OpenAI's words or Ollama's, and the prompt that the template makes of it.

use serde_json::{Map, Value, json};

use super::Server;
use super::failure::{Failure, Result, refuse};
use super::fields::{Fields, parsed_bytes, read};
use super::shape::{Calls, Reasoning};
use crate::hub::Modelfile;
use crate::text::{CallFormat, CallReader, ReplyFormat, ReplyParser, Thinking, history};

#[derive(Default)]
pub struct Chat {
    /// As templates want them: the content is a string, and a call's arguments are an object.
    pub messages: Vec<Value>,
    tools: Vec<Value>,
    choice: ToolChoice,
    one_call: bool,
    /// For the template, such as `enable_thinking`.
    variables: Map<String, Value>,
    thinking: Option<Thinking>,
    /// Whether the reasoning stays in the content.
    inline_reasoning: bool,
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
    /// Takes the fields that shape the prompt, of either protocol.
    pub fn take(server: &Server, fields: &mut Fields) -> Result<Self> {
        let mut json_room = server.limits.json_bytes() / 4;
        let messages = fields.or_default::<Vec<Fields>>("messages")?.into_iter();
        let mut chat = Self {
            messages: messages
                .map(|fields| message(fields, &mut json_room))
                .collect::<Result<_>>()?,
            tools: fields.or_default("tools")?,
            choice: fields.value("tool_choice").map(tool_choice).transpose()?.unwrap_or_default(),
            one_call: fields.take("parallel_tool_calls")? == Some(false),
            variables: fields.or_default("chat_template_kwargs")?,
            thinking: None,
            inline_reasoning: fields.text("reasoning_format")?.is_some_and(|kind| kind == "none"),
        };
        fields.unsupported(&["functions", "function_call"])?;
        if let Some(add) = fields.take::<bool>("add_generation_prompt")? {
            chat.variables.insert("add_generation_prompt".into(), add.into());
        }
        if let Some(effort) = fields.value("think").or(fields.value("reasoning_effort")) {
            chat.thinking = thinking(server.vocabulary.format, &effort)?;
        }
        let is_function = |tool: &Value| {
            tool["function"]["name"].is_string()
                && tool.get("type").is_none_or(|kind| kind == "function")
        };
        if !chat.tools.iter().all(is_function) {
            refuse!(r#"each of tools must be {{"type": "function", "function": {{"name": ...}}}}"#);
        }
        Ok(chat)
    }

    /// Puts a Modelfile's turns before the request's, and its system message if that has none.
    pub fn open_with(&mut self, modelfile: &Modelfile) {
        let Some(first) = self.messages.first() else { return };
        let (at, opening) = match first["role"] == "system" {
            true => (1, modelfile.messages.clone()),
            false => (0, modelfile.opening(None)),
        };
        self.messages.splice(at..at, opening.iter().map(|message| json!(message)));
    }

    /// The prompt. A last message from the assistant is continued.
    pub fn render(&mut self, server: &Server) -> Result<String> {
        let source = server.vocabulary.template_source();
        if self.messages.is_empty() {
            refuse!("messages is required, and cannot be empty");
        }
        let (mut messages, mut variables) =
            (std::mem::take(&mut self.messages), self.variables.clone());
        let is_begun =
            |last: &mut Value| last["role"] == "assistant" && last["tool_calls"].is_null();
        let continues = variables.get("add_generation_prompt") != Some(&false.into());
        let begun = messages.pop_if(|last| continues && is_begun(last));
        let (format, mut tools) = (server.vocabulary.format, Vec::new());
        if !self.functions().is_empty() {
            call_format(format)?;
            tools.clone_from(&self.tools);
        }
        history::adapt(source, &mut messages, &mut tools);
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        variables.insert("messages".into(), messages.into());
        let Some(begun) = begun else {
            return Ok(server.vocabulary.render(variables, self.thinking)?);
        };
        self.thinking = Some(Thinking::Off);
        let prompt = server.vocabulary.render(variables, self.thinking)?;
        let header = format.reasoning.header.as_ref().map_or("", |header| header.content);
        Ok(prompt + header + begun["content"].as_str().unwrap_or_default())
    }

    /// Those that the model may call.
    fn functions(&self) -> Vec<&Value> {
        let is_allowed = |function: &&Value| match &self.choice {
            ToolChoice::Named(name) => function["name"] == **name,
            choice => *choice != ToolChoice::None,
        };
        self.tools.iter().map(|tool| &tool["function"]).filter(is_allowed).collect()
    }

    pub fn parser(&self, format: ReplyFormat, prompt: &str) -> ReplyParser {
        let functions = self.functions();
        let calls = format.calls.filter(|_| !functions.is_empty());
        let parser = match self.inline_reasoning {
            true => ReplyParser::inline(format.reasoning),
            false => ReplyParser::after(prompt, format.reasoning),
        };
        parser.with_calls(calls.map(|calls| CallReader::new(calls, functions.into_iter())))
    }

    pub fn reasoning(&self, format: ReplyFormat, prompt: &str) -> Reasoning {
        let is_off = match self.thinking {
            Some(thinking) => thinking == Thinking::Off,
            None => self.variables.get("enable_thinking") == Some(&false.into()),
        };
        match format.reasoning.is_opened_by(prompt) {
            true => Reasoning::Open,
            false if is_off || format.reasoning.is_closed_by(prompt) => Reasoning::None,
            false if format.reasons => Reasoning::Possible,
            false => Reasoning::None,
        }
    }

    /// The calls that a grammar must hold the model to, if any. `beside_schema` is whether the
    /// content has a grammar, which must then leave room for them.
    pub fn calls(&self, format: ReplyFormat, beside_schema: bool) -> Result<Option<Calls<'_>>> {
        let (functions, named) = (self.functions(), matches!(self.choice, ToolChoice::Named(_)));
        let required = named || self.choice == ToolChoice::Required;
        if functions.is_empty() && required {
            refuse!("tool_choice asks for a function that is not among the tools");
        }
        let strict = functions.iter().any(|function| function["strict"] == true);
        if functions.is_empty() || !(required || strict || self.one_call || beside_schema) {
            return Ok(None);
        }
        let (format, several) = (call_format(format)?, !named && !self.one_call);
        Ok(Some(Calls { format, functions, required, several }))
    }
}

/// Reads `think` or `reasoning_effort`.
fn thinking(format: ReplyFormat, effort: &Value) -> Result<Option<Thinking>> {
    let thinking = match effort {
        Value::Bool(true) => Thinking::On,
        Value::Bool(false) => Thinking::Off,
        Value::String(level) if level.is_empty() => return Ok(None),
        Value::String(level) => match Thinking::of_level(level) {
            Some(thinking) => thinking,
            None => refuse!("{effort} is not a level of reasoning, such as low, medium or high"),
        },
        _ => refuse!("the reasoning must be true, false or a level, not {effort}"),
    };
    if thinking != Thinking::Off && !format.reasons {
        refuse!("this model does not support thinking");
    }
    Ok(Some(thinking))
}

fn call_format(format: ReplyFormat) -> Result<&'static CallFormat> {
    format.calls.ok_or_else(|| {
        Failure::invalid("this model does not support tools in a format that nibmul can read")
    })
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

fn message(mut fields: Fields, json_room: &mut usize) -> Result<Value> {
    fields.unsupported(&["images", "audio", "function_call"])?;
    let role = fields.require::<String>("role")?.to_ascii_lowercase();
    let content = match fields.value("content") {
        Some(Value::Array(parts)) => {
            parts.iter().map(text_part).collect::<Result<Vec<_>>>()?.join("\n")
        }
        Some(content) => read("content", content)?,
        None => String::new(),
    };
    let role = if role == "developer" { "system" } else { &role };
    let mut message = json!({"role": role, "content": content});
    for (name, known_as) in [
        ("reasoning_content", "reasoning_content"),
        ("thinking", "reasoning_content"),
        ("name", "name"),
        ("tool_name", "name"),
        ("tool_call_id", "tool_call_id"),
    ] {
        if let Some(text) = fields.text(name)? {
            message[known_as] = text.into();
        }
    }
    let calls: Vec<Fields> = fields.or_default("tool_calls")?;
    if !calls.is_empty() {
        message["tool_calls"] =
            calls.into_iter().map(|fields| call(fields, json_room)).collect::<Result<_>>()?;
    }
    Ok(message)
}

fn text_part(part: &Value) -> Result<&str> {
    match part["text"].as_str() {
        Some(text) if part["type"] == "text" => Ok(text),
        _ => refuse!("nibmul supports only content of type text, not {}", part["type"]),
    }
}

/// OpenAI's arguments are JSON within a string, so parsing them takes from `json_room`.
fn call(mut fields: Fields, json_room: &mut usize) -> Result<Value> {
    let mut function: Fields = fields.require("function")?;
    let arguments: Map<_, _> = match function.value("arguments").filter(|given| given != "") {
        Some(Value::String(text)) => {
            let left = json_room.checked_sub(parsed_bytes(text.as_bytes()));
            *json_room =
                left.ok_or_else(|| Failure::too_large("the calls have too many values"))?;
            serde_json::from_str(&text)
                .map_err(|error| Failure::invalid(format!("in arguments: {error}")))?
        }
        Some(arguments) => read("arguments", arguments)?,
        None => Map::new(),
    };
    let (id, name) = (fields.text("id")?, function.require::<String>("name")?);
    let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
    call["function"]["arguments"] = arguments.into();
    Ok(call)
}
