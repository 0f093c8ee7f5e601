//! A JSON schema as a grammar for Gemma's notation, which llguidance's own compiler cannot write.
//!
//! Keys are bare, and strings stand unescaped between two quote tags.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::failure::{Result, refuse};
use super::lark::{Lark, quote};
use crate::text::schema::is_required;

/// References can chain without nesting, so the JSON parser's limit does not bound the recursion.
const MAX_DEPTH: usize = 64;
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

/// The rule for a value of `schema`, whose strings are between two of `mark`.
pub fn rule(lark: &mut Lark, schema: &Value, mark: &str) -> Result<String> {
    let string = format!("{} {}", quote(mark), lark.text_until(mark)?);
    Compiler { lark, root: schema, mark, string, references: HashMap::new(), any: None }
        .value(schema, 0)
}

struct Compiler<'a> {
    lark: &'a mut Lark,
    root: &'a Value,
    mark: &'a str,
    string: String,
    references: HashMap<&'a str, String>,
    /// The rule for any value, once it is needed.
    any: Option<String>,
}

impl<'a> Compiler<'a> {
    fn value(&mut self, schema: &'a Value, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            refuse!("the schema is over {MAX_DEPTH} levels deep");
        }
        let list = |key: &str| schema[key].as_array().map(Vec::as_slice);
        let constants = schema.get("const").map(std::slice::from_ref).or(list("enum"));
        let only = list("allOf").filter(|all| all.len() == 1);
        // Beside `properties`, a choice only narrows them, and is not enforced.
        let branches =
            list("anyOf").or(list("oneOf")).or(only).filter(|_| schema.get("properties").is_none());
        let choices: Vec<_> = if let Some(reference) = schema["$ref"].as_str() {
            return self.reference(reference, depth);
        } else if let Some(constants) = constants {
            constants.iter().map(|constant| self.constant(constant)).collect()
        } else if let Some(branches) = branches {
            branches.iter().map(|branch| self.value(branch, depth + 1)).collect::<Result<_>>()?
        } else if let Some(kinds) = list("type") {
            let kinds = kinds.iter().map(|kind| kind.as_str().unwrap_or_default());
            let mut kinds: Vec<_> = kinds.collect();
            // Each repeat would compile the parts again, at every level.
            kinds.sort_unstable();
            kinds.dedup();
            kinds.iter().map(|kind| self.of_type(kind, schema, depth)).collect::<Result<_>>()?
        } else {
            match schema["type"].as_str().or(schema.get("properties").and(Some("object"))) {
                Some(kind) => vec![self.of_type(kind, schema, depth)?],
                None => return self.any(),
            }
        };
        if choices.is_empty() {
            refuse!("cannot enforce the schema: no value fits it");
        }
        self.lark.rule(&choices.join(" | "))
    }

    fn reference(&mut self, reference: &'a str, depth: usize) -> Result<String> {
        if let Some(name) = self.references.get(reference) {
            return Ok(name.clone());
        }
        let Some(target) = reference.strip_prefix('#').and_then(|at| self.root.pointer(at)) else {
            refuse!("cannot enforce the schema: it does not contain {reference:?}");
        };
        let name = self.lark.name();
        self.references.insert(reference, name.clone());
        let body = self.value(target, depth + 1)?;
        self.lark.define(&name, &body).map(|()| name)
    }

    fn constant(&self, value: &Value) -> String {
        let joined = |items: Vec<String>| items.join(r#" "," "#);
        match value {
            // The opening tag stands apart, so that the lexer can go on to a free string too.
            Value::String(text) => {
                format!("{} {}", quote(self.mark), quote(&format!("{text}{}", self.mark)))
            }
            Value::Array(items) => {
                format!(r#""[" {} "]""#, joined(items.iter().map(|x| self.constant(x)).collect()))
            }
            Value::Object(fields) => {
                let field =
                    |(key, x): (&String, _)| format!("{} {}", self.key(key), self.constant(x));
                format!(r#""{{" {} "}}""#, joined(fields.iter().map(field).collect()))
            }
            _ => quote(&value.to_string()),
        }
    }

    /// A key and its colon. One that could not be read back bare is quoted.
    fn key(&self, key: &str) -> String {
        let is_plain = |c: char| c.is_alphanumeric() || "_-.$".contains(c);
        let mark = if !key.is_empty() && key.chars().all(is_plain) { "" } else { self.mark };
        quote(&format!("{mark}{key}{mark}:"))
    }

    fn of_type(&mut self, kind: &str, schema: &'a Value, depth: usize) -> Result<String> {
        match kind {
            "string" => Ok(self.string.clone()),
            "array" => self.array(schema, depth),
            "object" => self.object(schema, depth),
            // Numbers, booleans and null are written as in JSON.
            _ => {
                let bounds =
                    NUMBER_KEYWORDS.iter().filter_map(|&key| Some((key, schema.get(key)?)));
                let mut scalar: Value = bounds.map(|(key, bound)| (key, bound.clone())).collect();
                scalar["type"] = kind.into();
                self.lark.json(scalar)
            }
        }
    }

    fn array(&mut self, schema: &'a Value, depth: usize) -> Result<String> {
        let item = self.value(&schema["items"], depth + 1)?;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let more = match (least.saturating_sub(1), most) {
            (_, Some(0)) => return Ok(r#""[" "]""#.into()),
            (_, Some(1)) => String::new(),
            (least, Some(most)) => format!(r#"("," {item}){{{least},{}}}"#, most - 1),
            (least, None) => format!(r#"("," {item}){{{least},}}"#),
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    fn object(&mut self, schema: &'a Value, depth: usize) -> Result<String> {
        let mut fields: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        if fields.is_empty() && schema["additionalProperties"] != false {
            let value = self.value(&schema["additionalProperties"], depth + 1)?;
            return Ok(free_object(&value));
        }
        // The template shows the model its keys in this order.
        fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
        // From the last field back: the fields left if none has been written, and if one has.
        let (mut first, mut later) = (String::new(), String::new());
        for (key, property) in fields.into_iter().rev() {
            let field = format!("{} {}", self.key(key), self.value(property, depth + 1)?);
            let bodies = match (is_required(schema, key), first.is_empty()) {
                (true, _) => [format!("{field} {later}"), format!(r#""," {field} {later}"#)],
                (false, true) => [format!("({field})?"), format!(r#"("," {field})?"#)],
                (false, false) => {
                    [format!("{field} {later} | {first}"), format!(r#"("," {field})? {later}"#)]
                }
            };
            (first, later) = (self.lark.rule(&bodies[0])?, self.lark.rule(&bodies[1])?);
        }
        Ok(format!(r#""{{" {first} "}}""#))
    }

    fn any(&mut self) -> Result<String> {
        if let Some(name) = &self.any {
            return Ok(name.clone());
        }
        let name = self.any.insert(self.lark.name()).clone();
        let scalar = self.lark.json(json!({"type": ["number", "boolean", "null"]}))?;
        let (string, object) = (&self.string, free_object(&name));
        let body = format!(r#"{string} | {scalar} | "[" ({name} ("," {name})*)? "]" | {object}"#);
        self.lark.define(&name, &body).map(|()| name)
    }
}

/// An object with any keys.
fn free_object(value: &str) -> String {
    let field = format!("/[A-Za-z0-9_.$-]+:/ {value}");
    format!(r#""{{" ({field} ("," {field})*)? "}}""#)
}
