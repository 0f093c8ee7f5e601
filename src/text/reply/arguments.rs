//! The arguments of a call, in each of their notations.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Miss, Read};
use super::format::Pairs;
use crate::text::schema::Types;

pub type Arguments = Map<String, Value>;

/// Bounds the recursion, as serde_json does.
const MAX_DEPTH: usize = 64;

pub fn json(cursor: &mut Cursor<'_>) -> Read<Arguments> {
    let object = cursor.json("{")?;
    // Small models lose count of their braces, and spare ones leave no doubt about the call.
    while cursor.eat("}")? {}
    Ok(object)
}

/// Unless the tags tell a string from JSON, the `types` of each key do.
pub fn pairs(
    cursor: &mut Cursor<'_>,
    pairs: &Pairs,
    types: impl Fn(&str) -> Types,
) -> Read<Arguments> {
    let mut arguments = Map::new();
    while cursor.eat(pairs.key[0])? {
        let key = cursor.through(pairs.key[1].trim_end())?.trim();
        let are_alike = pairs.string == pairs.json;
        let is_string = !are_alike && cursor.sees(pairs.string)?;
        let open = if is_string { pairs.string } else { pairs.json };
        cursor.tag(open)?;
        let mut text = cursor.through(pairs.close.trim())?;
        // Any other white space is the value's own.
        if open.ends_with('\n') {
            text = text.strip_prefix('\n').unwrap_or(text);
        }
        if pairs.close.starts_with('\n') {
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        let types = if are_alike { types(key) } else { Types::ANY };
        let value = literal(text).filter(|value| !is_string && types.prefers(value));
        arguments.insert(key.into(), value.unwrap_or_else(|| text.into()));
    }
    Ok(arguments)
}

fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        // Some templates write earlier calls as Python would, and the model follows them.
        truth @ ("True" | "False") => Some((truth == "True").into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    }
}

/// An object such as `{a:1,b:[QtextQ]}`, where Q is `quote`.
pub fn notation(cursor: &mut Cursor<'_>, quote: &str) -> Read<Arguments> {
    match value(cursor, quote, MAX_DEPTH)? {
        Value::Object(arguments) => Ok(arguments),
        _ => Err(Miss::Mismatch),
    }
}

fn value(cursor: &mut Cursor<'_>, quote: &str, depth: usize) -> Read<Value> {
    let depth = depth.checked_sub(1).ok_or(Miss::Mismatch)?;
    if let Some(text) = string(cursor, quote)? {
        Ok(text.into())
    } else if cursor.eat("[")? {
        items(cursor, "]", |cursor| value(cursor, quote, depth)).map(Value::Array)
    } else if cursor.eat("{")? {
        let fields = items(cursor, "}", |cursor| {
            let key = match string(cursor, quote)? {
                Some(key) => key,
                None => cursor.word(":}")?.into(),
            };
            cursor.tag(":")?;
            Ok((key, value(cursor, quote, depth)?))
        });
        fields.map(Value::from_iter)
    } else {
        cursor.word(",]}").map(|text| literal(text).unwrap_or_else(|| text.into()))
    }
}

/// The model sometimes falls back to ordinary quotes.
fn string(cursor: &mut Cursor<'_>, quote: &str) -> Read<Option<String>> {
    for quote in [quote, "'"] {
        if cursor.eat(quote)? {
            return Ok(Some(cursor.through(quote)?.into()));
        }
    }
    cursor.attempt(|cursor| cursor.json("\""))
}

/// Items with commas between them, through `close`.
pub fn items<T>(
    cursor: &mut Cursor<'_>,
    close: &str,
    mut item: impl FnMut(&mut Cursor<'_>) -> Read<T>,
) -> Read<Vec<T>> {
    let mut items = Vec::new();
    while !cursor.eat(close)? {
        if !items.is_empty() {
            cursor.tag(",")?;
        }
        items.push(item(cursor)?);
    }
    Ok(items)
}
