//! From a file to text: planning the memory, loading, and the decode loop.

mod blueprint;
mod draft;
mod engine;
mod fit;
#[cfg(feature = "cuda")]
mod gpu_plan;
mod options;
mod plan;
mod rows;
mod runner;
mod sample;
mod sequence;
mod session;
mod steer;
mod task;
mod transcript;
mod vocabulary;

pub use blueprint::Blueprint;
pub use draft::MAX_BATCH as MAX_GUESSED;
pub use engine::Engine;
pub use options::{Options, Sharing};
pub use plan::{Card, Plan};
pub use runner::Runner;
pub use sample::Sampling;
pub use session::{Answer, Request, Session, StopReason};
pub use steer::{Constraint, Odds, Penalties, Steering};
pub use task::Job;
pub use transcript::Piece;
pub use vocabulary::Vocabulary;
