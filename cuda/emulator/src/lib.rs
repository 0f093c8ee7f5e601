//! A stand-in for `libcuda` that interprets PTX and refuses what a real GPU would punish.
//!
//! Imports point one way: `api` (the C functions) → `driver` (streams, graphs and limits) →
//! `isa` (what each instruction means) → `machine` (warps and memory) and `ptx` (the syntax).

pub mod api;
mod config;
pub mod driver;
mod error;
mod isa;
mod machine;
mod ptx;

pub use config::Config;
pub use error::{Error, Result, Status};
pub use machine::Shape;
