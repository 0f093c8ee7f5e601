//! Runs stock GGUF language models on hand-written kernels, inside a hard memory budget.
//!
//! A [`Session`] is a loaded model. It streams one answer at a time:
//!
//! ```standalone_crate
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/model.rs"));
//! # fn main() -> nibmul::Result<()> {
//! # let _folder = enter_folder_with_model();
//! use std::ops::ControlFlow;
//!
//! use nibmul::{Message, Options, Session};
//!
//! let mut options = Options::default();
//! options.memory = Some(384 << 20);
//! let mut session = Session::open("model.gguf", &options)?;
//!
//! let prompt = session.chat_prompt(&[Message::user("Hello, who are you?")])?;
//! let mut request = session.request();
//! request.max_tokens = Some(20);
//! let answer = session.generate(&prompt, &request, |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! assert!(answer.tokens.len() <= 20);
//! # Ok(())
//! # }
//! ```
//!
//! The budget bounds the whole process, so name your own data in [`Options::reserved`]. One that
//! cannot work is refused before any weight is read, with the smallest that would:
//!
//! ```standalone_crate
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/model.rs"));
//! # fn main() -> nibmul::Result<()> {
//! # let _folder = enter_folder_with_model();
//! use nibmul::{Error, Options, Session};
//!
//! let mut options = Options::default();
//! options.memory = Some(1 << 20);
//! let Err(Error::BudgetTooSmall { minimum, .. }) = Session::open("model.gguf", &options) else {
//!     panic!("no model runs in 1 MiB");
//! };
//! options.memory = Some(minimum);
//! Session::open("model.gguf", &options)?;
//! # Ok(())
//! # }
//! ```
//!
//! To study the model itself, [`Session::logits`] gives its raw output, and [`GgufFile`] reads its
//! tensors for the [`kernels`]. `examples/matvec.rs` times a real matrix on every kernel set.
//!
//! Unoptimised, the kernels take seconds for a token. Build with `--release`, or add this to your
//! `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.nibmul-kernels]
//! opt-level = 3
//! ```
//!
//! # Features
//!
//! All are on by default, and none adds to the API. A library wants `default-features = false`,
//! and perhaps `cuda`.
//!
//! | feature | gives |
//! | --- | --- |
//! | `cuda` | NVIDIA GPUs, through [`Options::device`]. Building needs no toolkit |
//! | `cli` | the `nibmul` command, with its downloads (`hub`) and conversion (`convert`) |
//! | `serve` | `nibmul serve` |
//!
//! The minimum Rust version is
#![doc = concat!(env!("CARGO_PKG_RUST_VERSION"), ".")]
#![warn(missing_docs)]
// Some internals are only for the command or the server. The default build still finds dead code.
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
#[cfg(all(feature = "convert", fuzzing))]
pub mod fuzz;
#[cfg(all(feature = "convert", test, not(fuzzing)))]
mod fuzz;
mod generate;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod program;
#[cfg(feature = "serve")]
mod serve;
mod setting;
mod size;
mod sys;
mod text;
#[cfg(feature = "convert")]
mod transfer;
mod weights;

pub use error::{Error, Result};
pub use generate::{Answer, Options, Request, Sampling, Session, StopReason};
pub use gguf::{GgufFile, Tensor};
/// The kernels themselves, which multiply a [`GgufFile`]'s tensors as they are.
pub use nibmul_kernels as kernels;
pub use text::Message;
pub use weights::CacheStats;
