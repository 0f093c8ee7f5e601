//! OpenAI's and Ollama's routes for embeddings.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use serde_json::{Value, json};

use super::failure::{Failure, Result, refuse};
use super::fields::{Fields, read};
use super::log::Record;
use super::memory::Lease;
use super::reply::{self, Handled, Response};
use super::scheduler::{Event, Work};
use super::{Server, ollama};
use crate::error::fail;
use crate::generate::{Embedder, Job, ModelSpec, Pooling, Request};
use crate::gguf::Metadata;
use crate::text::Specials;

/// The most that a number, and all else about one text, takes in a reply.
const BYTES_PER_NUMBER: usize = 17;
const BYTES_PER_TEXT: usize = 128;

/// How this model's texts become vectors.
pub struct Recipe {
    embedder: Arc<Embedder>,
    /// The token that goes after each text.
    end: Option<u32>,
}

impl Recipe {
    /// The pooling that the file names, and whether its texts end with EOS.
    pub fn rules(metadata: &Metadata) -> crate::Result<(Pooling, bool)> {
        let architecture: &str = metadata.require("general.architecture")?;
        let pooling = match metadata.get::<u32>(&format!("{architecture}.pooling_type"))? {
            None | Some(0 | 1) => Pooling::Mean,
            Some(2) => Pooling::First,
            Some(3) => Pooling::Last,
            Some(other) => fail!(Unsupported, "nibmul does not implement pooling_type {other}"),
        };
        Ok((pooling, metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false)))
    }

    pub fn new(spec: &ModelSpec, (pooling, adds_eos): (Pooling, bool)) -> crate::Result<Self> {
        let embedder = Embedder::new(&spec.model.program, &spec.catalog, pooling)?.into();
        Ok(Self { embedder, end: spec.vocabulary.tokenizer.eos().filter(|_| adds_eos) })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Wording {
    OpenAi {
        is_base64: bool,
    },
    Ollama,
    /// Ollama's older route has one vector, which is not scaled to a length of 1.
    OllamaSingle,
}

/// The texts of one request.
pub struct Batch {
    texts: Vec<Vec<u32>>,
    embedder: Arc<Embedder>,
    dimensions: usize,
    wording: Wording,
    model: String,
    keep_alive: Option<Duration>,
    place: Arc<Lease>,
    lease: Lease,
}

pub fn openai(server: &Server, mut fields: Fields) -> Result<Handled> {
    let is_base64 = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => refuse!("encoding_format must be float or base64, not {other:?}"),
    };
    let input: Value = fields.require("input")?;
    if input == json!([]) {
        refuse!("input cannot be empty");
    }
    take(server, fields, input, Wording::OpenAi { is_base64 })
}

pub fn ollama(server: &Server, mut fields: Fields) -> Result<Handled> {
    // With no input, it only loads the model.
    let input = fields.value("input").filter(|input| input != "").unwrap_or(json!([]));
    take(server, fields, input, Wording::Ollama)
}

pub fn ollama_single(server: &Server, mut fields: Fields) -> Result<Handled> {
    let input = fields.require::<String>("prompt")?.into();
    take(server, fields, input, Wording::OllamaSingle)
}

/// `input` is a text or a list of texts, and each is a string or token ids.
fn take(server: &Server, mut fields: Fields, input: Value, wording: Wording) -> Result<Handled> {
    let Recipe { embedder, end } = server.embeddings.as_ref().map_err(Failure::clone)?;
    let (model, keep_alive, longest) = match wording {
        Wording::OpenAi { .. } => (server.about.name.clone(), None, usize::MAX),
        _ => {
            let context = ollama::take_context(server, &mut fields.or_default("options")?)?;
            let longest =
                if fields.take("truncate")? == Some(false) { usize::MAX } else { context };
            (
                ollama::take_model(server, &mut fields)?,
                ollama::take_keep_alive(&mut fields)?,
                longest,
            )
        }
    };
    let (width, vocabulary) = (embedder.width(), &server.vocabulary);
    let dimensions = fields.count("dimensions")?.filter(|&count| count > 0).unwrap_or(width);
    if dimensions > width {
        refuse!("dimensions must be from 1 to {width}, not {dimensions}");
    }
    let parses_special: bool = fields.or_default("parse_special")?;
    let tokens_of = |text: Value| -> Result<Vec<u32>> {
        let Value::String(text) = text else { return read("input", text) };
        let mut tokens = match parses_special {
            true => vocabulary.encode(&text, Specials::ALL)?,
            false => vocabulary.encode_typed(text)?,
        };
        vocabulary.add_start(&mut tokens);
        tokens.pop_if(|last| Some(*last) == *end);
        tokens.truncate(longest - usize::from(end.is_some()));
        Ok(tokens.into_iter().chain(*end).collect())
    };
    let inputs = match input {
        Value::Array(texts) if !texts.iter().any(Value::is_number) => texts,
        text => vec![text],
    };
    let (mut texts, mut lease) = (Vec::new(), server.memory.empty_lease());
    let mut bytes = 0;
    for input in inputs {
        let tokens = tokens_of(input)?;
        server.plan.check_prompt(&tokens, vocabulary.tokenizer.vocabulary_len())?;
        bytes +=
            size_of::<u32>() * tokens.capacity() + BYTES_PER_TEXT + BYTES_PER_NUMBER * dimensions;
        if !lease.could_hold(bytes) {
            return Err(Failure::too_large("the reply would be too long"));
        }
        texts.push(tokens);
    }
    lease.grow(bytes)?;
    let (embedder, place) = (embedder.clone(), server.place()?);
    Ok(Handled::Embeddings(Batch {
        texts,
        embedder,
        dimensions,
        wording,
        model,
        keep_alive,
        place,
        lease,
    }))
}

