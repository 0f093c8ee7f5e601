//! Text to tokens and back.

mod chat_log;
mod file;
mod habits;
pub mod history;
mod message;
mod quote;
mod reply;
pub mod schema;
mod stream;
mod template;
mod thinking;
mod tokenizer;

pub use chat_log::ChatLog;
pub use file::decode_file;
pub use habits::Habits;
pub use message::Message;
pub use quote::{Author, Quoted, Quoter};
pub use reply::format::{CallFormat, Pairs, Piece, ReasoningFormat, ReplyFormat};
pub use reply::{Call, CallReader, Parts, ReplyParser};
#[cfg(any(test, fuzzing))]
pub use reply::{samples, table};
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use thinking::{Thinking, skip_reasoning};
pub use tokenizer::{Kind as TokenKind, MAX_TOKENS, Specials, Tokenizer};
