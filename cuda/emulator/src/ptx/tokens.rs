//! Splits PTX into words and punctuation, and reads literals.

use super::{Operand, Type};
use crate::Result;
use crate::error::{ensure, error};

/// A cursor that looks one token ahead. The token at the end of the text is empty.
pub struct Tokens<'a> {
    rest: &'a str,
    current: &'a str,
    line: u32,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Self { rest: text, current: "", line: 1 };
        tokens.take();
        tokens
    }

    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn peek(&self) -> &'a str {
        self.current
    }

    pub fn take(&mut self) -> &'a str {
        self.skip_blanks();
        let (token, rest) = self.rest.split_at(token_length(self.rest));
        self.rest = rest;
        std::mem::replace(&mut self.current, token)
    }

    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.current == token;
        if found {
            self.take();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result {
        ensure!(self.accept(token), InvalidPtx, "expected `{token}`, found `{}`", self.current);
        Ok(())
    }

    /// Takes the next token if it is a dot and a word that `named` knows.
    pub fn directive<T>(&mut self, named: impl Fn(&str) -> Option<T>) -> Option<T> {
        let value = named(self.current.strip_prefix('.')?)?;
        self.take();
        Some(value)
    }

    pub fn data_type(&mut self) -> Result<Type> {
        self.directive(Type::named)
            .ok_or_else(|| error!(InvalidPtx, "unknown type `{}`", self.current))
    }

    pub fn name(&mut self) -> Result<&'a str> {
        let is_name = self.current.starts_with(|c: char| c.is_alphabetic() || "_$%".contains(c));
        ensure!(is_name, InvalidPtx, "expected a name, found `{}`", self.current);
        Ok(self.take())
    }

    /// Items with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn literal(&mut self) -> Result<Operand<'a>> {
        let negative = self.accept("-");
        let sign = u64::from(negative);
        let literal = match parse_literal(self.current) {
            Some(Operand::Integer(value)) if negative => Operand::Integer(value.wrapping_neg()),
            Some(Operand::Single(bits)) => Operand::Single(bits ^ (sign as u32) << 31),
            Some(Operand::Double(bits)) => Operand::Double(bits ^ sign << 63),
            Some(literal) => literal,
            None => return Err(error!(InvalidPtx, "expected a number, found `{}`", self.current)),
        };
        self.take();
        Ok(literal)
    }

    pub fn integer(&mut self) -> Result<u64> {
        match self.literal()? {
            Operand::Integer(value) => Ok(value),
            _ => Err(error!(InvalidPtx, "expected an integer")),
        }
    }

    pub fn count(&mut self) -> Result<u32> {
        let value = self.integer()?;
        u32::try_from(value).map_err(|_| error!(InvalidPtx, "{value} is too large"))
    }

    /// For the debugging directives, which end with their line.
    pub fn skip_line(&mut self) {
        let line = self.line;
        while self.line == line && !self.take().is_empty() {}
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |end| end + 2),
                [blank, ..] if blank.is_ascii_whitespace() => 1,
                _ => return,
            };
            self.line += self.rest.bytes().take(length).filter(|&c| c == b'\n').count() as u32;
            self.rest = &self.rest[length..];
        }
    }
}

fn token_length(text: &str) -> usize {
    let in_word = |c: u8| c.is_ascii_alphanumeric() || matches!(c, b'_' | b'$' | b'%');
    let bytes = text.as_bytes();
    match bytes {
        [] => 0,
        [b'"', ..] => text[1..].find('"').map_or(text.len(), |end| end + 2),
        // A directive ends at the next dot, since `.reg.b32` is two of them.
        [b'.', rest @ ..] => 1 + rest.iter().take_while(|&&c| in_word(c)).count(),
        [first, ..] if in_word(*first) => {
            let mut end = 1;
            loop {
                match bytes[end..] {
                    [b':', b':', ..] => end += 2,
                    [c, ..] if in_word(c) || c == b'.' => end += 1,
                    _ => return end,
                }
            }
        }
        _ => text.chars().next().map_or(0, char::len_utf8),
    }
}

fn parse_literal(text: &str) -> Option<Operand<'static>> {
    let integer = |digits: &str, radix| {
        u64::from_str_radix(digits.trim_end_matches('U'), radix).ok().map(Operand::Integer)
    };
    match text.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&text[2..], 16).ok().map(Operand::Single),
        [b'0', b'd' | b'D', ..] => u64::from_str_radix(&text[2..], 16).ok().map(Operand::Double),
        [b'0', b'x' | b'X', ..] => integer(&text[2..], 16),
        [b'0', b'b' | b'B', ..] => integer(&text[2..], 2),
        _ if text.contains('.') => text.parse().ok().map(|x: f64| Operand::Double(x.to_bits())),
        [b'0', ..] => integer(text, 8),
        _ => integer(text, 10),
    }
}
