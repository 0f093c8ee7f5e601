//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::ask::Ask;
use super::blocks::{Block, Blocks, Change, Kind};
use super::chat::Chat;
use super::failure::{Result, refuse};
use super::fields::{Fields, read};
use super::reply::{Delta, Dialect, Handled};
use super::scheduler::Outcome;
use super::{Server, message, random_id};

/// Claude Code opens its system prompt with this and a value that changes, which would keep every
/// prompt from being reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn create(server: &Server, mut fields: Fields) -> Result<Handled> {
    translate(&mut fields)?;
    let (ask, chat) = (Ask::take(server, &mut fields)?, Chat::take(server, &mut fields)?);
    let envelope = json!({
        "id": format!("msg_{}", random_id()),
        "type": "message",
        "role": "assistant",
        "model": server.about.name,
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
    });
    ask.submit(
        server,
        Some(chat.into()),
        Reply { envelope, blocks: Blocks::default(), begun: false },
    )
}

pub fn count_tokens(server: &Server, mut fields: Fields) -> Result<Handled> {
    translate(&mut fields)?;
    let count = Chat::take(server, &mut fields)?.count_tokens(server)?;
    Handled::json(server, json!({"input_tokens": count}))
}

/// Rewrites a request in the words of OpenAI's chat.
fn translate(fields: &mut Fields) -> Result<()> {
    fields.unsupported(&["mcp_servers", "container"])?;
    fields.rename("stop_sequences", "stop");
    let (mut system, mut messages) = (fields.value("system"), Vec::new());
    if let Some(Value::Array(blocks)) = &mut system {
        blocks
            .retain(|it| !it["text"].as_str().is_some_and(|text| text.starts_with(BILLING_HEADER)));
    }
    let system = Some(message::text("system", system)?).filter(|text| !text.is_empty());
    messages.extend(system.map(|text| json!({"role": "system", "content": text})));
    let turns: Vec<Fields> = fields.require("messages")?;
    if turns.is_empty() {
        refuse!("messages cannot be empty");
    }
    turns.into_iter().try_for_each(|turn| add_turn(&mut messages, turn))?;
    fields.set("messages", messages);

    let mut tools = Vec::new();
    for mut tool in fields.or_default::<Vec<Fields>>("tools")? {
        // The others, such as web search, run at Anthropic. The model is not told of them.
        if tool.text("type")?.is_none_or(|kind| kind == "custom") {
            let schema = tool.value("input_schema");
            tools.push(message::tool(&mut tool, schema)?);
        }
    }
    fields.set("tools", tools);
    if let Some(mut choice) = fields.take::<Fields>("tool_choice")? {
        fields.set("parallel_tool_calls", !choice.or_default::<bool>("disable_parallel_tool_use")?);
        let choice = match &*choice.require::<String>("type")? {
            "any" => "required".into(),
            "tool" => json!({"function": {"name": choice.require::<String>("name")?}}),
            other => other.into(),
        };
        fields.set("tool_choice", choice);
    }

    let mut output: Fields = fields.or_default("output_config")?;
    if let Some(format) = output.value("format").or(fields.value("output_format")) {
        fields.set("response_format", format);
    }
    let mut thinking: Fields = fields.or_default("thinking")?;
    let effort = match thinking.text("type")?.as_deref() {
        None => output.value("effort"),
        Some("disabled") => Some(false.into()),
        Some("enabled" | "adaptive") => output.value("effort").or(Some(true.into())),
        Some(other) => refuse!("thinking must be enabled, adaptive or disabled, not {other:?}"),
    };
    fields
        .set("reasoning", json!({"effort": effort, "max_tokens": thinking.value("budget_tokens")}));
    Ok(())
}

