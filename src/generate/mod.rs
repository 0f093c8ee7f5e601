//! From a file to text: planning the memory, loading, and the decode loop.

mod blueprint;
mod draft;
mod options;
mod plan;
mod runner;
mod sample;
mod session;
mod transcript;
mod vocabulary;

pub use blueprint::Blueprint;
pub use options::Options;
pub use plan::Plan;
pub use runner::Runner;
pub use sample::Sampling;
pub use session::{Answer, Request, Session, StopReason};
