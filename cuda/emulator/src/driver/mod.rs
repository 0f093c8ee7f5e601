//! A context: everything behind the C functions.

mod attributes;
mod capture;
mod events;
mod launch;
mod modules;
mod streams;
mod transfers;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::error;
use crate::machine::Memory;
use crate::{Config, Error, Result};

pub use attributes::{device_attribute, device_name, driver_version};
pub use capture::CaptureMode;
pub use streams::DEFAULT_STREAM;

/// What C holds as a pointer to a stream, an event, a module, a function or a graph.
pub type Handle = usize;

pub struct Context {
    config: Config,
    memory: Memory,
    modules: Table<modules::Module>,
    functions: Table<modules::Function>,
    streams: Table<streams::Stream>,
    events: Table<events::Event>,
    graphs: Table<capture::Graph>,
    executable_graphs: Table<capture::Graph>,
    /// The pieces of work that streams have been given.
    submitted: usize,
    fault: Option<Error>,
    log: Option<File>,
}

impl Context {
    pub fn new(config: Config) -> Result<Self> {
        let open = |path: &std::path::PathBuf| {
            let file = File::options().create(true).append(true).open(path);
            file.map_err(|cause| error!(Unknown, "cannot open {}: {cause}", path.display()))
        };
        let mut streams = Table::new("stream");
        streams.entries.insert(DEFAULT_STREAM, streams::Stream::default());
        Ok(Self {
            log: config.log.as_ref().map(open).transpose()?,
            memory: Memory::new(config.memory),
            modules: Table::new("module"),
            functions: Table::new("function"),
            streams,
            events: Table::new("event"),
            graphs: Table::new("graph"),
            executable_graphs: Table::new("instantiated graph"),
            submitted: 0,
            fault: None,
            config,
        })
    }

    /// After a fault on the device, every call fails with it until the context is destroyed.
    pub fn check_fault(&self) -> Result {
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn log(&mut self, line: impl FnOnce() -> String) -> Result {
        let Some(file) = &mut self.log else { return Ok(()) };
        file.write_all((line() + "\n").as_bytes())
            .map_err(|cause| error!(Unknown, "cannot write the log: {cause}"))
    }
}

/// No handle is given out twice, so a stale one or one of another kind is always noticed.
struct Table<T> {
    kind: &'static str,
    entries: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    fn new(kind: &'static str) -> Self {
        Self { kind, entries: BTreeMap::new() }
    }

    fn add(&mut self, entry: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x100);
        let handle = NEXT.fetch_add(8, Ordering::Relaxed);
        self.entries.insert(handle, entry);
        handle
    }

    fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.entries.get_mut(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    fn remove(&mut self, handle: Handle) -> Result<T> {
        self.entries.remove(&handle).ok_or_else(|| unknown(self.kind, handle))
    }
}

fn unknown(kind: &str, handle: Handle) -> Error {
    error!(InvalidHandle, "{handle:#x} is no live {kind}")
}
