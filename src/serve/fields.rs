//! Reading a JSON object so that every error names its field. `null` is the same as absent.

use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

use super::failure::{Failure, Result, refuse};

#[derive(Default, serde::Deserialize)]
#[serde(transparent)]
pub struct Fields(Map<String, Value>);

impl Fields {
    /// Parses a body whose values may take up `room` bytes.
    pub fn parse(body: &[u8], room: usize) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        if parsed_bytes(body) > room {
            return Err(Failure::too_large("the body has too many values"));
        }
        serde_json::from_slice(body)
            .map_err(|error| Failure::invalid(format!("the body is not a JSON object: {error}")))
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(Value::is_null)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.0.get_mut(name).map(Value::take).filter(|value| !value.is_null())
    }

    /// Gives a field the name or the shape that the common request has for it.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.value(from) {
            self.set(to, value);
        }
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.value(name).map(|value| read(name, value)).transpose()
    }

    /// The value or, without one, the type's own empty, zero or false.
    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Failure::invalid(format!("{name} is required")))
    }

    /// A string that is not empty.
    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.take::<String>(name)?.filter(|text| !text.is_empty()))
    }

    /// A whole number, which may be written as `7.0`.
    pub fn whole(&mut self, name: &str) -> Result<Option<i128>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let rounded = value.as_f64().filter(|number| number.fract() == 0.0);
        match value.as_number().and_then(Number::as_i128).or(rounded.map(|number| number as i128)) {
            Some(number) => Ok(Some(number.clamp(i64::MIN.into(), u64::MAX.into()))),
            None => refuse!("{name} must be a whole number, not {value}"),
        }
    }

    /// The same, with a negative one given as `Some(None)`, because it stands for "no limit".
    pub fn signed(&mut self, name: &str) -> Result<Option<Option<u64>>> {
        Ok(self.whole(name)?.map(|number| number.try_into().ok()))
    }

    /// A whole number, unless it is absent or negative.
    pub fn count(&mut self, name: &str) -> Result<Option<usize>> {
        Ok(self.signed(name)?.flatten().map(|count| count as usize))
    }

    /// Refuses fields that we cannot honour, unless they are empty, zero or false.
    pub fn unsupported(&mut self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| self.only(name, &[]))
    }

    /// The same, for a field that also does nothing with one of the `neutral` values.
    pub fn only(&mut self, name: &str, neutral: &[Value]) -> Result<()> {
        let Some(value) = self.value(name).filter(|value| !is_empty(value)) else { return Ok(()) };
        let is_same = |neutral: &Value| {
            *neutral == value || neutral.is_number() && neutral.as_f64() == value.as_f64()
        };
        if !neutral.iter().any(is_same) {
            refuse!("nibmul does not support {name}: {:.80}", value.to_string());
        }
        Ok(())
    }
}

pub fn read<T: DeserializeOwned>(name: &str, value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| Failure::invalid(format!("in {name}: {error}")))
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// The most memory that `json` takes as a [`Value`]. Four bytes of it can take hundreds.
pub fn parsed_bytes(json: &[u8]) -> usize {
    const VALUE: usize = size_of::<Value>();
    let (mut bytes, mut in_string, mut escaped) = (2 * json.len(), false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            // A list or a table starts with four places, and then doubles.
            b'[' | b'{' => bytes += 5 * VALUE,
            b',' | b':' => bytes += 2 * VALUE + 16,
            _ => {}
        }
    }
    bytes
}
