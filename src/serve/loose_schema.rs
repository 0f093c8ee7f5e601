//! The part of a schema that a grammar can always enforce, for tools that are not `strict`.
//!
//! Agents describe their tools with all of JSON Schema, and a call must not fail because of that.

use serde_json::{Map, Value, json};

use crate::text::schema::referent;

/// The keywords that hold no schema, and that are kept.
#[rustfmt::skip]
const PLAIN: [&str; 11] = [
    "type", "enum", "const", "required", "minimum", "maximum", "minItems", "maxItems",
    "minLength", "maxLength", "$ref",
];

/// A schema that admits all that `root` does, with the same types, properties and choices.
pub fn loosen(root: &Value) -> Value {
    loosen_within(root, root)
}

fn loosen_within(root: &Value, schema: &Value) -> Value {
    let Value::Object(keywords) = schema else {
        return if schema.is_boolean() { schema.clone() } else { json!({}) };
    };
    let each = |schema| loosen_within(root, schema);
    let mut kept = Map::new();
    for (keyword, value) in keywords {
        let (keyword, value) = match (keyword.as_str(), value) {
            ("$ref", _) if !is_definition(root, schema) => continue,
            ("required", value) if !value.is_array() => continue,
            // Without the patterns, these would apply to the properties that match them too.
            ("additionalProperties", _) if keywords.contains_key("patternProperties") => {
                ("additionalProperties", true.into())
            }
            (keyword, _) if PLAIN.contains(&keyword) => (keyword, value.clone()),
            (keyword @ ("items" | "additionalProperties"), _) => (keyword, each(value)),
            (keyword @ ("anyOf" | "oneOf" | "allOf" | "prefixItems"), Value::Array(all)) => {
                (if keyword == "oneOf" { "anyOf" } else { keyword }, all.iter().map(each).collect())
            }
            (keyword @ ("properties" | "$defs" | "definitions"), Value::Object(all)) => {
                (keyword, all.iter().map(|(name, schema)| (name.clone(), each(schema))).collect())
            }
            _ => continue,
        };
        kept.insert(keyword.into(), value);
    }
    kept.into()
}

/// Whether `schema` refers to the root or to one of its definitions, which are all kept in place.
fn is_definition(root: &Value, schema: &Value) -> bool {
    let path = Vec::from_iter(schema["$ref"].as_str().unwrap_or_default().split('/'));
    matches!(path[..], ["#"] | ["#", "$defs" | "definitions", _])
        && referent(root, schema).is_some()
}
