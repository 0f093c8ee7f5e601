//! Runs stock GGUF language models on hand-written kernels, inside a hard memory budget.

#[cfg(feature = "convert")]
mod convert;

mod error;
mod gguf;

#[cfg(feature = "hub")]
mod hub;

mod size;
mod sys;
mod text;

pub use error::{Error, Result};
