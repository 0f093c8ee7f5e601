//! Tool calls, as Qwen's and Granite's models write them.

use serde_json::{Map, Value, json};

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";
pub const OPEN_LIST: &str = "<|tool_call|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`: Qwen3 and Granite 4.
    Object,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`: Granite 3.
    List,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`: Qwen3.5.
    Tags,
}

impl CallFormat {
    /// The format that a chat template teaches.
    pub fn of_template(source: &str) -> Option<Self> {
        match (source.contains(OPEN), source.contains("<function=")) {
            (true, true) => Some(Self::Tags),
            (true, false) => Some(Self::Object),
            _ => source.contains(OPEN_LIST).then_some(Self::List),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Call {
    pub fn json(&self) -> Value {
        json!({"name": self.name, "arguments": self.arguments})
    }
}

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

/// Reads calls in any of the formats, because small models mix them up.
#[derive(Debug, Default)]
pub struct CallReader {
    /// The functions and parameters whose values stay strings, whatever they look like.
    bare: Vec<(String, Vec<String>)>,
}

impl CallReader {
    /// `functions` have a `name` and may have `parameters`.
    pub fn new<'a>(functions: impl Iterator<Item = &'a Value>) -> Self {
        let bare = |function: &Value| {
            let parameters = function["parameters"]["properties"].as_object().into_iter().flatten();
            let names =
                parameters.filter(|(_, schema)| is_bare(schema)).map(|(name, _)| name.clone());
            (function["name"].as_str().unwrap_or_default().to_owned(), names.collect())
        };
        Self { bare: functions.map(bare).collect() }
    }

    pub fn heap_bytes(&self) -> usize {
        let names = self.bare.iter().flat_map(|(function, keys)| keys.iter().chain([function]));
        names.map(|name| name.len() + 80).sum()
    }

    /// The calls at the start of `text`, which follows an opening tag, and the text after them.
    pub fn read<'a>(&self, text: &'a str) -> Option<(Vec<Call>, &'a str)> {
        let (calls, rest) = match text.trim_start().strip_prefix("<function=") {
            Some(tags) => self.read_tags(tags).map(|(call, rest)| (vec![call], rest))?,
            None => read_json(text)?,
        };
        Some((calls, rest.trim_start().strip_prefix(CLOSE).unwrap_or(rest)))
    }

    fn read_tags<'a>(&self, text: &'a str) -> Option<(Call, &'a str)> {
        let (name, mut rest) = text.split_once('>')?;
        let bare = self.bare.iter().find(|(function, _)| function == name);
        let mut arguments = Map::new();
        while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
            let (key, parameter) = parameter.split_once('>')?;
            let mut text;
            (text, rest) = parameter.split_once("</parameter>")?;
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
            let value = match text {
                _ if bare.is_some_and(|(_, keys)| keys.iter().any(|bare| bare == key)) => None,
                // The template writes earlier calls as Python would, and the model follows it.
                "True" | "False" => Some((text == "True").into()),
                "None" => Some(Value::Null),
                _ => serde_json::from_str(text).ok(),
            };
            arguments.insert(key.into(), value.unwrap_or_else(|| text.into()));
        }
        Some((
            Call { name: name.into(), arguments },
            rest.trim_start().strip_prefix("</function>")?,
        ))
    }
}

/// One call, or a list of them.
fn read_json(text: &str) -> Option<(Vec<Call>, &str)> {
    let Some(mut rest) = text.trim_start().strip_prefix('[') else {
        return read_object(text).map(|(call, rest)| (vec![call], rest));
    };
    let mut calls = Vec::new();
    loop {
        let (call, after) = read_object(rest)?;
        calls.push(call);
        match after.trim_start().split_at_checked(1)? {
            (",", more) => rest = more,
            ("]", after) => return Some((calls, after)),
            _ => return None,
        }
    }
}

fn read_object(text: &str) -> Option<(Call, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let item = values.next()?.ok()?;
    let arguments = match &item["arguments"] {
        Value::Null => Map::new(),
        Value::String(text) => serde_json::from_str(text).ok()?,
        arguments => arguments.as_object()?.clone(),
    };
    // Small models lose count of their braces, and spare ones leave no doubt about the call.
    let mut rest = &text[values.byte_offset()..];
    while let Some(after) = rest.trim_start().strip_prefix('}') {
        rest = after;
    }
    Some((Call { name: item["name"].as_str()?.into(), arguments }, rest))
}
