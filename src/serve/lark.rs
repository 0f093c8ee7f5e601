//! Writing a grammar in llguidance's Lark, within limits on its size.

use serde_json::{Value, json};

use super::failure::{Result, refuse};
use super::grammar::PASSING_BYTES;
use super::schema_size::compiling_bytes;

pub struct Lark {
    text: String,
    most_bytes: usize,
    /// The memory left for compiling the schemas.
    room: f64,
    rules: usize,
}

impl Lark {
    /// It begins with the terminal `TEXT`, which matches anything.
    pub fn new(frugal: bool) -> Self {
        let (most_bytes, room) = match frugal {
            true => (32 << 10, PASSING_BYTES as f64 / 2.0),
            false => (1 << 20, f64::INFINITY),
        };
        Self { text: "TEXT: /(?s:.*)/\n".into(), most_bytes, room, rules: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    /// A name for a rule that refers to itself, and so is defined later.
    pub fn name(&mut self) -> String {
        self.rules += 1;
        format!("r{}", self.rules)
    }

    pub fn define(&mut self, head: &str, body: &str) -> Result<()> {
        self.text += &format!("{head}: {body}\n");
        if self.text.len() > self.most_bytes {
            refuse!("the schemas are over the limit of {} bytes", self.most_bytes);
        }
        Ok(())
    }

    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> Result<String> {
        let name = self.name();
        self.define(&name, body).map(|()| name)
    }

    /// Any text, through the first `tag`.
    pub fn text_until(&mut self, tag: &str) -> Result<String> {
        let name = self.name();
        self.define(&format!("{name}[lazy]"), &format!("TEXT {}", quote(tag))).map(|()| name)
    }

    pub fn json(&mut self, mut schema: Value) -> Result<String> {
        match schema {
            Value::Object(_) => {}
            Value::Bool(true) => schema = json!({}),
            _ => refuse!("a JSON schema must be an object, not {schema}"),
        }
        if self.room.is_finite() {
            self.room -= compiling_bytes(&schema);
            if self.room < 0.0 {
                refuse!(
                    "the schema could take more memory than a budget allows: use fewer allOf and \
                     shorter patterns, and only references that start with #/"
                );
            }
        }
        // Given free white space, a small model may write nothing else.
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        self.rule(&format!("%json {schema}"))
    }
}

/// Lark's strings are JSON's. An empty text needs none.
pub fn quote(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// Whether the schema of an object requires `key`.
pub fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key))
}
