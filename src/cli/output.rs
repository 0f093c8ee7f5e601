//! Writing to the terminal. Unlike `println!`, nothing here panics on a closed pipe.

use std::io::{self, IsTerminal, Write};

use crate::error::{Error, Result, escape_controls};

fn stdout_error(cause: io::Error) -> Error {
    Error::Io { action: "write to stdout".into(), cause }
}

/// Writes to stdout at once.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()).map_err(stdout_error)
}

/// Writes a model's answer. A terminal gets it escaped, and a pipe as it is.
pub fn print_answer(text: &str) -> Result<()> {
    if io::stdout().is_terminal() { print(printable(&text.replace('\r', ""))) } else { print(text) }
}

/// Compact JSON that also escapes the control characters from U+007F on.
struct NoControls;

impl serde_json::ser::Formatter for NoControls {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.chars().try_for_each(|c| match c.is_control() {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let mut serializer = serde_json::Serializer::with_formatter(&mut stdout, NoControls);
    value.serialize(&mut serializer).map_err(|error| stdout_error(error.into()))?;
    writeln!(stdout).and_then(|()| stdout.flush()).map_err(stdout_error)
}

/// Writes a line to stderr.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

pub fn warn(text: &str) {
    note(&format!("warning: {text}"));
}

/// Escapes control characters but for line ends and tabs, because text from a model file
/// could otherwise drive the terminal.
pub fn printable(text: &str) -> String {
    escape_controls(text, &['\n', '\t'])
}
