//! Ollama's routes that generate.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::about::timestamp;
use super::ask::{Ask, Prompt, either_schema};
use super::chat::Chat;
use super::failure::{Failure, Result, refuse};
use super::fields::Fields;
use super::infill::Gap;
use super::reply::{Delta, Dialect, Handled};
use super::scheduler::Outcome;
use super::{Server, call_id};
use crate::text::Specials;

pub fn generate(server: &Server, mut fields: Fields) -> Result<Handled> {
    let (ask, mut lines) = take(server, &mut fields, Kind::Generate)?;
    fields.unsupported(&["template", "images"])?;
    if let Some(suffix) = fields.text("suffix")? {
        let gap = Gap { prefix: fields.or_default("prompt")?, suffix, extra: vec![] };
        let prompt = Prompt::Tokens(gap.tokens(server, &ask)?);
        return submit(server, ask, Some(prompt), lines);
    }
    let (system, mut context) = (fields.text("system")?, fields.or_default::<Vec<u32>>("context")?);
    let prompt = match (fields.text("prompt")?, fields.or_default("raw")?) {
        (None, _) => None,
        (Some(_), true) if system.is_some() || !context.is_empty() => {
            refuse!("raw cannot go with system or context")
        }
        (Some(text), raw)
            if raw || server.vocabulary.template_source().is_empty() && system.is_none() =>
        {
            lines.kind = if raw { Kind::Raw } else { Kind::Generate };
            server.vocabulary.append(&mut context, &text, Specials::ALL)?;
            Some(Prompt::Tokens(context))
        }
        (Some(text), _) => {
            let mut chat = Chat::take(server, &mut fields)?;
            let turns = system.map(|system| ("system", system)).into_iter().chain([("user", text)]);
            chat.conversation.messages =
                turns.map(|(role, text)| json!({"role": role, "content": text})).collect();
            Some(Prompt::Chat(context, chat.into()))
        }
    };
    submit(server, ask, prompt, lines)
}

pub fn chat(server: &Server, mut fields: Fields) -> Result<Handled> {
    let (ask, lines) = take(server, &mut fields, Kind::Chat)?;
    let mut chat = Chat::take(server, &mut fields)?;
    chat.truncates = fields.take("truncate")?.unwrap_or(true);
    submit(server, ask, (!chat.is_empty()).then(|| chat.into()), lines)
}

/// Takes `model`. There is one model, and it answers to any name, but under its own.
pub fn take_model(server: &Server, fields: &mut Fields) -> Result<String> {
    let name = fields.text("model")?.ok_or_else(|| Failure::invalid("model is required"))?;
    Ok(if name == server.about.name { name } else { server.about.tagged_name() })
}

/// Takes `num_ctx`, which can only lower the context.
pub fn take_context(server: &Server, options: &mut Fields) -> Result<usize> {
    let asked = options.count("num_ctx")?.filter(|&context| context > 0);
    Ok(asked.unwrap_or(usize::MAX).min(server.plan.workload.context))
}

/// Takes `keep_alive`. `None` is for ever.
pub fn take_keep_alive(fields: &mut Fields) -> Result<Option<Duration>> {
    Ok(fields.value("keep_alive").map(keep_alive).transpose()?.flatten())
}

