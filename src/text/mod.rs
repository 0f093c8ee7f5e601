//! Text to tokens and back.

mod file;
mod message;
mod stream;
mod template;
mod tokenizer;

pub use file::decode_file;
pub use message::Message;
pub use stream::TextStream;
pub use template::{ChatOptions, ChatTemplate};
pub use tokenizer::Tokenizer;
