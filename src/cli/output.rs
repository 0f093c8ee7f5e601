//! Writing to the terminal. Unlike `println!`, nothing here panics on a closed pipe.

use std::io::{self, IsTerminal, Write};

use crate::error::{Error, Result};

fn stdout_error(cause: io::Error) -> Error {
    Error::Io { action: "write to stdout".into(), cause }
}

/// Writes to stdout at once.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()).map_err(stdout_error)
}

/// Writes a model's text: as it is to a pipe or a file, and so that it cannot drive a terminal.
pub fn print_answer(text: &str) -> Result<()> {
    if io::stdout().is_terminal() {
        return print(text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), ""));
    }
    print(text)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer(&mut stdout, value).map_err(|error| stdout_error(error.into()))?;
    writeln!(stdout).and_then(|()| stdout.flush()).map_err(stdout_error)
}

/// Writes a line to stderr.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Escapes control characters but for line ends, because text from a model file could otherwise
/// drive the terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.into() }
    };
    text.chars().map(escape).collect()
}
