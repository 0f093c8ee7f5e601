//! OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation.

mod request;

use std::borrow::Cow;

use serde_json::{Value, json};

use self::request::{Tools, translate};
use super::ask::Ask;
use super::blocks::{Block, Blocks, Change, Kind};
use super::chat::Chat;
use super::failure::Result;
use super::fields::Fields;
use super::reply::{Delta, Dialect, Handled};
use super::scheduler::Outcome;
use super::{Server, random_id};

pub fn create(server: &Server, mut fields: Fields) -> Result<Handled> {
    let tools = translate(&mut fields)?;
    let (ask, chat) = (Ask::take(server, &mut fields)?, Chat::take(server, &mut fields)?);
    let request = &ask.job.request;
    let envelope = json!({
        "id": format!("resp_{}", random_id()),
        "object": "response",
        "created_at": chrono::Utc::now().timestamp(),
        "status": "in_progress",
        "model": server.about.name,
        "output": [],
        "error": null,
        "incomplete_details": null,
        "max_output_tokens": request.max_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "store": false,
        "parallel_tool_calls": !chat.one_call,
        // Clients require these two. Repeating an agent's tools would double every event.
        "tool_choice": "auto",
        "tools": [],
    });
    let reply = Reply { envelope, tools, blocks: Blocks::default(), sent: 0 };
    ask.submit(server, Some(chat.into()), reply)
}

pub fn count_tokens(server: &Server, mut fields: Fields) -> Result<Handled> {
    translate(&mut fields)?;
    let count = Chat::take(server, &mut fields)?.count_tokens(server)?;
    Handled::json(server, json!({"object": "response.input_tokens", "input_tokens": count}))
}

struct Reply {
    envelope: Value,
    tools: Tools,
    blocks: Blocks,
    /// The events so far.
    sent: usize,
}

/// The content part of a block of reasoning or of text.
fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        Kind::Call { .. } => None,
    }
}

impl Reply {
    /// A block's output item, which is empty unless it `is_done`.
    fn item(&self, block: &Block, is_done: bool) -> Value {
        let (Block { kind, id, .. }, (_, key, text)) = (block, self.stream_of(block));
        let (text, status) = if is_done { (&*text, "completed") } else { ("", "in_progress") };
        let content = Vec::from_iter(part(kind, text).filter(|_| is_done));
        let mut item = match kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { name, id } => {
                let kind = if key == "input" { "custom_tool_call" } else { "function_call" };
                let mut item = json!({"type": kind, "call_id": id, "name": name, key: text});
                if let Some((namespace, name)) = self.tools.namespaced.get(name) {
                    (item["namespace"], item["name"]) = (json!(namespace), json!(name));
                }
                item
            }
        };
        (item["id"], item["status"]) = (item_id(kind, id).into(), status.into());
        item
    }

    /// What the events of a block are called, and the name and the value of its text.
    fn stream_of<'a>(&self, block: &'a Block) -> (&'static str, &'static str, Cow<'a, str>) {
        let text = Cow::from(&block.text);
        match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text", text),
            Kind::Text => ("output_text", "text", text),
            Kind::Call { name, .. } if self.tools.custom.contains(name) => {
                let input = text
                    .parse::<Value>()
                    .ok()
                    .and_then(|it| Some(it["input"].as_str()?.to_owned()));
                ("custom_tool_call_input", "input", input.map_or(text, Cow::from))
            }
            Kind::Call { .. } => ("function_call_arguments", "arguments", text),
        }
    }

    /// Each event of a change, as its name and its fields.
    fn describe(&self, change: Change) -> Vec<(String, Value)> {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let block = &self.blocks.all[index];
        let (stream, key, text) = self.stream_of(block);
        let within = |mut fields: Value| {
            fields["item_id"] = item_id(&block.kind, &block.id).into();
            match &block.kind {
                Kind::Call { name, .. } => fields["name"] = json!(name),
                _ => (fields["content_index"], fields["logprobs"]) = (0.into(), json!([])),
            }
            fields
        };
        let part = |name: &str, text| {
            Some((name.into(), within(json!({"part": part(&block.kind, text)?}))))
        };
        let item =
            |name: &str, is_done| Some((name.into(), json!({"item": self.item(block, is_done)})));
        let events = match change {
            Change::Opened(_) => {
                [item("output_item.added", false), part("content_part.added", ""), None]
            }
            Change::Grew(_, delta) => {
                // A call comes whole, and its text may be only a part of its arguments.
                let delta = if key == "text" { delta.into() } else { text };
                [Some((format!("{stream}.delta"), within(json!({"delta": delta})))), None, None]
            }
            Change::Closed(_) => [
                Some((format!("{stream}.done"), within(json!({key: text})))),
                part("content_part.done", &text),
                item("output_item.done", true),
            ],
        };
        let mut events = Vec::from_iter(events.into_iter().flatten());
        events.iter_mut().for_each(|(_, fields)| fields["output_index"] = index.into());
        events
    }

    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) =
            (format!("response.{name}").into(), self.sent.into());
        self.sent += 1;
        fields
    }

    fn changed(&mut self, changes: impl IntoIterator<Item = Change>) -> Vec<Value> {
        let events = Vec::from_iter(changes.into_iter().flat_map(|change| self.describe(change)));
        events.into_iter().map(|(name, fields)| self.event(&name, fields)).collect()
    }

    fn announce(&mut self, name: &str) -> Value {
        self.event(name, json!({"response": self.envelope}))
    }
}

fn item_id(kind: &Kind, id: &str) -> String {
    let prefix = match kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{id}")
}

impl Dialect for Reply {
    fn keeps_answer(&self) -> bool {
        true
    }

    fn events(&mut self, delta: Delta) -> Vec<Value> {
        let opening = if self.sent == 0 { &["created", "in_progress"][..] } else { &[] };
        let mut events = Vec::from_iter(opening.iter().map(|name| self.announce(name)));
        let changes = self.blocks.add(delta.parts);
        events.extend(self.changed(changes));
        events
    }

    /// Codex counts only events as signs of life, and not comments.
    fn ping(&mut self) -> Option<Value> {
        Some(self.announce("in_progress"))
    }

    fn error_event(&mut self, mut error: Value) -> Value {
        let error = &mut error["error"];
        let code = if error["type"] == "invalid_request_error" {
            "invalid_prompt"
        } else {
            "server_error"
        };
        self.envelope["error"] = json!({"code": code, "message": error["message"].take()});
        self.envelope["status"] = "failed".into();
        self.announce("failed")
    }

    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        let closed = self.blocks.close();
        let mut events = self.changed(closed);
        self.envelope = self.whole(Delta::default(), outcome);
        events.push(self.announce(if outcome.was_cut_off() { "incomplete" } else { "completed" }));
        events
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        self.blocks.add(answer.parts);
        let mut reply = self.envelope.take();
        reply["output"] = self.blocks.all.iter().map(|block| self.item(block, true)).collect();
        reply["status"] = if outcome.was_cut_off() { "incomplete" } else { "completed" }.into();
        if outcome.was_cut_off() {
            reply["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        reply["usage"] = json!({
            "input_tokens": outcome.prompt.len(),
            "input_tokens_details": {"cached_tokens": outcome.answer.reused_tokens},
            "output_tokens": outcome.generated(),
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt.len() + outcome.generated(),
        });
        reply
    }
}
