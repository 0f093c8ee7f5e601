//! Text to tokens and back.

mod file;
pub mod history;
mod message;
mod reply;
mod stream;
mod template;
mod thinking;
mod tokenizer;

pub use file::decode_file;
pub use message::Message;
pub use reply::format::{CallFormat, Pairs, Piece, ReasoningFormat, ReplyFormat};
pub use reply::{CallReader, Parts, ReplyParser, is_bare};
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use thinking::{Thinking, skip_reasoning};
pub use tokenizer::{Kind as TokenKind, MAX_TOKENS, Tokenizer};
