//! From a file to text: planning the memory, loading, and the decode loop.

mod conversation;
mod draft;
mod embed;
mod engine;
mod load;
mod options;
mod plan;
mod rows;
mod sample;
mod score;
mod sequence;
mod session;
mod share;
mod spec;
mod steer;
mod task;
mod transcript;
mod vocabulary;

pub use conversation::{ChatPrompt, Conversation, Prefill};
pub use draft::{DraftCounts, MAX_BATCH as MAX_DRAFT_BATCH};
pub use embed::{Embedder, Pooling};
pub use engine::Engine;
pub use options::{Options, Sharing};
pub use plan::{Account, Card, Plan};
pub use sample::Sampling;
pub use session::{Answer, Request, Session, StopReason};
pub use spec::ModelSpec;
pub use steer::{Constraint, Logprobs, Penalties, Steering};
pub use task::Job;
pub use transcript::Piece;
pub use vocabulary::{BYTES_TO_RENDER, Vocabulary};
