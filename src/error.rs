//! The one error type.

use std::io;
use std::path::Path;

use crate::setting::Setting;
use crate::size::Size;

/// A result whose error is nibmul's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. The message names the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read model.gguf`.
        action: String,
        /// The system's answer.
        cause: io::Error,
    },
    /// The model's files are damaged, or are not a model.
    #[error("{0}")]
    InvalidModel(String),
    /// The model or the machine needs something that nibmul does not implement.
    #[error("{0}")]
    Unsupported(String),
    /// A setting, prompt or token is out of range.
    #[error("{0}")]
    InvalidInput(String),
    /// The chat template is missing or failed.
    #[error("{0}")]
    Template(String),
    /// A model could not be found or downloaded.
    #[error("{0}")]
    Hub(String),
    /// The GPU is missing, is too small, or failed.
    #[error("{0}")]
    Gpu(String),
    /// The work cannot be done within the memory budget.
    #[error(
        "a memory budget of {} is too small to {task}: the minimum is {}",
        Size(*budget),
        Setting::MemoryOf(*minimum)
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// What the memory was for, such as `convert this model`.
        task: String,
        /// The budget in bytes.
        budget: u64,
        /// The smallest budget that works, in bytes.
        minimum: u64,
    },
    /// The tokens do not fit in the context.
    #[error(
        "the prompt has {tokens} tokens but the context holds {context}: shorten it or raise {}",
        Setting::Context
    )]
    #[non_exhaustive]
    ContextExceeded {
        /// The tokens given.
        tokens: usize,
        /// The context's length.
        context: usize,
    },
}

impl Error {
    /// For `map_err`: wraps the failure of `verb` on `path`.
    pub(crate) fn io<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |cause| Self::Io { action: format!("{verb} {}", path.display()), cause }
    }

    /// For `map_err`: wraps the failure to start a thread.
    pub(crate) fn thread(cause: io::Error) -> Self {
        Self::Io { action: "start a thread".into(), cause }
    }
}

/// Text that may come from a file, made short and put on one line for a message.
pub(crate) fn excerpt(text: impl std::fmt::Display) -> String {
    const HEAD: usize = 400;
    const TAIL: usize = 100;
    let mut text = text.to_string();
    if text.len() > HEAD + TAIL {
        let cut = text.floor_char_boundary(HEAD)..text.ceil_char_boundary(text.len() - TAIL);
        text.replace_range(cut, "…");
    }
    escape_controls(&text, &[])
}

/// Spells out every control character but those to `keep`.
pub(crate) fn escape_controls(text: &str, keep: &[char]) -> String {
    let escape = |c: char| {
        if c.is_control() && !keep.contains(&c) { c.escape_default().to_string() } else { c.into() }
    };
    text.chars().map(escape).collect()
}

/// Returns the named kind of [`Error`], with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::$kind(format!($($message)*)))
    };
}
pub(crate) use fail;
