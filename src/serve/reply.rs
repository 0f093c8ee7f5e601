//! From the scheduler's events to an HTTP response, streamed or whole.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Frame};
use hyper::header::{self, HeaderValue};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use super::failure::{Failure, Protocol, Result};
use super::memory::{Lease, Pool};
use super::scheduler::{Event, Outcome};
use crate::generate::{Logprobs, Vocabulary};
use crate::text::{Parts, ReplyParser};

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
    /// The events that stream `delta`.
    fn events(&mut self, delta: Delta) -> Vec<Value>;

    /// The events that end a stream.
    fn last_events(&mut self, outcome: &Outcome) -> Vec<Value> {
        vec![self.whole(Delta::default(), outcome)]
    }

    /// The answer that is not streamed.
    fn whole(&mut self, answer: Delta, outcome: &Outcome) -> Value;
}

/// What a route's handler makes of a body.
pub enum Handled {
    Json(Value),
    Pending(Box<Pending>),
}

/// A request that the scheduler has. Dropping this stops its work.
pub struct Pending {
    pub events: Receiver<Event>,
    pub parser: ReplyParser,
    pub dialect: Box<dyn Dialect>,
    pub streams: bool,
    pub vocabulary: Arc<Vocabulary>,
    pub lease: Lease,
}

impl Pending {
    /// Waits for the first event, so that an early error still gets its own status.
    pub async fn respond(mut self: Box<Self>, protocol: Protocol) -> Result<Response> {
        let mut delta = Delta::default();
        loop {
            let event = self.events.recv().await;
            if !self.streams {
                let bytes = event.as_ref().map_or(0, |event| self.kept_bytes(event));
                self.lease.grow(bytes).map_err(|_| Failure::outgrown())?;
            }
            let outcome = self.add(event, &mut delta)?;
            if self.streams {
                let mut stream = Stream { pending: self, protocol, ready: None, ended: false };
                stream.ready = Some(stream.encode(delta, Ok(outcome)));
                let kind = match protocol {
                    Protocol::Ollama => "application/x-ndjson",
                    _ => "text/event-stream",
                };
                return Ok(response(kind, Either::Right(stream)));
            }
            if let Some(outcome) = outcome {
                return Ok(leased_json(
                    self.dialect.whole(delta, &outcome).to_string(),
                    self.lease,
                ));
            }
        }
    }

    /// Adds an event to `delta`. The last one gives the outcome.
    fn add(&mut self, event: Option<Event>, delta: &mut Delta) -> Result<Option<Outcome>> {
        match event.ok_or_else(|| Failure::internal("the engine has stopped"))? {
            Event::Piece { token, text, logprobs } => {
                self.parser.push(&text, &mut delta.parts);
                delta.tokens.extend(token);
                delta.logprobs.extend(logprobs.map(|logprobs| self.logprobs_json(logprobs)));
                Ok(None)
            }
            Event::End(outcome) => {
                self.parser.finish(&mut delta.parts);
                outcome.map(|outcome| Some(*outcome))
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

/// Server-sent events, or Ollama's lines.
pub struct Stream {
    pending: Box<Pending>,
    protocol: Protocol,
    ready: Option<String>,
    ended: bool,
}

impl Stream {
    fn encode(&mut self, delta: Delta, outcome: Result<Option<Outcome>>) -> String {
        let dialect = &mut self.pending.dialect;
        let mut events = dialect.events(delta);
        match &outcome {
            Ok(None) => {}
            Ok(Some(outcome)) => events.extend(dialect.last_events(outcome)),
            Err(failure) => events.push(failure.json(self.protocol)),
        }
        self.ended = !matches!(outcome, Ok(None));
        let frame = |event: &Value| match self.protocol {
            Protocol::Ollama => format!("{event}\n"),
            _ => format!("data: {event}\n\n"),
        };
        let done = self.protocol == Protocol::OpenAi && matches!(outcome, Ok(Some(_)));
        events.iter().map(frame).chain(done.then(|| "data: [DONE]\n\n".into())).collect()
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        loop {
            if let Some(text) = self.ready.take().filter(|text| !text.is_empty()) {
                return Poll::Ready(Some(Ok(Frame::data(text.into()))));
            }
            if self.ended {
                return Poll::Ready(None);
            }
            let (event, mut delta) =
                (ready!(self.pending.events.poll_recv(context)), Delta::default());
            let outcome = self.pending.add(event, &mut delta);
            self.ready = Some(self.encode(delta, outcome));
        }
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

pub fn json(value: Value, memory: &Pool) -> Result<Response> {
    let text = value.to_string();
    // A short answer fits in its connection's share, so `/health` answers however full we are.
    let lease = memory.lease(text.capacity().saturating_sub(4096))?;
    Ok(leased_json(text, lease))
}

/// The lease lasts until the last byte is sent.
fn leased_json(text: String, lease: Lease) -> Response {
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
