//! Reading tool calls, piece by piece as their format describes them.

use serde_json::{Value, json};

use super::arguments::{self, Arguments, is_bare};
use super::cursor::{Cursor, Miss, Read};
use super::format::{CallFormat, Piece};

/// In every format, one of these or a line break follows a function's name.
const NAME_ENDS: &str = "<>[{\"";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Arguments,
    /// The model's own, if it expects to see that again beside the result.
    pub id: Option<String>,
}

impl Call {
    pub fn json(&self) -> Value {
        json!({"name": self.name, "arguments": self.arguments})
    }
}

#[derive(Debug)]
pub struct CallReader {
    format: &'static CallFormat,
    /// Each function, and its parameters whose values stay strings, whatever they look like.
    functions: Vec<(String, Vec<String>)>,
}

impl CallReader {
    /// `functions` have a `name` and may have `parameters`.
    pub fn new<'a>(
        format: &'static CallFormat,
        functions: impl Iterator<Item = &'a Value>,
    ) -> Self {
        let bare = |function: &Value| {
            let parameters = function["parameters"]["properties"].as_object().into_iter().flatten();
            let names =
                parameters.filter(|(_, schema)| is_bare(schema)).map(|(name, _)| name.clone());
            (function["name"].as_str().unwrap_or_default().to_owned(), names.collect())
        };
        Self { format, functions: functions.map(bare).collect() }
    }

    pub fn heap_bytes(&self) -> usize {
        let names = self.functions.iter().flat_map(|(name, keys)| keys.iter().chain([name]));
        names.map(|name| name.len() + 80).sum()
    }

    /// The call, or the list of them, at `cursor`. `is_first` is whether no content came before.
    pub(super) fn read(&self, cursor: &mut Cursor<'_>, is_first: bool) -> Read<Vec<Call>> {
        let CallFormat { section, opens, spellings, .. } = self.format;
        cursor.eat(section[0])?;
        for open in opens.iter().filter(|open| is_first || !open.is_empty()) {
            if !cursor.sees(open)? {
                continue;
            }
            for pieces in *spellings {
                let read = cursor.attempt(|cursor| {
                    cursor.tag(open)?;
                    let calls = self.read_pieces(cursor, pieces)?;
                    // With no tag, only its name tells a call from an answer in JSON.
                    let is_known = |call: &Call| self.bare_keys(&call.name).is_some();
                    let is_call = !open.is_empty() || calls.iter().all(is_known);
                    if is_call && !calls.is_empty() { Ok(calls) } else { Err(Miss::Mismatch) }
                });
                if let Some(calls) = read? {
                    cursor.eat(section[1])?;
                    return Ok(calls);
                }
            }
        }
        Err(Miss::Mismatch)
    }

    fn bare_keys(&self, function: &str) -> Option<&[String]> {
        self.functions.iter().find(|(name, _)| name == function).map(|(_, keys)| &keys[..])
    }

    fn read_pieces(&self, cursor: &mut Cursor<'_>, pieces: &[Piece]) -> Read<Vec<Call>> {
        let (mut call, mut listed) = (Call::default(), None);
        for piece in pieces {
            match piece {
                Piece::Tag(tag) => cursor.tag(tag)?,
                Piece::Optional(tag) | Piece::Tolerated(tag) => _ = cursor.eat(tag)?,
                Piece::Name => call.name = cursor.word(NAME_ENDS)?.into(),
                Piece::NumberedName(prefix) => {
                    let id = cursor.word(NAME_ENDS)?;
                    let numbered = id.rsplit_once(':');
                    let name = numbered.map_or(id, |(name, _)| name);
                    call.name = name.strip_prefix(prefix).unwrap_or(name).into();
                    call.id = numbered.map(|_| id.into());
                }
                Piece::Id => _ = cursor.word(NAME_ENDS)?,
                Piece::Json => call.arguments = arguments::json(cursor)?,
                Piece::Notation(quote) => call.arguments = arguments::notation(cursor, quote)?,
                Piece::Parameters(pairs) => {
                    let bare_keys = self.bare_keys(&call.name).unwrap_or_default();
                    call.arguments = arguments::pairs(cursor, pairs, bare_keys)?;
                }
                Piece::Object(key) => listed = Some(read_objects(cursor, key)?),
                Piece::List => listed = Some(read_objects(cursor, "arguments")?),
            }
        }
        Ok(listed.unwrap_or_else(|| vec![call]))
    }
}

/// One object, or a list of them, with the arguments under `key`.
fn read_objects(cursor: &mut Cursor<'_>, key: &str) -> Read<Vec<Call>> {
    let object =
        |cursor: &mut Cursor<'_>| call_of(arguments::json(cursor)?, key).ok_or(Miss::Mismatch);
    if cursor.eat("[")? { arguments::items(cursor, "]", object) } else { Ok(vec![object(cursor)?]) }
}

fn call_of(mut object: Arguments, key: &str) -> Option<Call> {
    let arguments = match object.remove(key).or_else(|| object.remove("arguments")) {
        None | Some(Value::Null) => Arguments::new(),
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        Some(Value::Object(arguments)) => arguments,
        Some(_) => return None,
    };
    Some(Call { name: object.get("name")?.as_str()?.into(), arguments, id: None })
}
