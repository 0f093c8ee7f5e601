//! The command and the library, as a user meets them, on small models written here.

mod bad_input;
mod bench;
mod budget;
mod chat;
mod chat_commands;
mod drafts;
#[cfg(unix)]
mod faults;
mod formats;
mod generation;
mod gguf;
#[cfg(feature = "cuda")]
mod gpu;
mod help;
mod inspect;
mod kv_cache;
mod library;
mod logits;
#[allow(dead_code)]
#[path = "../../src/hub/tests/mock.rs"]
mod mock;
mod models;
mod mtp_blocks;
mod odd_keys;
mod ollama;
mod program;
mod remote;
mod reuse;
mod run_input;
mod scene;
#[cfg(feature = "serve")]
mod serve;
mod stores;
mod tiers;
mod warnings;
