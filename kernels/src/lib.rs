//! Arithmetic on slices for GGUF language models.

mod format;

pub use format::Format;
