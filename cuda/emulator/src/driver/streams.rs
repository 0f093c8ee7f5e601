//! Streams. Work runs as late as it may: when the host waits for it, or for work that depends on
//! it. So a missing wait gives a wrong result every time, and not only on a busy GPU.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::capture::Capture;
use super::{Context, Handle, unknown};
use crate::error::{bail, ensure};
use crate::{Result, Shape, machine};

/// The legacy stream, which is ordered with every blocking stream.
pub const DEFAULT_STREAM: Handle = 0;

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<Work>,
    finished: u64,
    /// What its launches have written, since the last one that was not dependent began.
    in_flight: machine::Stores,
    pub blocking: bool,
    /// Its handle is dead, but it still has work.
    destroyed: bool,
    pub capture: Option<Capture>,
}

/// A point in a stream: after its first `position` pieces of work.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: Handle,
    position: u64,
}

#[derive(Clone)]
pub enum Work {
    Launch {
        function: Handle,
        shape: Shape,
        parameters: Arc<[u8]>,
    },
    /// Between device or pinned memory.
    Copy {
        to: u64,
        from: u64,
        length: usize,
    },
    /// From pageable memory, which the driver reads at once.
    Upload {
        to: u64,
        bytes: Vec<u8>,
    },
    Fill {
        to: u64,
        length: usize,
        pattern: [u8; 4],
    },
    Release(u64),
    Wait(Mark),
    Timestamp(Arc<OnceLock<Instant>>),
}

impl Context {
    pub fn create_stream(&mut self, blocking: bool) -> Handle {
        self.streams.add(Stream { blocking, ..Stream::default() })
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        ensure!(handle != DEFAULT_STREAM, InvalidHandle, "the default stream cannot be destroyed");
        let stream = self.stream(handle)?;
        (stream.destroyed, stream.capture) = (true, None);
        self.streams.entries.retain(|_, stream| !stream.destroyed || !stream.queue.is_empty());
        Ok(())
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result {
        self.forbid_on(stream, "waiting for the stream")?;
        self.forbid_in_capture("waiting for a stream")?;
        self.order_with_default(stream)?;
        self.log(|| "wait stream".into())?;
        let end = self.end_of(stream)?;
        self.run_until(end)
    }

    pub fn query_stream(&mut self, stream: Handle) -> Result {
        self.forbid_on(stream, "querying the stream")?;
        self.forbid_in_capture("querying a stream")?;
        let end = self.end_of(stream)?;
        self.poll(end)
    }

    pub fn synchronize(&mut self) -> Result {
        for stream in self.stream_handles(|stream| stream.capture.is_some()) {
            self.forbid_on(stream, "waiting for the context")?;
        }
        self.finish_everything()
    }

    /// Runs all that is queued, the newest stream's first.
    pub fn finish_everything(&mut self) -> Result {
        for stream in self.stream_handles(|_| true).into_iter().rev() {
            let end = self.end_of(stream)?;
            self.run_until(end)?;
        }
        Ok(())
    }

    pub(super) fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let stream = self.streams.get(handle)?;
        if stream.destroyed { Err(unknown("stream", handle)) } else { Ok(stream) }
    }

    pub(super) fn stream_handles(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<Handle> {
        let streams = self.streams.entries.iter();
        streams.filter_map(|(&handle, stream)| wanted(stream).then_some(handle)).collect()
    }

    pub(super) fn submit(&mut self, stream: Handle, work: Work) -> Result {
        self.check_fault()?;
        self.submitted += 1;
        let is_chosen = self.config.failing_work == Some(self.submitted);
        ensure!(!is_chosen, LaunchFailed, "a failure was asked for");
        if let Some(capture) = &mut self.stream(stream)?.capture {
            return capture.record(work);
        }
        self.order_with_default(stream)?;
        self.stream(stream)?.queue.push_back(work);
        Ok(())
    }

    fn order_with_default(&mut self, stream: Handle) -> Result {
        let others = match stream {
            DEFAULT_STREAM => self.stream_handles(|other| other.blocking),
            _ if self.stream(stream)?.blocking => vec![DEFAULT_STREAM],
            _ => return Ok(()),
        };
        for other in others {
            if let Some(capture) = &mut self.streams.get(other)?.capture {
                capture.invalidate();
                bail!(CaptureImplicit, "the default stream is used while a blocking one captures");
            }
            let end = self.end_of(other)?;
            if !self.has_passed(end) {
                self.stream(stream)?.queue.push_back(Work::Wait(end));
            }
        }
        Ok(())
    }

    pub(super) fn end_of(&mut self, stream: Handle) -> Result<Mark> {
        let Stream { finished, queue, .. } = self.streams.get(stream)?;
        Ok(Mark { stream, position: *finished + queue.len() as u64 })
    }

    /// The launches that are queued and have not run.
    pub(super) fn launches_left(&self) -> usize {
        let queued = self.streams.entries.values().flat_map(|stream| &stream.queue);
        queued.filter(|work| matches!(work, Work::Launch { .. })).count()
    }

    pub(super) fn has_passed(&self, mark: Mark) -> bool {
        self.streams.entries.get(&mark.stream).is_none_or(|stream| stream.finished >= mark.position)
    }

    /// Unfinished work is not ready the first time that it is asked about, and then is.
    pub(super) fn poll(&mut self, mark: Mark) -> Result {
        let was_ready = self.has_passed(mark);
        self.run_until(mark)?;
        ensure!(was_ready, NotReady, "the work has not finished");
        Ok(())
    }

    pub(super) fn run_until(&mut self, mark: Mark) -> Result {
        self.check_fault()?;
        let mut goals = vec![mark];
        while let Some(&goal) = goals.last() {
            if self.has_passed(goal) {
                goals.pop();
            } else if let Some(&Work::Wait(earlier)) = self.streams.get(goal.stream)?.queue.front()
                && !self.has_passed(earlier)
            {
                goals.push(earlier);
            } else {
                let stream = self.streams.get(goal.stream)?;
                stream.finished += 1;
                if let Some(work) = stream.queue.pop_front() {
                    self.fault = self.perform(goal.stream, work).err();
                    self.check_fault()?;
                }
            }
        }
        Ok(())
    }

    fn perform(&mut self, stream: Handle, work: Work) -> Result {
        match work {
            Work::Launch { function, shape, parameters } => {
                let kernel = &self.functions.get(function)?.kernel;
                let in_flight = &mut self.streams.get(stream)?.in_flight;
                machine::run(
                    kernel,
                    shape,
                    &parameters,
                    &mut self.memory,
                    in_flight,
                    self.config.reverse,
                )?;
            }
            Work::Copy { to, from, length } => {
                let bytes = self.transfer_range(from, length)?.to_vec();
                self.transfer_range(to, length)?.copy_from_slice(&bytes);
            }
            Work::Upload { to, bytes } => {
                self.transfer_range(to, bytes.len())?.copy_from_slice(&bytes);
            }
            Work::Fill { to, length, pattern } => {
                for chunk in self.transfer_range(to, length)?.chunks_mut(pattern.len()) {
                    chunk.copy_from_slice(&pattern[..chunk.len()]);
                }
            }
            Work::Release(address) => self.memory.release(address)?,
            Work::Wait(_) => {}
            Work::Timestamp(time) => _ = time.set(Instant::now()),
        }
        Ok(())
    }

    fn transfer_range(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        self.memory.bytes(address, length).map_err(|error| error.at("a queued transfer"))
    }
}
