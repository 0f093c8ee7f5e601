//! What a line of the user's asks for.

use crate::error::excerpt;

pub const HELP: &str = r#"/save FILE     save the conversation; without FILE, where it was last saved or loaded
/load FILE     go on with a saved conversation
/retry         answer the last message again
/system TEXT   set the system message; alone, show it; with "", remove it
/clear         start over, with the same system message
/help          show this
/bye           leave, as do /exit and Ctrl-D
Ctrl-C stops an answer. A line that ends in \ goes on in the next.
A line that begins with a space is left out of the history."#;

pub enum Command<'a> {
    Nothing,
    Say(&'a str),
    Save(&'a str),
    Load(&'a str),
    Retry,
    SetSystem(&'a str),
    ShowSystem,
    Clear,
    Help,
    Bye,
    /// It looks like a command, and is none.
    Mistake(String),
}

impl<'a> Command<'a> {
    pub fn parse(text: &'a str) -> Self {
        let line = text.trim();
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let rest = rest.trim_start();
        // A path, or a comment in some code, is a message.
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "-_?".contains(c));
        let looks_like_command = text.starts_with('/') && is_name(&word[1..]);
        match (word, rest) {
            ("", _) => Self::Nothing,
            ("/retry", "") => Self::Retry,
            ("/clear", "") => Self::Clear,
            ("/help" | "/?", "") => Self::Help,
            ("/bye" | "/exit", "") => Self::Bye,
            _ if !looks_like_command => Self::Say(text),
            ("/save", name) => Self::Save(unquoted(name)),
            ("/load", name) => Self::Load(unquoted(name)),
            ("/system", "") => Self::ShowSystem,
            ("/system", text) => Self::SetSystem(unquoted(text)),
            ("/retry" | "/clear" | "/help" | "/?" | "/bye" | "/exit", _) => {
                Self::Mistake(format!("{word} takes nothing after it"))
            }
            _ => Self::Mistake(format!(
                "there is no command {}: see /help, or begin with a space to send the line",
                excerpt(word)
            )),
        }
    }
}

/// Terminals quote the path of a file that is dropped on them.
fn unquoted(text: &str) -> &str {
    let within = |quote: char| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
    };
    within('"').or(within('\'')).unwrap_or(text)
}
