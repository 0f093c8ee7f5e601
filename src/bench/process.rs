//! Starting a worker, and watching its memory from outside.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::worker::{Job, Report, pipe_error};
use crate::error::{Error, Result, fail};
use crate::sys;

const MOST_SAMPLES: usize = 512;

pub struct Process {
    child: Child,
    reports: BufReader<ChildStdout>,
    /// Dropping it stops the watcher.
    watching: mpsc::Sender<()>,
    watcher: JoinHandle<Vec<(f64, u64)>>,
}

impl Process {
    pub fn start(model: &Path, job: &Job) -> Result<Self> {
        let program = std::env::current_exe().map_err(Error::io("find", Path::new("nibmul")))?;
        let mut command = Command::new(&program);
        command
            .args(["bench-worker", "--"])
            .arg(model)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().map_err(Error::io("run", &program))?;
        let reports = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let ((watching, stop), id) = (mpsc::channel(), child.id());
        let watcher = std::thread::spawn(move || {
            let (started, mut samples, mut interval) =
                (Instant::now(), Vec::new(), Duration::from_millis(20));
            loop {
                let seconds = started.elapsed().as_millis() as f64 / 1e3;
                samples.extend(sys::resident_bytes_of(id).map(|bytes| (seconds, bytes)));
                if samples.len() == MOST_SAMPLES {
                    samples = samples.into_iter().step_by(2).collect();
                    interval *= 2;
                }
                if stop.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
                    return samples;
                }
            }
        });
        let mut process = Self { child, reports, watching, watcher };
        process.send(job);
        Ok(process)
    }

    /// A worker that has died is noticed when its answer is read.
    fn send(&mut self, message: &impl serde::Serialize) {
        let line = serde_json::json!(message).to_string() + "\n";
        let _ = self.child.stdin.as_mut().expect("stdin is piped").write_all(line.as_bytes());
    }

    pub fn run(&mut self, tokens: &[Vec<u32>; 3]) -> Result<Report> {
        self.send(tokens);
        let mut line = String::new();
        if self.reports.read_line(&mut line).map_err(pipe_error)? == 0 {
            let status = self.child.wait().map_err(pipe_error)?;
            fail!(InvalidModel, "the measured process ended early ({status})");
        }
        serde_json::from_str(&line).map_err(pipe_error)
    }

    /// Ends the worker, and returns its resident bytes over time.
    pub fn finish(mut self) -> Result<Vec<(f64, u64)>> {
        drop(self.watching);
        let timeline = self.watcher.join().expect("watching does not panic");
        self.child.wait().map_err(pipe_error)?;
        Ok(timeline)
    }
}
