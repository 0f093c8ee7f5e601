//! The user's messages: from an editor with a lasting history, or from a pipe.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;
use std::{env, fs};

use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::cli::input::too_long;
use crate::cli::output::{note, warn};
use crate::error::{Error, Result, fail};
use crate::text::decode_file;

/// These two keep the history within the memory that every plan has for the program.
const HISTORY_ENTRIES: usize = 250;
const LONGEST_ENTRY: usize = 2048;

pub struct Lines {
    /// `None` if stdin is not a terminal.
    editor: Option<DefaultEditor>,
    history_file: Option<PathBuf>,
    /// The most bytes of a message, under a budget.
    longest: Option<u64>,
}

enum Line {
    Text(String),
    /// It did not fit, and was passed over. It may have ended in a backslash.
    TooLong {
        goes_on: bool,
    },
    Interrupted,
    End,
}

fn history_file() -> Option<PathBuf> {
    let is_named = |path: &PathBuf| !path.as_os_str().is_empty();
    if let Some(path) = env::var_os("NIBMUL_HISTORY") {
        return Some(path.into()).filter(is_named);
    }
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(is_named);
    Some(state.or(env::home_dir().map(|home| home.join(".local/state")))?.join("nibmul/history"))
}

impl Lines {
    pub fn new(longest: Option<u64>) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self { editor: None, history_file: None, longest });
        }
        let config = Config::builder().history_ignore_space(true).max_history_size(HISTORY_ENTRIES);
        let editor = config.and_then(|config| DefaultEditor::with_config(config.build()));
        let mut editor = editor.map_err(input_error)?;
        // The editor makes its file private, which for /dev/null would break the whole system.
        let is_special = |path: &PathBuf| path.metadata().is_ok_and(|stat| !stat.is_file());
        let mut history_file = history_file().filter(|path| !is_special(path));
        if let Some(path) = history_file.as_ref().filter(|path| path.exists())
            && let Err(error) = editor.load_history(path)
        {
            warn(&format!("cannot read the history in {}: {error}", path.display()));
            history_file = None;
        }
        Ok(Self { editor: Some(editor), history_file, longest })
    }

    pub fn is_terminal(&self) -> bool {
        self.editor.is_some()
    }

    /// The next message, or `None` when the input ends. One that is too long is refused here.
    pub fn next(&mut self) -> Result<Option<String>> {
        let most = self.longest.unwrap_or(crate::cli::input::LONGEST_TEXT);
        let (mut text, mut fits) = (String::new(), true);
        loop {
            let room = most.saturating_sub(text.len() as u64);
            let goes_on = match self.line(if text.is_empty() { "> " } else { ". " }, room)? {
                Line::Text(line) => {
                    text += line.strip_suffix('\\').unwrap_or(&line);
                    line.ends_with('\\')
                }
                Line::TooLong { goes_on } => {
                    fits = false;
                    goes_on
                }
                Line::Interrupted => return Ok(Some(String::new())),
                Line::End if text.is_empty() && fits => return Ok(None),
                Line::End => false,
            };
            if !goes_on {
                break;
            }
            if fits {
                text.push('\n');
            }
        }
        if !fits {
            note(&format!("error: {}", too_long("the message", self.longest)));
            return Ok(Some(String::new()));
        }
        self.remember(&text);
        Ok(Some(text))
    }

    fn line(&mut self, prompt: &str, room: u64) -> Result<Line> {
        let Some(editor) = &mut self.editor else { return piped_line(room) };
        match editor.readline(prompt) {
            Ok(line) if line.len() as u64 > room => {
                Ok(Line::TooLong { goes_on: line.ends_with('\\') })
            }
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                note("error: the terminal sent bytes that are not UTF-8, so the line is dropped");
                Ok(Line::Interrupted)
            }
            Err(error) => Err(input_error(error)),
        }
    }

    /// The file grows with each message, so that a chat which is killed loses none.
    fn remember(&mut self, text: &str) {
        let Some(editor) = self.editor.as_mut().filter(|_| text.len() <= LONGEST_ENTRY) else {
            return;
        };
        let is_new = editor.add_history_entry(text).unwrap_or(false);
        let Some(path) = self.history_file.as_ref().filter(|_| is_new) else { return };
        let made = path.parent().map_or(Ok(()), fs::create_dir_all).map_err(ReadlineError::from);
        if let Err(error) = made.and_then(|()| editor.append_history(path)) {
            warn(&format!("cannot keep the history in {}: {error}", path.display()));
            self.history_file = None;
        }
    }
}

/// Holds little more than `room` bytes, however long the line is.
fn piped_line(room: u64) -> Result<Line> {
    const PIECE: u64 = 8 << 10;
    let (mut stdin, mut bytes, mut fits) = (io::stdin().lock(), Vec::new(), true);
    loop {
        let read = stdin.by_ref().take(PIECE).read_until(b'\n', &mut bytes);
        if read.map_err(Error::io("read", "stdin".as_ref()))? == 0 || bytes.ends_with(b"\n") {
            break;
        }
        if bytes.len() as u64 > room + 2 {
            // Only the end still matters, for its backslash.
            bytes.drain(..bytes.len() - 2);
            fits = false;
        }
    }
    if bytes.is_empty() {
        return Ok(Line::End);
    }
    if bytes.pop_if(|last| *last == b'\n').is_some() {
        bytes.pop_if(|last| *last == b'\r');
    }
    if !fits || bytes.len() as u64 > room {
        return Ok(Line::TooLong { goes_on: bytes.ends_with(b"\\") });
    }
    // A file of UTF-16 cannot be cut into lines at single bytes.
    if matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) {
        fail!(InvalidInput, "stdin: the text is UTF-16: save it as UTF-8");
    }
    decode_file(bytes).map(Line::Text).or_else(|problem| fail!(InvalidInput, "stdin: {problem}"))
}

fn input_error(error: ReadlineError) -> Error {
    Error::Io { action: "read a line".into(), cause: io::Error::other(error) }
}
