//! OpenAI's routes.

use serde_json::{Map, Value, json};

use super::ask::{Ask, Prompt};
use super::chat::Chat;
use super::failure::Result;
use super::fields::Fields;
use super::reply::{Delta, Dialect, Handled};
use super::scheduler::Outcome;
use super::{Server, call_id, llama, random_id};
use crate::text::Parts;

pub fn chat(server: &Server, mut fields: Fields) -> Result<Handled> {
    let (mut ask, chat) = (Ask::take(server, &mut fields)?, Chat::take(server, &mut fields)?);
    ask.take_logprobs(&mut fields)?;
    let envelope = Envelope::take(server, &mut fields, "chatcmpl")?;
    let dialect = ChatCompletion { envelope, begun: false, calls: 0 };
    ask.submit(server, Some(chat.into()), dialect)
}

pub fn completion(server: &Server, mut fields: Fields) -> Result<Handled> {
    let mut ask = Ask::take(server, &mut fields)?;
    let prompt = ask.text_prompt(server, &mut fields)?;
    ask.take_logprobs_count(&mut fields)?;
    let dialect = Completion { envelope: Envelope::take(server, &mut fields, "cmpl")?, offset: 0 };
    ask.submit(server, Some(Prompt::Tokens(prompt)), dialect)
}

/// What every reply and chunk of one answer repeats.
struct Envelope {
    fields: Value,
    streams_usage: bool,
}

impl Envelope {
    fn take(server: &Server, fields: &mut Fields, prefix: &str) -> Result<Self> {
        Ok(Self {
            fields: json!({
                "id": format!("{prefix}-{}", random_id()),
                "created": chrono::Utc::now().timestamp(),
                "model": server.about.name,
                "system_fingerprint": super::about::BUILD,
            }),
            streams_usage: fields
                .or_default::<Fields>("stream_options")?
                .or_default("include_usage")?,
        })
    }

    fn wrap(&self, object: &str, choice: Option<Value>) -> Value {
        let mut reply = self.fields.clone();
        (reply["object"], reply["choices"]) = (object.into(), choice.into_iter().collect());
        reply
    }

    /// The last choice, and then the usage if that was asked for.
    fn close(&self, object: &str, choice: Value, outcome: &Outcome) -> Vec<Value> {
        let mut last = self.wrap(object, Some(choice));
        last["timings"] = llama::timings(outcome);
        let usage = self.streams_usage.then(|| with_usage(self.wrap(object, None), outcome));
        [last].into_iter().chain(usage).collect()
    }
}

fn with_usage(mut reply: Value, outcome: &Outcome) -> Value {
    reply["usage"] = json!({
        "prompt_tokens": outcome.prompt.len(),
        "completion_tokens": outcome.generated(),
        "total_tokens": outcome.prompt.len() + outcome.generated(),
        "prompt_tokens_details": {"cached_tokens": outcome.answer.reused_tokens},
    });
    reply["timings"] = llama::timings(outcome);
    reply
}

fn finish_reason(outcome: &Outcome, has_calls: bool) -> &'static str {
    match has_calls {
        _ if outcome.was_cut_off() => "length",
        true => "tool_calls",
        false => "stop",
    }
}

struct ChatCompletion {
    envelope: Envelope,
    begun: bool,
    calls: usize,
}

const CHUNK: &str = "chat.completion.chunk";

impl ChatCompletion {
    /// A choice that has the parts under `key`, and has not finished.
    fn choice(&mut self, key: &str, Delta { parts, logprobs, .. }: Delta) -> Value {
        let Parts { reasoning, content, calls } = parts;
        let mut choice = json!({"index": 0, key: {}, "logprobs": null, "finish_reason": null});
        for (name, text) in [("content", content), ("reasoning_content", reasoning)] {
            if !text.is_empty() {
                choice[key][name] = text.into();
            }
        }
        if !calls.is_empty() {
            let first = self.calls;
            self.calls += calls.len();
            let calls = calls.into_iter().zip(first..).map(|(call, index)| {
                let function = json!({"name": call.name, "arguments": Value::from(call.arguments).to_string()});
                let id = call_id(call.id);
                json!({"index": index, "id": id, "type": "function", "function": function})
            });
            choice[key]["tool_calls"] = calls.collect();
        }
        if !logprobs.is_empty() {
            choice["logprobs"]["content"] = logprobs.into();
        }
        choice
    }
}

impl Dialect for ChatCompletion {
    fn events(&mut self, delta: Delta) -> Vec<Value> {
        let role = (!std::mem::replace(&mut self.begun, true)).then(|| {
            json!({"index": 0, "delta": {"role": "assistant", "content": null}, "finish_reason": null})
        });
        let choice = (!delta.is_silent()).then(|| self.choice("delta", delta));
        role.into_iter()
            .chain(choice)
            .map(|choice| self.envelope.wrap(CHUNK, Some(choice)))
            .collect()
    }

    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        let mut choice = self.choice("delta", Delta::default());
        choice["finish_reason"] = finish_reason(outcome, self.calls > 0).into();
        self.envelope.close(CHUNK, choice, outcome)
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        let mut choice = self.choice("message", answer);
        choice["finish_reason"] = finish_reason(outcome, self.calls > 0).into();
        choice["message"]["role"] = "assistant".into();
        let content = &mut choice["message"]["content"];
        if content.is_null() && self.calls == 0 {
            *content = "".into();
        }
        with_usage(self.envelope.wrap("chat.completion", Some(choice)), outcome)
    }
}

struct Completion {
    envelope: Envelope,
    /// The characters of the tokens so far.
    offset: usize,
}

const COMPLETION: &str = "text_completion";

impl Completion {
    fn choice(&mut self, Delta { parts, logprobs, .. }: Delta, outcome: Option<&Outcome>) -> Value {
        let reason = outcome.map(|outcome| finish_reason(outcome, false));
        let mut choice = json!({"index": 0, "text": parts.content, "finish_reason": reason});
        choice["logprobs"] =
            if logprobs.is_empty() { Value::Null } else { self.logprobs(logprobs) };
        choice
    }

    fn logprobs(&mut self, logprobs: Vec<Value>) -> Value {
        let token = |entry: &Value| entry["token"].as_str().unwrap_or_default().to_owned();
        let mut columns: [Vec<Value>; 4] = Default::default();
        for entry in logprobs {
            let mut best = Map::new();
            for other in entry["top_logprobs"].as_array().into_iter().flatten() {
                best.entry(token(other)).or_insert(other["logprob"].clone());
            }
            let row =
                [token(&entry).into(), entry["logprob"].clone(), best.into(), self.offset.into()];
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            self.offset += token(&entry).chars().count();
        }
        ["tokens", "token_logprobs", "top_logprobs", "text_offset"]
            .into_iter()
            .zip(columns)
            .collect()
    }
}

impl Dialect for Completion {
    fn events(&mut self, delta: Delta) -> Vec<Value> {
        let choice = (!delta.is_silent()).then(|| self.choice(delta, None));
        choice.into_iter().map(|choice| self.envelope.wrap(COMPLETION, Some(choice))).collect()
    }

    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        if !self.envelope.streams_usage {
            return vec![self.whole(Delta::default(), outcome)];
        }
        let choice = self.choice(Delta::default(), Some(outcome));
        self.envelope.close(COMPLETION, choice, outcome)
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        let choice = self.choice(answer, Some(outcome));
        with_usage(self.envelope.wrap(COMPLETION, Some(choice)), outcome)
    }
}
