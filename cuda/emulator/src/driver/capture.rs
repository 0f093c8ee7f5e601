//! Captures a stream's work as a graph, and replays it.

use std::thread::{self, ThreadId};

use super::streams::Work;
use super::{Context, DEFAULT_STREAM, Handle};
use crate::Result;
use crate::error::{bail, ensure, error};

/// Which threads may not allocate, free or wait while a stream captures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

#[derive(Clone, Default)]
pub struct Graph(Vec<Work>);

pub struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    /// Lost at the first illegal call.
    graph: Option<Graph>,
}

impl Capture {
    pub fn invalidate(&mut self) {
        self.graph = None;
    }

    pub fn record(&mut self, work: Work) -> Result {
        let Some(Graph(steps)) = &mut self.graph else { return Err(invalidated()) };
        if let Work::Wait(_) = work {
            self.invalidate();
            bail!(CaptureIsolation, "a capture waits for an event from outside it");
        }
        steps.push(work);
        Ok(())
    }
}

fn invalidated() -> crate::Error {
    error!(CaptureInvalidated, "an earlier illegal call invalidated the capture")
}

impl Context {
    pub fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) -> Result {
        ensure!(stream != DEFAULT_STREAM, CaptureUnsupported, "the default stream cannot capture");
        ensure!(!self.is_capturing(stream)?, IllegalState, "the stream is already capturing");
        let capture =
            Capture { mode, thread: thread::current().id(), graph: Some(Graph::default()) };
        self.stream(stream)?.capture = Some(capture);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some(capture) = self.stream(stream)?.capture.take() else {
            bail!(IllegalState, "the stream is not capturing");
        };
        let may_end =
            capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        ensure!(may_end, CaptureWrongThread, "another thread began the capture");
        Ok(self.graphs.add(capture.graph.ok_or_else(invalidated)?))
    }

    pub fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        Ok(self.stream(stream)?.capture.is_some())
    }

    /// A `CUstreamCaptureStatus`: none, active or invalidated.
    pub fn capture_status(&mut self, stream: Handle) -> Result<u32> {
        Ok(match self.stream(stream)?.capture {
            None => 0,
            Some(Capture { graph: Some(_), .. }) => 1,
            Some(_) => 2,
        })
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        Ok(self.executable_graphs.add(self.graphs.get(graph)?.clone()))
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        self.graphs.remove(graph).map(drop)
    }

    pub fn destroy_executable_graph(&mut self, graph: Handle) -> Result {
        self.executable_graphs.remove(graph).map(drop)
    }

    pub fn upload_graph(&mut self, graph: Handle, stream: Handle) -> Result {
        self.executable_graphs.get(graph)?;
        self.forbid_on(stream, "uploading a graph")
    }

    pub fn launch_graph(&mut self, graph: Handle, stream: Handle) -> Result {
        self.forbid_on(stream, "launching a graph")?;
        let Graph(steps) = self.executable_graphs.get(graph)?.clone();
        let kernels = steps.iter().filter(|work| matches!(work, Work::Launch { .. })).count();
        let transfers = steps.len() - kernels;
        steps.into_iter().try_for_each(|work| self.submit(stream, work))?;
        self.log(|| format!("graph kernels={kernels} transfers={transfers}"))
    }

    /// For what cannot be done on a stream that is capturing.
    pub(super) fn forbid_on(&mut self, stream: Handle, action: &str) -> Result {
        let Some(capture) = &mut self.stream(stream)?.capture else { return Ok(()) };
        capture.invalidate();
        bail!(CaptureUnsupported, "{action} is not allowed during a capture")
    }

    /// For what a capture's mode forbids on any stream or none.
    pub(super) fn forbid_in_capture(&mut self, action: &str) -> Result {
        let forbidding = self.stream_handles(|stream| match &stream.capture {
            Some(Capture { mode: CaptureMode::Global, .. }) => true,
            Some(Capture { mode: CaptureMode::ThreadLocal, thread, .. }) => {
                *thread == thread::current().id()
            }
            _ => false,
        });
        forbidding.into_iter().try_for_each(|stream| self.forbid_on(stream, action))
    }
}
