//! The arguments of a call, in each of their notations.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Miss, Read};
use super::format::Pairs;

pub type Arguments = Map<String, Value>;

/// Bounds the recursion, as serde_json does.
const MAX_DEPTH: usize = 64;

/// Whether a parameter with this schema is written bare between tags, and not as JSON.
pub fn is_bare(schema: &Value) -> bool {
    let has = |key: &str, is: fn(&Value) -> bool| {
        schema[key].as_array().is_some_and(|choices| choices.iter().any(is))
    };
    schema["type"] == "string"
        || has("type", |kind| kind == "string")
        || has("enum", Value::is_string)
        || has("anyOf", is_bare)
}

pub fn json(cursor: &mut Cursor<'_>) -> Read<Arguments> {
    let object = cursor.json("{")?;
    // Small models lose count of their braces, and spare ones leave no doubt about the call.
    while cursor.eat("}")? {}
    Ok(object)
}

/// The values of `bare_keys` stay strings, whatever they look like.
pub fn pairs(cursor: &mut Cursor<'_>, pairs: &Pairs, bare_keys: &[String]) -> Read<Arguments> {
    let mut arguments = Map::new();
    while cursor.eat(pairs.key[0])? {
        let key = cursor.through(pairs.key[1].trim_end())?;
        let is_string = match pairs.string == pairs.json {
            true => bare_keys.iter().any(|bare| bare == key),
            false => cursor.sees(pairs.string)?,
        };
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
        arguments.insert(key.into(), if is_string { text.into() } else { unquoted(text) });
    }
    Ok(arguments)
}

fn unquoted(text: &str) -> Value {
    match text {
        // Some templates write earlier calls as Python would, and the model follows them.
        "True" | "False" => (text == "True").into(),
        "None" => Value::Null,
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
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
        cursor.word(",]}").map(unquoted)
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
