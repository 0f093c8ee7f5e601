//! Values as Python's `str` and `json.dumps` write them.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};
use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

use super::invalid;
use crate::text::quote::MARK;

/// Python's `str(value)`.
pub fn python(value: &Value) -> Result<String, Error> {
    if matches!(value.kind(), ValueKind::String | ValueKind::Undefined) {
        return Ok(value.to_string());
    }
    let syntax = Syntax::Python;
    Printer { syntax, indent: None, comma: ", ", colon: ": ", sort_keys: false }.print(value)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Python,
    Json { ascii_only: bool },
}

pub struct Printer<'a> {
    pub syntax: Syntax,
    pub indent: Option<&'a str>,
    pub comma: &'a str,
    pub colon: &'a str,
    pub sort_keys: bool,
}

impl Printer<'_> {
    pub fn print(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0).map(|()| text)
    }

    fn write(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match (value.kind(), self.syntax) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => {
                self.write_container(text, value, depth)?;
            }
            (ValueKind::String, Syntax::Python) => write_python_string(text, &value.to_string()),
            (ValueKind::String, Syntax::Json { ascii_only }) => {
                write_json_string(text, &value.to_string(), ascii_only);
            }
            (ValueKind::Number, _) if !value.is_integer() => {
                *text += &float(f64::try_from(value.clone())?);
            }
            (ValueKind::Undefined, Syntax::Python) => *text += "Undefined",
            (ValueKind::Number, _) | (_, Syntax::Python) => *text += &value.to_string(),
            (ValueKind::None, _) => *text += "null",
            (ValueKind::Bool, _) => *text += if value.is_true() { "true" } else { "false" },
            (kind, _) => {
                return Err(invalid(format!("tojson cannot write a value that is {kind}")));
            }
        }
        Ok(())
    }

    fn write_container(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        // Indentation multiplies the size of what is printed.
        const MAX_INDENT_BYTES: usize = 256;
        if self.indent.is_some_and(|indent| indent.len() * depth > MAX_INDENT_BYTES) {
            return Err(invalid("tojson cannot indent a value this deep"));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *text += if index > 0 { self.comma } else { "" };
            self.break_line(text, depth + 1);
            if is_map {
                self.write(text, &self.key(item)?, depth)?;
                *text += self.colon;
                self.write(text, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(text, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(text, depth);
        }
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    /// JSON's keys are always strings.
    fn key(&self, key: &Value) -> Result<Value, Error> {
        let stays = self.syntax == Syntax::Python || key.as_str().is_some();
        if stays { Ok(key.clone()) } else { self.print(key).map(Value::from) }
    }

    fn break_line(&self, text: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            text.push('\n');
            text.extend(std::iter::repeat_n(indent, depth));
        }
    }
}

/// Rust and Python choose the same digits and notation, but Python signs and pads the exponent.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None => text,
    }
}

fn write_json_string(text: &mut String, string: &str, ascii_only: bool) {
    for character in serde_json::Value::from(string).to_string().chars() {
        if ascii_only && character > '~' && character != MARK {
            let units = &mut [0; 2];
            text.extend(character.encode_utf16(units).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            text.push(character);
        }
    }
}

fn write_python_string(text: &mut String, string: &str) {
    use GeneralCategoryGroup::{Other, Separator};
    let quote = if string.contains('\'') && !string.contains('"') { '"' } else { '\'' };
    text.push(quote);
    for character in string.chars() {
        let is_printable = !matches!(character.general_category_group(), Other | Separator);
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => text.extend(character.escape_default()),
            _ if character == quote => text.extend(['\\', quote]),
            _ if is_printable || matches!(character, ' ' | MARK) => text.push(character),
            (_, code @ ..=0xFF) => *text += &format!("\\x{code:02x}"),
            (_, code @ ..=0xFFFF) => *text += &format!("\\u{code:04x}"),
            (_, code) => *text += &format!("\\U{code:08x}"),
        }
    }
    text.push(quote);
}
