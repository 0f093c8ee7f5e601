//! One line for each request. It never holds a word of a prompt or of an answer.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use hyper::{Method, StatusCode};

use super::about::timestamp;
use super::failure::Failure;
use crate::error::{Error, Result, excerpt};

/// Lines beyond this many are dropped, so that a log which nobody reads holds up no request.
const BACKLOG: usize = 256;
/// What nginx logs for a client that left before it got a status.
const CLIENT_LEFT: u16 = 499;

enum Entry {
    Line(String),
    /// The sender is dropped once all before it is written.
    Flush(#[expect(dead_code)] SyncSender<()>),
}

#[derive(Clone)]
pub struct Log(SyncSender<Entry>);

impl Log {
    pub fn start(write: fn(&str)) -> Result<Self> {
        let (sender, entries) = mpsc::sync_channel(BACKLOG);
        let work = move || {
            for entry in entries {
                if let Entry::Line(line) = entry {
                    write(&line);
                }
            }
        };
        std::thread::Builder::new().spawn(work).map_err(Error::thread)?;
        Ok(Self(sender))
    }

    pub fn write(&self, line: &str) {
        let _ = self.0.try_send(Entry::Line(format!("{} {line}", timestamp(SystemTime::now()))));
    }

    /// Waits a moment for the lines so far to be written.
    pub fn flush(&self) {
        let (sender, written) = mpsc::sync_channel(0);
        let _ = self.0.try_send(Entry::Flush(sender));
        let _ = written.recv_timeout(Duration::from_secs(1));
    }

    pub fn record(&self, method: &Method, path: &str) -> Arc<Record> {
        Arc::new(Record {
            log: self.clone(),
            request: format!("{:.16} {path:.80}", method.as_str()),
            is_probe: matches!(path, "/health" | "/v1/health" | "/metrics" | "/status"),
            began: Instant::now(),
            status: OnceLock::new(),
            ending: OnceLock::new(),
        })
    }
}

/// What is known of one request. Its line is written when the last holder drops it.
pub struct Record {
    log: Log,
    request: String,
    /// Monitors ask these all the time, so only their failures are logged.
    is_probe: bool,
    began: Instant,
    status: OnceLock<StatusCode>,
    ending: OnceLock<String>,
}

impl Record {
    pub fn set_status(&self, status: StatusCode) {
        let _ = self.status.set(status);
    }

    /// Only the first ending counts.
    pub fn end(&self, ending: String) {
        let _ = self.ending.set(ending);
    }

    /// The message of a client's own mistake may quote the request, so only its kind is logged.
    pub fn fail(&self, failure: &Failure) {
        self.end(match failure.status.is_server_error() {
            true => format!("error={:?}", failure.message),
            false => format!("error={}", failure.kind()),
        });
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let status = self.status.get().map_or(CLIENT_LEFT, StatusCode::as_u16);
        if !(self.is_probe && status == 200) {
            let (seconds, ending) = (self.began.elapsed().as_secs_f64(), self.ending.get());
            let line =
                format!("{} {status} {seconds:.3}s {}", self.request, ending.map_or("", |it| it));
            self.log.write(&excerpt(line.trim_end()));
        }
    }
}
