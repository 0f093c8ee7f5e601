//! Reading tool calls, piece by piece as their format describes them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::arguments::{self, Arguments};
use super::cursor::{Cursor, Miss, Read};
use super::format::{CallFormat, Piece};
use crate::text::schema::{Signature, Types};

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
    /// Each function, and the types of its parameters.
    functions: BTreeMap<String, BTreeMap<String, Types>>,
}

impl CallReader {
    /// `functions` have a `name` and may have `parameters`.
    pub fn new<'a>(
        format: &'static CallFormat,
        functions: impl Iterator<Item = &'a Value>,
    ) -> Self {
        let typed = |function: &Value| {
            let (root, mut all) = (&function["parameters"], BTreeMap::new());
            for signature in Signature::all_of(root) {
                for (key, schema) in signature.parameters() {
                    let types = all.entry(key.clone()).or_insert(Types::NONE);
                    *types = types.or(Types::of(root, schema));
                }
            }
            (function["name"].as_str().unwrap_or_default().to_owned(), all)
        };
        Self { format, functions: functions.map(typed).collect() }
    }

    pub fn heap_bytes(&self) -> usize {
        let names = self.functions.iter().flat_map(|(name, keys)| keys.keys().chain([name]));
        400 * self.functions.len() + names.map(|name| name.len() + 80).sum::<usize>()
    }

    /// The call, or the list of them, at `cursor`. `is_first` is whether no content came before.
    pub(super) fn read(&self, cursor: &mut Cursor<'_>, is_first: bool) -> Read<Vec<Call>> {
        let CallFormat { section, opens, spellings, .. } = self.format;
        cursor.eat(section[0])?;
        for open in opens.iter().copied().chain([""]) {
            if !cursor.sees(open)? {
                continue;
            }
            // A call that goes on with a tag of its own is plain to see without the opening one.
            let has_tag = |pieces: &[Piece]| matches!(pieces[0], Piece::Tag(tag) if tag.trim_start().starts_with('<'));
            let is_allowed = !open.is_empty() || is_first && opens.contains(&"");
            for pieces in spellings.iter().filter(|pieces| is_allowed || has_tag(pieces)) {
                let read = cursor.attempt(|cursor| {
                    cursor.tag(open)?;
                    let calls = self.read_pieces(cursor, pieces)?;
                    // With no opening tag, only its name tells a call from an answer.
                    let is_known = |call: &Call| self.functions.contains_key(&call.name);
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
                    let known = self.functions.get(&call.name);
                    let types =
                        |key: &str| *known.and_then(|all| all.get(key)).unwrap_or(&Types::ANY);
                    call.arguments = arguments::pairs(cursor, pairs, types)?;
                }
                Piece::Object(_) | Piece::List => listed = Some(read_objects(cursor)?),
            }
        }
        Ok(listed.unwrap_or_else(|| vec![call]))
    }
}

/// One object, or a list of them.
fn read_objects(cursor: &mut Cursor<'_>) -> Read<Vec<Call>> {
    let object = |cursor: &mut Cursor<'_>| call_of(arguments::json(cursor)?).ok_or(Miss::Mismatch);
    if cursor.eat("[")? { arguments::items(cursor, "]", object) } else { Ok(vec![object(cursor)?]) }
}

/// Models also use each other's keys, and the wrapper that OpenAI's tools have.
fn call_of(mut object: Arguments) -> Option<Call> {
    if let Some(Value::Object(function)) = object.remove("function") {
        object = function;
    }
    let arguments = match ["arguments", "parameters"].iter().find_map(|key| object.remove(*key)) {
        None | Some(Value::Null) => Arguments::new(),
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        Some(Value::Object(arguments)) => arguments,
        Some(_) => return None,
    };
    Some(Call { name: object.get("name")?.as_str()?.into(), arguments, id: None })
}