/// Each result in a turn becomes a message of its own, before the rest of the turn.
fn add_turn(messages: &mut Vec<Value>, mut turn: Fields) -> Result<()> {
    let role: String = turn.require("role")?;
    if !["user", "assistant", "system"].contains(&&*role) {
        refuse!("a message's role must be user or assistant, not {role:?}");
    }
    let blocks = match turn.require("content")? {
        Value::String(text) => json!([{"type": "text", "text": text}]),
        blocks => blocks,
    };
    // Two turns of the assistant in a row are one.
    let earlier = messages.pop_if(|last| role == "assistant" && last["role"] == "assistant");
    let (mut rest, count) = (earlier.unwrap_or(json!({"role": role})), messages.len());
    for mut block in read::<Vec<Fields>>("content", blocks)? {
        match &*block.require::<String>("type")? {
            "text" => message::append(&mut rest, "content", block.require("text")?),
            "thinking" => {
                message::append(&mut rest, "reasoning_content", block.require("thinking")?)
            }
            "redacted_thinking" => {}
            "tool_use" => {
                let (id, name) = (block.require("id")?, block.require("name")?);
                message::append_call(&mut rest, id, name, block.or_default("input")?);
            }
            "tool_result" => {
                let text = message::text("content", block.value("content"))?;
                let prefix = if block.or_default("is_error")? { "Error: " } else { "" };
                let id: String = block.require("tool_use_id")?;
                let content = format!("{prefix}{text}");
                messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
            }
            other => refuse!("nibmul does not support content of type {other:?}"),
        }
    }
    if messages.len() == count || rest.get("content").is_some() {
        messages.push(rest);
    }
    Ok(())
}

struct Reply {
    envelope: Value,
    blocks: Blocks,
    begun: bool,
}

/// A block with this `text`. Nothing checks a signature here, but clients expect one.
fn content(Block { kind, id, .. }: &Block, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": id}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { name, id } => {
            let input = text.parse().unwrap_or(json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl Reply {
    fn event(&self, change: Change) -> Value {
        match change {
            Change::Opened(index) => {
                let block = content(&self.blocks.all[index], "");
                json!({"type": "content_block_start", "index": index, "content_block": block})
            }
            Change::Grew(index, text) => {
                let delta = match self.blocks.all[index].kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        }
    }

    fn stop_reason(&self, outcome: &Outcome) -> &'static str {
        match outcome.answer.stop_string {
            _ if outcome.was_cut_off() => "max_tokens",
            _ if self.blocks.has_calls() => "tool_use",
            Some(_) => "stop_sequence",
            None => "end_turn",
        }
    }
}

/// Here the input does not include the tokens that were reused.
fn usage(outcome: &Outcome) -> Value {
    json!({
        "input_tokens": outcome.evaluated(),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": outcome.answer.reused_tokens,
        "output_tokens": outcome.generated(),
    })
}

impl Dialect for Reply {
    fn begin(&mut self, prompt_len: usize) {
        self.envelope["usage"] = json!({"input_tokens": prompt_len, "output_tokens": 0});
    }

    fn keeps_answer(&self) -> bool {
        true
    }

    fn events(&mut self, delta: Delta) -> Vec<Value> {
        let is_first = !std::mem::replace(&mut self.begun, true);
        let start = is_first.then(|| json!({"type": "message_start", "message": self.envelope}));
        let changes = self.blocks.add(delta.parts);
        start.into_iter().chain(changes.into_iter().map(|change| self.event(change))).collect()
    }

    fn ping(&mut self) -> Option<Value> {
        Some(json!({"type": "ping"}))
    }

    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        let (reason, sequence) = (self.stop_reason(outcome), &outcome.answer.stop_string);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        let last = json!({"type": "message_delta", "delta": delta, "usage": usage(outcome)});
        let closed = self.blocks.close().map(|change| self.event(change));
        closed.into_iter().chain([last, json!({"type": "message_stop"})]).collect()
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        self.blocks.add(answer.parts);
        let mut reply = self.envelope.take();
        reply["content"] = self.blocks.all.iter().map(|it| content(it, &it.text)).collect();
        reply["stop_reason"] = self.stop_reason(outcome).into();
        reply["stop_sequence"] = json!(outcome.answer.stop_string);
        reply["usage"] = usage(outcome);
        reply
    }
}
