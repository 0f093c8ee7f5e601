//! llama-server's own routes.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Server;
use super::ask::{Ask, Prompt, RANDOM_SEED};
use super::chat::Chat;
use super::failure::{Failure, Result};
use super::fields::Fields;
use super::infill::Gap;
use super::reply::{Delta, Dialect, Handled};
use super::scheduler::Outcome;
use crate::generate::{Penalties, Request, StopReason, Vocabulary};
use crate::text::Specials;

pub fn completion(server: &Server, mut fields: Fields) -> Result<Handled> {
    let ask = Ask::take(server, &mut fields)?;
    let prompt = ask.text_prompt(server, &mut fields)?;
    complete(server, ask, prompt, fields)
}

pub fn infill(server: &Server, mut fields: Fields) -> Result<Handled> {
    // Editors send these to save time, and the answer is as good without them.
    for name in ["n_indent", "t_max_predict_ms", "response_fields", "samplers"] {
        fields.value(name);
    }
    let ask = Ask::take(server, &mut fields)?;
    let (prefix, line): (String, String) =
        (fields.require("input_prefix")?, fields.or_default("prompt")?);
    let (suffix, extra) = (fields.require("input_suffix")?, fields.or_default("input_extra")?);
    let prompt = Gap { prefix: prefix + &line, suffix, extra }.tokens(server, &ask)?;
    complete(server, ask, prompt, fields)
}

fn complete(
    server: &Server,
    mut ask: Ask,
    prompt: Vec<u32>,
    mut fields: Fields,
) -> Result<Handled> {
    ask.take_logprobs_count(&mut fields)?;
    let dialect = Completion {
        model: server.about.name.clone(),
        settings: settings(&ask.job.request, &ask.job.steering.penalties),
        returns_tokens: fields.or_default("return_tokens")?,
        prompt_len: prompt.len(),
        predicted: 0,
        has_new_line: false,
        vocabulary: Arc::clone(&server.vocabulary),
    };
    ask.submit(server, Some(Prompt::Tokens(prompt)), dialect)
}

struct Completion {
    model: String,
    settings: Value,
    returns_tokens: bool,
    prompt_len: usize,
    predicted: usize,
    has_new_line: bool,
    vocabulary: Arc<Vocabulary>,
}

impl Completion {
    fn event(&mut self, Delta { parts, tokens, logprobs }: Delta, is_last: bool) -> Value {
        self.predicted += tokens.len();
        self.has_new_line |= parts.content.contains('\n');
        let mut event = json!({
            "index": 0,
            "content": parts.content,
            "tokens": if is_last && !self.returns_tokens { &[][..] } else { &tokens },
            "stop": is_last,
            "id_slot": -1,
            "tokens_predicted": self.predicted,
            "tokens_evaluated": self.prompt_len,
        });
        if !logprobs.is_empty() {
            event["completion_probabilities"] = logprobs.into();
        }
        event
    }
}

impl Dialect for Completion {
    fn events(&mut self, delta: Delta) -> Vec<Value> {
        let is_empty = delta.is_silent() && delta.tokens.is_empty();
        if is_empty { vec![] } else { vec![self.event(delta, false)] }
    }

    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value {
        let mut reply = self.event(answer, true);
        let stop_type = match outcome.answer.stop_reason {
            StopReason::Eos => "eos",
            StopReason::Stop => "word",
            StopReason::Length | StopReason::Context => "limit",
        };
        reply["model"] = json!(self.model);
        reply["tokens_predicted"] = outcome.generated().into();
        reply["generation_settings"] = self.settings.take();
        reply["prompt"] = self.vocabulary.tokenizer.decode(&outcome.prompt).into();
        reply["has_new_line"] = self.has_new_line.into();
        reply["truncated"] = (outcome.answer.stop_reason == StopReason::Context).into();
        reply["stop_type"] = stop_type.into();
        reply["stopping_word"] = outcome.answer.stop_string.as_deref().unwrap_or_default().into();
        reply["tokens_cached"] = (self.prompt_len + outcome.generated().saturating_sub(1)).into();
        reply["timings"] = timings(outcome);
        reply
    }
}

pub fn settings(request: &Request, penalties: &Penalties) -> Value {
    let sampling = &request.sampling;
    json!({
        "seed": sampling.seed.unwrap_or(RANDOM_SEED),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_last_n": penalties.last as i64,
        "repeat_penalty": penalties.repeat,
        "presence_penalty": penalties.presence,
        "frequency_penalty": penalties.frequency,
        "n_predict": request.max_tokens.map_or(json!(-1), Value::from),
        "stop": request.stop,
        "ignore_eos": request.ignore_eos,
    })
}

pub fn timings(outcome: &Outcome) -> Value {
    let mut timings = json!({"cache_n": outcome.answer.reused_tokens});
    for (phase, tokens, time) in [
        ("prompt", outcome.evaluated(), outcome.answer.prefill_time),
        ("predicted", outcome.generated(), outcome.answer.decode_time),
    ] {
        let milliseconds = (1e3 * time.as_secs_f64()).max(1e-6);
        timings[format!("{phase}_n")] = tokens.into();
        timings[format!("{phase}_ms")] = milliseconds.into();
        timings[format!("{phase}_per_token_ms")] = (milliseconds / tokens.max(1) as f64).into();
        timings[format!("{phase}_per_second")] = (1e3 * tokens as f64 / milliseconds).into();
    }
    timings
}

pub fn tokenize(server: &Server, mut fields: Fields) -> Result<Handled> {
    let (text, tokenizer) = (fields.or_default::<String>("content")?, &server.vocabulary.tokenizer);
    let parses = fields.take("parse_special")? != Some(false);
    let specials = if parses { Specials::ALL } else { Specials::None };
    let mut tokens = server.vocabulary.encode(&text, specials)?;
    if fields.or_default("add_special")? {
        server.vocabulary.add_start(&mut tokens);
    }
    let with_pieces: bool = fields.or_default("with_pieces")?;
    check_size(server, tokens.len() * if with_pieces { 768 } else { 96 })?;
    let entry = |id: u32| match tokenizer.piece(id) {
        _ if !with_pieces => json!(id),
        bytes => {
            json!({"id": id, "piece": str::from_utf8(bytes).map_or(json!(bytes), Value::from)})
        }
    };
    let mut reply = json!({});
    reply["tokens"] = tokens.into_iter().map(entry).collect();
    Handled::json(server, reply)
}

pub fn detokenize(server: &Server, mut fields: Fields) -> Result<Handled> {
    let (tokens, tokenizer) =
        (fields.or_default::<Vec<u32>>("tokens")?, &server.vocabulary.tokenizer);
    server.vocabulary.check_ids(&tokens)?;
    check_size(server, tokens.iter().map(|&id| 16 * tokenizer.piece(id).len()).sum())?;
    Handled::json(server, json!({"content": tokenizer.decode(&tokens)}))
}

/// A reply is built in the room for text, which is free again by then.
fn check_size(server: &Server, bytes: usize) -> Result<()> {
    let fits = bytes <= server.limits.text_bytes;
    if fits { Ok(()) } else { Err(Failure::too_large("the reply would be too long")) }
}

pub fn apply_template(server: &Server, mut fields: Fields) -> Result<Handled> {
    let prompt = Chat::take(server, &mut fields)?.render(server)?;
    Handled::json(server, json!({"prompt": prompt.quoted.text}))
}
