//! Text to tokens and back.

pub mod calls;
mod file;
mod message;
mod reply;
mod stream;
mod template;
mod tokenizer;

pub use file::decode_file;
pub use message::Message;
pub use reply::{END_THINK, MARKUP, Parts, ReplyParser, THINK, opens_reasoning};
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use tokenizer::{Kind as TokenKind, MAX_TOKENS, Tokenizer};
