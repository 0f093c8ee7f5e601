//! The functions that transformers adds, and the places where minijinja differs from Jinja2.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::{invalid, print};

/// The filter that stands for `~`.
pub const CONCATENATE: &str = "concatenate";

/// The filter that a `for` loop's sequence passes through.
pub const LOOP_OVER: &str = "loop_over";

/// The filter that stands for `[start:stop:step]`.
pub const SUBSCRIPT: &str = "subscript";

/// The filters that stand for two methods of a list. Each gives its result and the new list.
pub const APPEND: &str = "after_append";
pub const POP: &str = "after_pop";

/// Marks an error from `raise_exception`. Nothing else gives this kind, as nothing is included.
pub const RAISED: ErrorKind = ErrorKind::BadInclude;

pub fn environment<'a>() -> Environment<'a> {
    let mut environment = Environment::new();
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.remove_global("debug");
    environment.remove_filter("pprint");

    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.add_filter(CONCATENATE, |left: &Value, right: &Value| {
        Ok(print::python(left)? + &print::python(right)?)
    });
    environment.add_filter("trim", |state: &State, value: Value, characters: Rest<Value>| {
        call_method(state, &string(value)?, "strip", &characters)
    });
    environment.add_filter("upper", |value: &Value| Ok(print::python(value)?.to_uppercase()));
    environment.add_filter("lower", |value: &Value| Ok(print::python(value)?.to_lowercase()));
    environment.add_filter(LOOP_OVER, |value: Value| {
        if value.is_none() { Err(invalid("none is not iterable")) } else { Ok(value) }
    });
    environment.add_filter(SUBSCRIPT, subscript);
    environment.add_filter(APPEND, |mut items: Vec<Value>, item: Value| {
        items.push(item);
        vec![Value::from(()), items.into()]
    });
    environment.add_filter(POP, pop);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() {
            Ok(Value::from(Vec::<Value>::new()))
        } else {
            minijinja::filters::items(value)
        }
    });

    use ValueKind::*;
    let is_container =
        |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable);
    environment.add_test("iterable", is_container);
    environment.add_test("sequence", is_container);
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
    environment
}

/// The methods of Python's strings, lists and dictionaries.
pub fn call_method(
    state: &State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    // Python also counts the four ASCII separators as white space.
    let is_space = |c: char| c.is_whitespace() || matches!(c, '\x1C'..='\x1F');
    match (value.as_str(), name, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        // pycompat would search for ever.
        (Some(text), "count", [part]) if part.as_str() == Some("") => {
            Ok((text.chars().count() + 1).into())
        }
        _ => pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

pub fn join(items: &Value, separator: Option<&str>) -> Result<String, Error> {
    let items: Result<Vec<_>, _> = items.try_iter()?.map(|item| print::python(&item)).collect();
    Ok(items?.join(separator.unwrap_or_default()))
}

pub fn replace(state: &State, value: Value, arguments: Rest<Value>) -> Result<Value, Error> {
    call_method(state, &string(value)?, "replace", &arguments)
}

/// minijinja's own slices go wrong with a negative step, for instance on an empty list.
fn subscript(
    value: &Value,
    start: Option<i64>,
    stop: Option<i64>,
    step: Option<i64>,
) -> Result<Value, Error> {
    let (ends, step) = ([start, stop], step.unwrap_or(1));
    match (value.as_str(), value.kind()) {
        _ if step == 0 => Err(invalid("a slice's step cannot be zero")),
        (Some(text), _) => Ok(pick::<_, String>(text.chars(), ends, step).into()),
        (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Undefined | ValueKind::None) => {
            let items: Vec<_> = value.try_iter()?.collect();
            Ok(pick(items.iter().cloned(), ends, step))
        }
        (_, kind) => Err(invalid(format!("a value that is {kind} cannot be sliced"))),
    }
}

fn pick<T, All: FromIterator<T>>(
    items: impl DoubleEndedIterator<Item = T> + Clone,
    ends: [Option<i64>; 2],
    step: i64,
) -> All {
    let len = items.clone().count() as i64;
    // How many items lie before an index, in the direction of the step.
    let passed = |index: i64| {
        let index = if index < 0 { (index + len).max(-1) } else { index };
        (if step > 0 { index } else { len - 1 - index }).clamp(0, len) as usize
    };
    let (start, stop) = (ends[0].map_or(0, passed), ends[1].map_or(len as usize, passed));
    let stride = step.unsigned_abs() as usize;
    match step > 0 {
        true => items.take(stop).skip(start).step_by(stride).collect(),
        false => items.rev().take(stop).skip(start).step_by(stride).collect(),
    }
}

fn pop(mut items: Vec<Value>, index: Option<isize>) -> Result<Vec<Value>, Error> {
    let index = index.unwrap_or(-1);
    let start = if index < 0 { items.len() } else { 0 };
    let index = start.checked_add_signed(index).filter(|&index| index < items.len());
    let item = items.remove(index.ok_or_else(|| invalid("pop's index is out of range"))?);
    Ok(vec![item, items.into()])
}

fn string(value: Value) -> Result<Value, Error> {
    if value.as_str().is_some() { Ok(value) } else { print::python(&value).map(Value::from) }
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

fn raise_exception(message: Value) -> Result<Value, Error> {
    Err(Error::new(RAISED, print::python(&message)?))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is not a date format")))?;
    Ok(text)
}

/// transformers' `tojson` is `json.dumps`, with no escaping of HTML or, by default, of Unicode.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    const MAX_LAYOUT_BYTES: usize = 8;
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_LAYOUT_BYTES + 1)),
    });
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    if indent.iter().chain([&comma, &colon]).any(|text| text.len() > MAX_LAYOUT_BYTES) {
        return Err(invalid("tojson's indent or separators are too long"));
    }
    let ascii_only = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let syntax = print::Syntax::Json { ascii_only };
    print::Printer { syntax, indent: indent.as_deref(), comma: &comma, colon: &colon, sort_keys }
        .print(value)
}
