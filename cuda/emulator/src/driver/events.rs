//! Events: points in a stream that the host or another stream can wait for.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::streams::{Mark, Work};
use super::{Context, Handle};
use crate::Result;
use crate::error::{bail, ensure, error};

pub struct Event {
    timed: bool,
    state: State,
}

#[derive(Clone)]
enum State {
    Unrecorded,
    Recorded(Mark, Arc<OnceLock<Instant>>),
    /// Recorded while this stream was capturing.
    Captured(Handle),
}

impl Context {
    pub fn create_event(&mut self, timed: bool) -> Handle {
        self.events.add(Event { timed, state: State::Unrecorded })
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result {
        self.events.remove(event).map(drop)
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Result {
        self.events.get(event)?.state = if self.is_capturing(stream)? {
            State::Captured(stream)
        } else {
            let time = Arc::default();
            self.submit(stream, Work::Timestamp(Arc::clone(&time)))?;
            State::Recorded(self.end_of(stream)?, time)
        };
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result {
        match (self.is_capturing(stream)?, self.events.get(event)?.state.clone()) {
            (_, State::Unrecorded) => Ok(()),
            (_, State::Recorded(mark, _)) => self.submit(stream, Work::Wait(mark)),
            (true, State::Captured(origin)) if origin == stream => Ok(()),
            (_, State::Captured(origin)) => {
                let is_fork = self.is_capturing(origin) == Ok(true);
                ensure!(!is_fork, NotSupported, "a capture of several streams is not emulated");
                bail!(InvalidValue, "the event was last recorded in a capture that has ended")
            }
        }
    }

    pub fn synchronize_event(&mut self, event: Handle) -> Result {
        let Some(mark) = self.mark_of(event)? else { return Ok(()) };
        let behind = self.launches_left();
        self.run_until(mark)?;
        let left = self.launches_left();
        self.log(|| format!("wait event ran={} left={left}", behind - left))
    }

    pub fn query_event(&mut self, event: Handle) -> Result {
        self.mark_of(event)?.map_or(Ok(()), |mark| self.poll(mark))
    }

    pub fn time_between(&mut self, start: Handle, end: Handle) -> Result<Duration> {
        let mut time = |event| match self.events.get(event)? {
            Event { timed: true, state: State::Recorded(_, time) } => {
                time.get().copied().ok_or_else(|| error!(NotReady, "the event has not happened"))
            }
            _ => bail!(InvalidHandle, "the event is not recorded, or not timed"),
        };
        let (start, end) = (time(start)?, time(end)?);
        Ok(end.saturating_duration_since(start))
    }

    fn mark_of(&mut self, event: Handle) -> Result<Option<Mark>> {
        match self.events.get(event)?.state {
            State::Unrecorded => Ok(None),
            State::Recorded(mark, _) => {
                self.forbid_in_capture("waiting for an event")?;
                Ok(Some(mark))
            }
            State::Captured(stream) => {
                if let Ok(Some(capture)) = self.stream(stream).map(|stream| &mut stream.capture) {
                    capture.invalidate();
                }
                bail!(CapturedEvent, "the host waits for an event that was recorded in a capture")
            }
        }
    }
}
