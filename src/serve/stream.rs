//! A streamed answer: server-sent events, or Ollama's lines.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame};
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep};

use super::failure::{Protocol, Result};
use super::log::Record;
use super::reply::{Delta, Pending};
use super::scheduler::Outcome;

/// Clients and proxies give up on a silent stream, as it is in a long prefill or a long call.
const PING_INTERVAL: Duration = Duration::from_secs(15);

pub struct Stream {
    pending: Box<Pending>,
    protocol: Protocol,
    record: Arc<Record>,
    unsent: String,
    ended: bool,
    interval: Duration,
    next_ping: Pin<Box<Sleep>>,
}

impl Stream {
    /// It is never silent for longer than half of the `timeout` that we allow a client.
    pub fn new(
        pending: Box<Pending>,
        protocol: Protocol,
        record: Arc<Record>,
        timeout: Duration,
    ) -> Self {
        let interval = PING_INTERVAL.min(timeout / 2);
        let (unsent, next_ping) = (String::new(), Box::pin(sleep(interval)));
        Self { pending, protocol, record, unsent, ended: false, interval, next_ping }
    }

    pub fn push(&mut self, delta: Delta, outcome: Result<Option<Outcome>>) {
        let dialect = &mut self.pending.dialect;
        let mut events = dialect.events(delta);
        match &outcome {
            Ok(None) => {}
            Ok(Some(outcome)) => {
                self.record.end(outcome.summary());
                events.extend(dialect.last_events(outcome));
            }
            Err(failure) => {
                self.record.fail(failure);
                events.push(dialect.error_event(failure.json(self.protocol)));
            }
        }
        self.ended = !matches!(outcome, Ok(None));
        events.into_iter().for_each(|event| self.frame(event));
        if self.protocol == Protocol::OpenAi && matches!(outcome, Ok(Some(_))) {
            self.unsent += "data: [DONE]\n\n";
        }
    }

    fn frame(&mut self, event: Value) {
        self.unsent += &match self.protocol {
            Protocol::Ollama => format!("{event}\n"),
            Protocol::Llama | Protocol::OpenAi => format!("data: {event}\n\n"),
            Protocol::Responses | Protocol::Anthropic => {
                format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
            }
        };
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        while self.unsent.is_empty() {
            if self.ended {
                return Poll::Ready(None);
            }
            // The clock comes first, since the tokens of a long call keep coming and send nothing.
            if self.next_ping.as_mut().poll(context).is_ready() {
                match self.pending.dialect.ping() {
                    Some(event) => self.frame(event),
                    None => self.unsent += ":\n\n",
                }
                break;
            }
            let (event, mut delta) =
                (ready!(self.pending.events.poll_recv(context)), Delta::default());
            let outcome = self.pending.add(event, &mut delta);
            self.push(delta, outcome);
        }
        let due = Instant::now() + self.interval;
        self.next_ping.as_mut().reset(due);
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unsent).into()))))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.record.end("end=client_left".into());
    }
}
