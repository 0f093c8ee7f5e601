//! Writing a grammar in llguidance's Lark, within limits on its size.

use serde_json::{Value, json};

use super::failure::{Result, refuse};
use super::grammar::{PASSING_BYTES, RUNNING_BYTES};
use super::schema_size::compiling_bytes;

/// At a scale of 1, the longest text, and the memory for compiling its schemas.
const TEXT_BYTES: usize = 32 << 10;
const SCHEMA_BYTES: f64 = PASSING_BYTES as f64 / 2.0;
const LONGEST_TEXT: usize = 1 << 20;

/// A grammar that is not compiled yet.
pub struct Source {
    pub lark: String,
    /// What its rules will take under a budget.
    pub rules_bytes: usize,
    /// The answer so far, which the grammar must admit too.
    pub begun: String,
}

pub struct Lark {
    text: String,
    /// See [`Limits::grammar_scale`](super::memory::Limits::grammar_scale).
    scale: Option<usize>,
    /// The memory that compiling its schemas takes under a budget.
    schema_bytes: f64,
    rules: usize,
}

impl Lark {
    /// It begins with the terminal `TEXT`, which matches anything.
    pub fn new(scale: Option<usize>) -> Self {
        let scale = scale.map(|scale| scale.max(1));
        Self { text: "TEXT: /(?s:.*)/\n".into(), scale, schema_bytes: 0.0, rules: 0 }
    }

    pub fn finish(self, start: &str, begun: &str) -> Source {
        let scale =
            (self.text.len() as f64 / TEXT_BYTES as f64).max(self.schema_bytes / SCHEMA_BYTES);
        let rules_bytes = (scale.max(1.0) * RUNNING_BYTES as f64 / 2.0) as usize;
        Source { lark: format!("start: {start}\n{}", self.text), rules_bytes, begun: begun.into() }
    }

    /// A name for a rule that refers to itself, and so is defined later.
    pub fn name(&mut self) -> String {
        self.rules += 1;
        format!("r{}", self.rules)
    }

    pub fn define(&mut self, head: &str, body: &str) -> Result<()> {
        self.text += &format!("{head}: {body}\n");
        let most = self.scale.map_or(LONGEST_TEXT, |scale| LONGEST_TEXT.min(scale * TEXT_BYTES));
        if self.text.len() > most {
            let way_out = if most < LONGEST_TEXT { ": raise --memory" } else { "" };
            refuse!("the schemas are over the limit of {most} bytes{way_out}");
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
        if let Some(scale) = self.scale {
            self.schema_bytes += compiling_bytes(&schema);
            if self.schema_bytes > scale as f64 * SCHEMA_BYTES {
                refuse!(
                    "the schema could take more memory than --memory allows: use fewer allOf and \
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
