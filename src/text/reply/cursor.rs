//! Reading from text whose end may not have arrived.
//!
//! No step decides on a text in a way that more text could change. That is why a reply parses the
//! same however it is cut into tokens.

use serde::de::DeserializeOwned;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    /// Only more text can tell.
    Unfinished,
    Mismatch,
}

pub type Read<T> = Result<T, Miss>;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether no more text will come.
    pub is_last: bool,
}

impl<'a> Cursor<'a> {
    fn ran_out(&self) -> Miss {
        if self.is_last { Miss::Mismatch } else { Miss::Unfinished }
    }

    /// Runs `read`. On a mismatch, gives `None` and stays in place.
    pub fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<Option<T>> {
        let mut ahead = *self;
        match read(&mut ahead) {
            Ok(value) => {
                *self = ahead;
                Ok(Some(value))
            }
            Err(Miss::Mismatch) => Ok(None),
            Err(Miss::Unfinished) => Err(Miss::Unfinished),
        }
    }

    pub fn exactly(&mut self, text: &str) -> Read<()> {
        match self.rest.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if text.starts_with(self.rest) => return Err(self.ran_out()),
            None => return Err(Miss::Mismatch),
        }
        Ok(())
    }

    /// Passes the words of `tag`, and any white space before each.
    pub fn tag(&mut self, tag: &str) -> Read<()> {
        tag.split_ascii_whitespace().try_for_each(|word| {
            self.rest = self.rest.trim_start();
            self.exactly(word)
        })
    }

    /// Passes `tag` if it comes next.
    pub fn eat(&mut self, tag: &str) -> Read<bool> {
        Ok(self.attempt(|cursor| cursor.tag(tag))?.is_some())
    }

    /// Whether `tag` comes next.
    pub fn sees(mut self, tag: &str) -> Read<bool> {
        self.eat(tag)
    }

    /// Whether only white space is left.
    pub fn is_at_end(&self) -> Read<bool> {
        match self.rest.trim_start() {
            "" if !self.is_last => Err(Miss::Unfinished),
            rest => Ok(rest.is_empty()),
        }
    }

    /// Passes `tag` if only white space comes after it.
    pub fn ends_with(&mut self, tag: &str) -> Read<bool> {
        let last = |cursor: &mut Self| {
            cursor.tag(tag)?;
            if cursor.is_at_end()? { Ok(()) } else { Err(Miss::Mismatch) }
        };
        Ok(self.attempt(last)?.is_some())
    }

    /// The text before `end`, which is passed too.
    pub fn through(&mut self, end: &str) -> Read<&'a str> {
        let text;
        (text, self.rest) = self.rest.split_once(end).ok_or(self.ran_out())?;
        Ok(text)
    }

    /// The text before a line break or one of `ends`, trimmed. It cannot be empty.
    pub fn word(&mut self, ends: &str) -> Read<&'a str> {
        let start = self.rest.trim_start();
        let len = start.find(|c| c == '\n' || ends.contains(c)).ok_or(self.ran_out())?;
        let word;
        (word, self.rest) = start.split_at(len);
        if word.is_empty() { Err(Miss::Mismatch) } else { Ok(word.trim_end()) }
    }

    /// A JSON object or string, which `first` begins.
    pub fn json<T: DeserializeOwned>(&mut self, first: &str) -> Read<T> {
        self.rest = self.rest.trim_start();
        { *self }.exactly(first)?;
        let (text, len) = escape_line_breaks(self.rest);
        match (serde_json::from_str(&text), len) {
            (Ok(value), Some(len)) => {
                self.rest = &self.rest[len..];
                Ok(value)
            }
            (Err(error), None) if error.is_eof() => Err(self.ran_out()),
            _ => Err(Miss::Mismatch),
        }
    }
}

/// The JSON object or string that begins `text`, and its length there if it ends. A model that
/// writes a file may leave line breaks and tabs in a string as they are, so those are escaped.
fn escape_line_breaks(text: &str) -> (String, Option<usize>) {
    let (mut escaped, mut copied) = (String::new(), 0);
    let (mut depth, mut in_string, mut follows_backslash) = (0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if follows_backslash => follows_backslash = false,
            b'\\' => follows_backslash = true,
            b'"' => in_string = !in_string,
            b'\n' | b'\r' | b'\t' if in_string => {
                escaped += &text[copied..at];
                escaped.extend(char::from(byte).escape_default());
                copied = at + 1;
            }
            b'{' if !in_string => depth += 1,
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 && !in_string {
            return (escaped + &text[copied..=at], Some(at + 1));
        }
    }
    (escaped + &text[copied..], None)
}
