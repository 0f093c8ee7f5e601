//! From the scheduler's events to an HTTP response.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use super::Server;
use super::embeddings::Batch;
use super::failure::{Failure, Protocol, Result};
use super::log::Record;
use super::memory::{Lease, Pool};
use super::scheduler::{Event, Outcome};
use super::stream::Stream;
use crate::generate::{Logprobs, Vocabulary};
use crate::text::{Parts, ReplyParser};

/// How long a stream's headers wait for its first event, so that an early error gets its own status.
const HEADER_DELAY: Duration = Duration::from_millis(500);

pub type Response = hyper::Response<Either<Full<Bytes>, Stream>>;

/// Some of an answer, or all of it.
#[derive(Default)]
pub struct Delta {
    pub parts: Parts,
    pub tokens: Vec<u32>,
    /// For each token, `{id, token, bytes, logprob, top_logprobs}`, if that was asked for.
    pub logprobs: Vec<Value>,
}

impl Delta {
    /// Whether it has nothing but token ids.
    pub fn is_silent(&self) -> bool {
        self.parts == Parts::default() && self.logprobs.is_empty()
    }
}

/// How a route words its answer.
pub trait Dialect: Send {
    /// Learns how many tokens the prompt has, before anything else is called.
    fn begin(&mut self, _prompt_len: usize) {}

    /// Whether it holds the whole answer even when that is streamed.
    fn keeps_answer(&self) -> bool {
        false
    }

    /// The events that stream `delta`, which may be empty.
    fn events(&mut self, delta: Delta) -> Vec<Value>;

    /// An event that only shows that the stream is alive. Without one, a comment does.
    fn ping(&mut self) -> Option<Value> {
        None
    }

    /// The event that breaks a stream off, made of the protocol's `error`.
    fn error_event(&mut self, error: Value) -> Value {
        error
    }

    /// The events that end a stream.
    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        vec![self.whole(Delta::default(), outcome)]
    }

    /// The answer that is not streamed.
    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value;
}

/// What a route's handler makes of a body.
pub enum Handled {
    Ready(Response),
    Pending(Box<Pending>),
    Embeddings(Batch),
}

impl Handled {
    pub fn json(server: &Server, value: Value) -> Result<Self> {
        json(value, &server.memory).map(Self::Ready)
    }
}

/// A request that the scheduler has. Dropping this stops its work.
pub struct Pending {
    pub events: Receiver<Event>,
    pub parser: ReplyParser,
    pub dialect: Box<dyn Dialect>,
    pub streams: bool,
    pub vocabulary: Arc<Vocabulary>,
    pub lease: Lease,
    pub reasoning_tokens: usize,
}

impl Pending {
    pub async fn respond(
        mut self: Box<Self>,
        server: &Server,
        protocol: Protocol,
        record: &Arc<Record>,
    ) -> Result<Response> {
        let mut delta = Delta::default();
        if self.streams {
            let outcome = match tokio::time::timeout(HEADER_DELAY, self.events.recv()).await {
                Ok(event) => self.add(event, &mut delta)?,
                Err(_) => None,
            };
            let kind = match protocol {
                Protocol::Ollama => "application/x-ndjson",
                _ => "text/event-stream",
            };
            let mut stream = Stream::new(self, protocol, record.clone(), server.timeout);
            stream.push(delta, Ok(outcome));
            return Ok(response(kind, Either::Right(stream)));
        }
        loop {
            let event = self.events.recv().await;
            if let Some(outcome) = self.add(event, &mut delta)? {
                record.end(outcome.summary());
                let text = self.dialect.whole(delta, &outcome).to_string();
                return Ok(leased_json(text, self.lease));
            }
        }
    }

    /// Adds an event to `delta`. The last one gives the outcome.
    pub fn add(&mut self, event: Option<Event>, delta: &mut Delta) -> Result<Option<Outcome>> {
        let event = event.ok_or_else(Failure::closing)?;
        if !self.streams || self.dialect.keeps_answer() {
            self.lease.grow(self.kept_bytes(&event)).map_err(|_| Failure::outgrown())?;
        }
        match event {
            Event::Piece { token, text, logprobs } => {
                self.parser.push(&text, &mut delta.parts);
                self.reasoning_tokens +=
                    usize::from(token.is_some() && self.parser.is_in_reasoning());
                delta.tokens.extend(token);
                delta.logprobs.extend(logprobs.map(|logprobs| self.logprobs_json(logprobs)));
                Ok(None)
            }
            Event::End(outcome) => {
                self.parser.finish(&mut delta.parts);
                let reasoning_tokens = self.reasoning_tokens;
                outcome.map(|outcome| Some(Outcome { reasoning_tokens, ..*outcome }))
            }
        }
    }

    fn logprobs_json(&self, Logprobs { chosen, best }: Logprobs) -> Value {
        let entry = |(id, logprob): (u32, f32)| {
            let bytes = self.vocabulary.tokenizer.piece(id);
            json!({"id": id, "token": String::from_utf8_lossy(bytes), "bytes": bytes, "logprob": logprob})
        };
        let mut value = entry(chosen);
        value["top_logprobs"] = best.into_iter().map(entry).collect();
        value
    }

    /// The most that an event adds to an answer that is kept whole: as values, and then as text.
    fn kept_bytes(&self, event: &Event) -> usize {
        let Event::Piece { text, logprobs, .. } = event else { return 0 };
        let entries =
            logprobs.iter().flat_map(|logprobs| logprobs.best.iter().chain([&logprobs.chosen]));
        let entry_bytes = |id| 1280 + 96 * self.vocabulary.tokenizer.piece(id).len();
        96 + 16 * text.len() + entries.map(|&(id, _)| entry_bytes(id)).sum::<usize>()
    }
}

fn response(kind: &'static str, body: Either<Full<Bytes>, Stream>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn text(text: String) -> Response {
    response("text/plain; charset=utf-8", Either::Left(text.into()))
}

pub fn html(page: &'static str) -> Response {
    response("text/html; charset=utf-8", Either::Left(page.into()))
}

pub fn json(value: Value, memory: &Pool) -> Result<Response> {
    let text = value.to_string();
    // A short answer fits in its connection's share, so `/health` answers however full we are.
    let lease = memory.lease(text.capacity().saturating_sub(4096))?;
    Ok(leased_json(text, lease))
}

/// The lease lasts until the last byte is sent.
pub fn leased_json(text: String, lease: Lease) -> Response {
    struct Leased {
        text: String,
        _lease: Lease,
    }
    impl AsRef<[u8]> for Leased {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    let bytes = Bytes::from_owner(Leased { text, _lease: lease });
    response("application/json", Either::Left(bytes.into()))
}

pub fn failure(failure: &Failure, protocol: Protocol) -> Response {
    let body = Either::Left(failure.json(protocol).to_string().into());
    let mut response = response("application/json", body);
    *response.status_mut() = failure.status;
    let (name, value) = match failure.status {
        StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
        StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
