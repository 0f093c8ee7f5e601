//! Streams an answer inside a memory budget:
//!
//! ```sh
//! cargo run --release --example generate -- MODEL.gguf "Hello, who are you?"
//! ```

use std::io::Write;
use std::ops::ControlFlow;

use nibmul::{Message, Options, Session};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(path), Some(question)) = (arguments.next(), arguments.next()) else {
        return Err("usage: generate MODEL.gguf PROMPT [KERNELS]".into());
    };
    let mut options = Options::default();
    options.memory = Some(384 << 20);
    options.context = Some(1024);
    options.kernels = arguments.next();
    let mut session = Session::open(path, &options)?;
    session.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));

    let prompt = session.chat_prompt(&[Message::user(question)])?;
    let mut request = session.request();
    request.max_tokens = Some(256);
    let mut stdout = std::io::stdout();
    let answer = session.generate(&prompt, &request, |text| {
        match write!(stdout, "{text}").and(stdout.flush()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    })?;
    eprintln!("\n{} tokens in {:.1?}", answer.tokens.len(), answer.decode_time);
    Ok(())
}
