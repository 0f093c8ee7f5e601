//! Runs stock GGUF language models on hand-written kernels, inside a hard memory budget.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use nibmul::{Message, Options, Session};
//!
//! let mut options = Options::default();
//! options.memory = Some(384 << 20);
//! let mut session = Session::open("model.gguf", &options)?;
//! let prompt = session.chat_prompt(&[Message::user("Hello, who are you?")])?;
//! session.generate(&prompt, &session.request(), |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), nibmul::Error>(())
//! ```

#![warn(missing_docs)]
// Some internals are only for the command or the server. The default build still finds code that nothing uses.
#![cfg_attr(not(feature = "serve"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
mod bench;
// The binary's entry point, and no part of the library's API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "convert")]
mod convert;
mod device;
mod error;
mod generate;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod model;
#[cfg(feature = "serve")]
mod serve;
mod size;
mod sys;
mod text;
mod weights;

pub use error::{Error, Result};
pub use generate::{Answer, Options, Request, Sampling, Session, StopReason};
pub use text::Message;
pub use weights::CacheStats;