/// Takes the fields that both routes have.
fn take(server: &Server, fields: &mut Fields, kind: Kind) -> Result<(Ask, Lines)> {
    let model = take_model(server, fields)?;
    let mut options: Fields = fields.or_default("options")?;
    let mut ask = Ask::take(server, &mut options)?;
    ask.job.context = Some(take_context(server, &mut options)?);
    if options.count("num_gpu")? == Some(0) && server.plan.gpu.is_some() {
        refuse!("num_gpu is 0, but the model is on a GPU: start the server with --device cpu");
    }
    // These choose how fast the answer comes, and not what it is.
    for name in ["num_thread", "num_batch", "num_keep"] {
        options.signed(name)?;
    }
    fields.unsupported(&["shift"])?;
    ask.take_logprobs(fields)?;
    ask.streams = fields.take("stream")?.unwrap_or(true);
    ask.keep_alive = take_keep_alive(fields)?;
    let format = match fields.value("format").filter(|format| format != "") {
        Some(format) if format == "json" => Some(json!({"type": "object"})),
        Some(format) if !format.is_object() => {
            refuse!(r#"format must be "json" or a schema, not {format}"#)
        }
        schema => schema,
    };
    ask.schema = either_schema(format, ask.schema)?;
    let unloads = ask.keep_alive == Some(Duration::ZERO);
    Ok((ask, Lines { kind, model, unloads, started: Instant::now(), calls: 0 }))
}

fn submit(server: &Server, mut ask: Ask, prompt: Option<Prompt>, lines: Lines) -> Result<Handled> {
    ask.streams &= prompt.is_some();
    ask.submit(server, prompt, lines)
}

/// Seconds, or a Go duration such as `1h30m`. A negative one is for ever, which is `None`.
fn keep_alive(value: Value) -> Result<Option<Duration>> {
    match value.as_f64().or_else(|| go_seconds(value.as_str()?)) {
        Some(seconds) => Ok(Duration::try_from_secs_f64(seconds).ok()),
        None if value == "" => Ok(None),
        None => refuse!("keep_alive must be seconds or a duration such as 5m, not {value}"),
    }
}

fn go_seconds(text: &str) -> Option<f64> {
    let (sign, mut rest) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (is_digit, mut seconds) = (|c: char| c.is_ascii_digit() || c == '.', None);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_digit(c)).unwrap_or(rest.len()));
        let unit;
        (unit, rest) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
        let unit = match unit {
            "ns" => 1e-9,
            "us" | "µs" => 1e-6,
            "ms" => 1e-3,
            "s" | "" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        *seconds.get_or_insert(0.0) += sign * unit * number.parse::<f64>().ok()?;
    }
    seconds
}

#[derive(PartialEq)]
enum Kind {
    Generate,
    Raw,
    Chat,
}

struct Lines {
    kind: Kind,
    model: String,
    unloads: bool,
    started: Instant,
    calls: usize,
}

impl Lines {
    fn line(&mut self, Delta { parts, logprobs, .. }: Delta, done: bool) -> Value {
        let mut line = json!({"model": self.model, "created_at": timestamp(SystemTime::now())});
        let text = if self.kind == Kind::Chat {
            line["message"] = json!({"role": "assistant", "content": parts.content});
            &mut line["message"]
        } else {
            line["response"] = parts.content.into();
            &mut line
        };
        if !parts.reasoning.is_empty() {
            text["thinking"] = parts.reasoning.into();
        }
        if !parts.calls.is_empty() {
            let calls = parts.calls.iter().zip(self.calls..).map(|(call, index)| {
                let mut call = json!({"id": call_id(call.id.clone()), "function": call.json()});
                call["function"]["index"] = index.into();
                call
            });
            text["tool_calls"] = calls.collect();
            self.calls += parts.calls.len();
        }
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.into();
        }
        line["done"] = done.into();
        line
    }
}

impl Dialect for Lines {
    fn events(&mut self, delta: Delta) -> Vec<Value> {
        if delta.is_silent() { vec![] } else { vec![self.line(delta, false)] }
    }

    fn ping(&mut self) -> Option<Value> {
        Some(self.line(Delta::default(), false))
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        let mut line = self.line(answer, true);
        let nanoseconds = |time: Duration| json!((time.as_nanos() as u64).max(1));
        line["total_duration"] = nanoseconds(self.started.elapsed());
        line["load_duration"] = nanoseconds(outcome.load_time);
        if outcome.prompt.is_empty() {
            line["done_reason"] = if self.unloads { "unload" } else { "load" }.into();
            return line;
        }
        line["done_reason"] = if outcome.was_cut_off() { "length" } else { "stop" }.into();
        line["prompt_eval_count"] = outcome.prompt.len().into();
        line["prompt_eval_cached_count"] = outcome.answer.reused_tokens.into();
        line["prompt_eval_duration"] = nanoseconds(outcome.answer.prefill_time);
        line["eval_count"] = outcome.generated().into();
        line["eval_duration"] = nanoseconds(outcome.answer.decode_time);
        if self.kind == Kind::Generate {
            line["context"] =
                outcome.prompt.iter().chain(&outcome.answer.tokens).copied().collect();
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        let read =
            |value: Value| keep_alive(value).ok().map(|time| time.map(|time| time.as_millis()));
        assert_eq!(read(json!("1h1.5m20ms")), Some(Some(3_690_020)));
        assert_eq!([json!(0), json!("0"), json!("0s")].map(read), [Some(Some(0)); 3]);
        assert_eq!([json!(-1), json!("-1m"), json!(1e300)].map(read), [Some(None); 3]);
        assert_eq!([json!("soon"), json!("5d"), json!("-"), json!(true)].map(read), [None; 4]);
    }
}
