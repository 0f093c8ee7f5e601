//! How a message names a setting that the reader could change.
//!
//! The library speaks of its own [`Options`](crate::Options). The command has flags for the same
//! things, and installs its own spelling when it starts.

use std::fmt;
use std::sync::OnceLock;

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Memory,
    /// A budget of at least this many bytes, on the host or on the GPU.
    MemoryOf(u64),
    GpuMemoryOf(u64),
    Context,
    ContextOf(usize),
    /// The choice of one device or the other.
    Cpu,
    Cuda,
    /// The way to run a prompt without the chat template.
    RawPrompt,
    /// The way to give a model a chat template.
    ChatTemplate,
}

static SPELLING: OnceLock<fn(Setting) -> String> = OnceLock::new();

impl Setting {
    /// Changes how every setting is spelled, for the rest of the process.
    pub fn spell_with(spelling: fn(Self) -> String) {
        SPELLING.get_or_init(|| spelling);
    }

    fn in_the_library(self) -> String {
        match self {
            Self::Memory => "`Options::memory`".into(),
            Self::MemoryOf(bytes) => format!("an `Options::memory` of {bytes} bytes"),
            Self::GpuMemoryOf(bytes) => format!("an `Options::gpu_memory` of {bytes} bytes"),
            Self::Context => "`Options::context`".into(),
            Self::ContextOf(tokens) => format!("an `Options::context` of {tokens}"),
            Self::Cpu => "the `Options::device` \"cpu\"".into(),
            Self::Cuda => "the `Options::device` \"cuda\"".into(),
            Self::RawPrompt => "`Session::raw_prompt`".into(),
            Self::ChatTemplate => "the key `tokenizer.chat_template`".into(),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .write_str(&SPELLING.get().map_or_else(|| self.in_the_library(), |spell| spell(*self)))
    }
}