impl Batch {
    pub async fn respond(mut self, server: &Server, record: &Record) -> Result<Response> {
        let (began, count) = (Instant::now(), self.texts.len());
        let tokens: usize = self.texts.iter().map(Vec::len).sum();
        // The vectors are written as text at once, since as values they would take six times more.
        let mut text =
            String::with_capacity(count * (BYTES_PER_TEXT + BYTES_PER_NUMBER * self.dimensions));
        text += match self.wording {
            Wording::OpenAi { .. } => r#"{"data":["#,
            Wording::Ollama => r#"{"embeddings":["#,
            Wording::OllamaSingle => r#"{"embedding":"#,
        };
        let mut works = std::mem::take(&mut self.texts).into_iter().map(|prompt| {
            let request = Request { max_tokens: Some(0), ..Request::default() };
            let embedder = Some(self.embedder.clone());
            Work {
                prompt,
                job: Job { request, embedder, fresh: true, ..Job::default() },
                grammar: None,
            }
        });
        // Each slot can run one text. The rest wait here, so that other requests get their turns.
        let (mut running, mut load_time) = (VecDeque::new(), Duration::ZERO);
        for index in 0..count.max(1) {
            while running.len() < server.plan.workload.sequences
                && index + running.len() < count.max(1)
            {
                let is_last = index + running.len() + 1 >= count;
                let keep_alive = self.keep_alive.filter(|_| is_last);
                running.push_back(server.order(works.next(), keep_alive, self.place.clone())?);
            }
            let mut events = running.pop_front().expect("one was just ordered");
            let Some(Event::End(outcome)) = events.recv().await else {
                return Err(Failure::closing());
            };
            let mut outcome = outcome?;
            load_time += outcome.load_time;
            if index < count {
                self.write_vector(&mut text, index, &mut outcome.answer.embedding);
            }
        }
        record.end(format!("texts={count} prompt={tokens}"));

        let rest = match self.wording {
            Wording::OpenAi { .. } => {
                let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
                json!({"object": "list", "model": self.model, "usage": usage})
            }
            _ => json!({
                "model": self.model,
                "total_duration": began.elapsed().as_nanos() as u64,
                "load_duration": load_time.as_nanos() as u64,
                "prompt_eval_count": tokens,
            }),
        };
        text += if self.wording == Wording::OllamaSingle { "," } else { "]," };
        text += &rest.to_string()[1..];
        Ok(reply::leased_json(text, self.lease))
    }

    fn write_vector(&self, text: &mut String, index: usize, vector: &mut Vec<f32>) {
        vector.truncate(self.dimensions);
        let length = vector.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt();
        if self.wording != Wording::OllamaSingle && length > 0.0 {
            vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
        }
        let numbers = match self.wording {
            Wording::OpenAi { is_base64: true } => {
                let bytes = Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()));
                format!("\"{}\"", base64::prelude::BASE64_STANDARD.encode(bytes))
            }
            _ => serde_json::to_string(vector).expect("numbers are JSON"),
        };
        *text += if index > 0 { "," } else { "" };
        let _ = match self.wording {
            Wording::OpenAi { .. } => {
                write!(text, r#"{{"object":"embedding","index":{index},"embedding":{numbers}}}"#)
            }
            _ => write!(text, "{numbers}"),
        };
    }
}
