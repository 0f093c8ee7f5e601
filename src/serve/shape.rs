//! The grammar, in llguidance's Lark, of an answer that must be JSON or call tools.

use serde_json::{Value, json};

use super::failure::{Result, refuse};
use super::grammar::PASSING_BYTES;
use super::schema_size::compiling_bytes;
use crate::text::calls::{CLOSE, CallFormat, OPEN, OPEN_LIST, is_bare};
use crate::text::{END_THINK, THINK};

/// Reasoning is never constrained.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reasoning {
    #[default]
    None,
    /// The model may open it.
    Possible,
    /// The template has opened it.
    Open,
}

pub struct Calls<'a> {
    pub format: CallFormat,
    pub functions: Vec<&'a Value>,
    pub required: bool,
    pub several: bool,
}

#[derive(Default)]
pub struct Shape<'a> {
    pub reasoning: Reasoning,
    /// Of the content.
    pub schema: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
}

struct Lark {
    text: String,
    most_bytes: usize,
    /// The memory left for compiling the schemas.
    room: f64,
    rules: usize,
}

impl Shape<'_> {
    /// `None` if any text will do.
    pub fn grammar(&self, frugal: bool) -> Result<Option<String>> {
        let (most_bytes, room) = match frugal {
            true => (32 << 10, PASSING_BYTES as f64 / 2.0),
            false => (1 << 20, f64::INFINITY),
        };
        let mut lark = Lark { text: "TEXT: /(?s:.*)/\n".into(), most_bytes, room, rules: 0 };
        let content = self.schema.map(|schema| lark.json(schema.clone())).transpose()?;
        let answer = match (&self.calls, content) {
            (None, None) => return Ok(None),
            (None, Some(content)) => content,
            (Some(calls), content) => {
                let (open, rest) = lark.calls(calls)?;
                match content {
                    _ if calls.required => format!("{} {rest}", quote(open)),
                    Some(content) => format!("{content} | {} {rest}", quote(open)),
                    None => format!("TEXT | {} {rest}", lark.text_until(open)?),
                }
            }
        };
        let thought = format!("{} /\\n{{0,2}}/", lark.text_until(END_THINK)?);
        let reasoning = match self.reasoning {
            Reasoning::None => String::new(),
            Reasoning::Possible => format!("({} {thought})?", quote(THINK)),
            Reasoning::Open => thought,
        };
        Ok(Some(format!("start: {reasoning} ({answer})\n{}", lark.text)))
    }
}

impl Lark {
    /// Adds a rule, and returns its name.
    fn rule(&mut self, attribute: &str, body: &str) -> Result<String> {
        self.rules += 1;
        let name = format!("r{}", self.rules);
        self.text += &format!("{name}{attribute}: {body}\n");
        if self.text.len() > self.most_bytes {
            refuse!("the schemas are over the limit of {} bytes", self.most_bytes);
        }
        Ok(name)
    }

    fn text_until(&mut self, tag: &str) -> Result<String> {
        self.rule("[lazy]", &format!("TEXT {}", quote(tag)))
    }

    fn json(&mut self, mut schema: Value) -> Result<String> {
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
        self.rule("", &format!("%json {schema}"))
    }

    /// The tag that opens the first call, and all that follows it.
    fn calls(&mut self, calls: &Calls<'_>) -> Result<(&'static str, String)> {
        let each = calls.functions.iter().map(|function| self.call(calls.format, function));
        let any = each.collect::<Result<Vec<_>>>()?.join(" | ");
        let call = self.rule("", &any)?;
        let more =
            |between: String| if calls.several { format!("({between})*") } else { "".into() };
        if calls.format == CallFormat::List {
            return Ok((
                OPEN_LIST,
                format!(r#""[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
            ));
        }
        let call = format!(r#""\n" {call} "\n" {}"#, quote(CLOSE));
        Ok((OPEN, format!("{call} {}", more(format!(r#""\n" {} {call}"#, quote(OPEN))))))
    }

    fn call(&mut self, format: CallFormat, function: &Value) -> Result<String> {
        let (name, mut parameters) = (&function["name"], function["parameters"].clone());
        if !parameters.is_object() {
            parameters = json!({});
        }
        parameters["type"] = "object".into();
        // A function takes no arguments but those that it names.
        if parameters.get("additionalProperties").is_none() {
            parameters["additionalProperties"] = false.into();
        }
        if format != CallFormat::Tags {
            let opening = quote(&format!(r#"{{"name": {name}, "arguments": "#));
            return Ok(format!(r#"{opening} {} "}}""#, self.json(parameters)?));
        }
        let mut call = quote(&format!("<function={}>\n", name.as_str().unwrap_or_default()));
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            let required =
                parameters["required"].as_array().is_some_and(|all| all.contains(&json!(key)));
            let (opening, value) =
                (quote(&format!("<parameter={key}>\n")), self.value(schema, &parameters)?);
            call += &format!(r#" ({opening} {value} "\n"){}"#, if required { "" } else { "?" });
        }
        Ok(call + r#" "</function>""#)
    }

    /// A parameter's value between tags, with the closing one.
    fn value(&mut self, schema: &Value, parameters: &Value) -> Result<String> {
        const END: &str = "\n</parameter>";
        if !is_bare(schema) {
            let mut schema = schema.clone();
            for key in ["$defs", "definitions"] {
                if let (Some(fields), Some(shared)) = (schema.as_object_mut(), parameters.get(key))
                {
                    fields.insert(key.into(), shared.clone());
                }
            }
            return Ok(format!("{} {}", self.json(schema)?, quote(END)));
        }
        let Some(choices) = schema["enum"].as_array() else { return self.text_until(END) };
        let choices: Vec<_> = choices.iter().filter_map(Value::as_str).map(quote).collect();
        Ok(format!("({}) {}", choices.join(" | "), quote(END)))
    }
}

/// Lark's strings are JSON's.
fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
