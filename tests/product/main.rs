//! The command and the library, as a user meets them, on small models written here.

mod bad_input;
mod bench;
mod budget;
mod chat;
#[cfg(unix)]
mod faults;
mod formats;
mod generation;
mod gguf;
#[cfg(feature = "cuda")]
mod gpu;
mod help;
mod library;
mod logits;
mod models;
mod program;
#[cfg(feature = "serve")]
mod serve;
