//! An upper estimate of the memory that llguidance takes to compile a JSON schema.
//!
//! It multiplies out `allOf`, and choices beside other keywords, so a few kilobytes can take
//! gigabytes. Its own limits count parts and not bytes.

use std::collections::HashMap;

use serde_json::{Map, Value};

const SCHEMA_BYTES: f64 = 600.0;
/// Two characters, such as `\w`, can stand for hundreds of ranges.
const BYTES_PER_PATTERN_BYTE: f64 = 2048.0;
const DEEPEST: usize = 128;

#[derive(Clone, Copy)]
struct Size {
    /// The most copies that it makes of a schema that it is combined with.
    leaves: f64,
    bytes: f64,
    /// Whether it holds other schemas, and whether one of those is itself.
    nested: bool,
    recursive: bool,
}

const NOTHING: Size = Size { leaves: 0.0, bytes: 0.0, nested: false, recursive: false };
const LEAF: Size = Size { leaves: 1.0, bytes: SCHEMA_BYTES, ..NOTHING };
const UNKNOWN: Size = Size { bytes: f64::INFINITY, ..LEAF };

impl Size {
    fn plus(self, other: Self) -> Self {
        Self {
            leaves: self.leaves + other.leaves,
            bytes: self.bytes + other.bytes,
            nested: self.nested || other.nested,
            recursive: self.recursive || other.recursive,
        }
    }

    fn times(self, other: Self) -> Self {
        let both = self.plus(other);
        if both.recursive && self.nested && other.nested {
            return UNKNOWN;
        }
        let [mine, theirs] = [self, other].map(|size| size.leaves.max(1.0));
        Self {
            leaves: mine * theirs,
            bytes: (1.0 + self.bytes) * theirs + (1.0 + other.bytes) * mine,
            ..both
        }
    }
}

/// Infinite if there is no telling.
pub fn compiling_bytes(schema: &Value) -> f64 {
    Walk { root: schema, references: HashMap::new() }.size(schema, 0).bytes
}

struct Walk<'a> {
    root: &'a Value,
    references: HashMap<&'a str, Size>,
}

impl<'a> Walk<'a> {
    fn size(&mut self, schema: &'a Value, depth: usize) -> Size {
        let Value::Object(keywords) = schema else { return LEAF };
        // Below an `$id`, a reference means something else.
        if depth > DEEPEST || keywords.contains_key("$id") && !std::ptr::eq(schema, self.root) {
            return UNKNOWN;
        }
        let mut factors = Vec::new();
        for (keyword, value) in keywords {
            let items = || value.as_array().into_iter().flatten();
            match &**keyword {
                "allOf" => factors.extend(items().map(|item| self.size(item, depth + 1))),
                "anyOf" | "oneOf" => factors.push(self.sum(items(), depth)),
                "enum" => factors.push(items().map(constant).fold(NOTHING, Size::plus)),
                "const" => factors.push(constant(value)),
                "$ref" => factors.push(self.reference(value, depth)),
                _ => {}
            }
        }
        factors.into_iter().chain(self.own(keywords, depth)).reduce(Size::times).unwrap_or(LEAF)
    }

    fn sum(&mut self, schemas: impl Iterator<Item = &'a Value>, depth: usize) -> Size {
        schemas.map(|schema| self.size(schema, depth + 1)).fold(NOTHING, Size::plus)
    }

    /// Of the keywords that describe one kind of value, if there are any.
    fn own(&mut self, keywords: &'a Map<String, Value>, depth: usize) -> Option<Size> {
        let (mut inner, mut text_bytes) = (NOTHING, None);
        for (keyword, value) in keywords {
            let fields = || value.as_object().into_iter().flatten();
            let items = || value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let names = || fields().map(|(name, _)| name.len() as f64).sum::<f64>();
            let text = || 4.0 * value.to_string().len() as f64;
            let (schemas, bytes) = match &**keyword {
                "allOf" | "anyOf" | "oneOf" | "enum" | "const" | "$ref" | "$defs"
                | "definitions" | "title" | "description" | "default" | "examples" | "$schema" => {
                    continue;
                }
                "properties" => (self.sum(fields().map(|field| field.1), depth), 4.0 * names()),
                "patternProperties" => {
                    let schemas = self.sum(fields().map(|field| field.1), depth);
                    (schemas, BYTES_PER_PATTERN_BYTE * names())
                }
                "items" | "prefixItems" | "additionalItems" | "additionalProperties" => {
                    (self.sum(items().iter(), depth), 0.0)
                }
                "pattern" => (NOTHING, BYTES_PER_PATTERN_BYTE * value.to_string().len() as f64),
                _ => (NOTHING, text()),
            };
            inner = inner.plus(schemas);
            *text_bytes.get_or_insert(0.0) += bytes;
        }
        let bytes = SCHEMA_BYTES + text_bytes? + inner.bytes;
        Some(Size { leaves: inner.leaves.max(1.0), bytes, nested: inner.leaves > 0.0, ..inner })
    }

    fn reference(&mut self, reference: &'a Value, depth: usize) -> Size {
        let Some(pointer) = reference.as_str().and_then(|text| text.strip_prefix('#')) else {
            return UNKNOWN;
        };
        if let Some(&size) = self.references.get(pointer) {
            return size;
        }
        self.references.insert(pointer, Size { nested: true, recursive: true, ..LEAF });
        let size =
            self.root.pointer(pointer).map_or(UNKNOWN, |target| self.size(target, depth + 1));
        self.references.insert(pointer, size);
        size
    }
}

fn constant(value: &Value) -> Size {
    let nested = |items: &mut dyn Iterator<Item = Size>| Size {
        nested: true,
        ..items.fold(LEAF, Size::plus)
    };
    let text = |text: &str| Size { bytes: SCHEMA_BYTES + 4.0 * text.len() as f64, ..LEAF };
    match value {
        Value::Array(items) => nested(&mut items.iter().map(constant)),
        Value::Object(fields) => {
            nested(&mut fields.iter().map(|(name, item)| text(name).plus(constant(item))))
        }
        _ => text(value.as_str().unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_multiplies_is_large() {
        let child = json!({"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}], "default": null});
        let node = json!({"type": "object", "properties": {"left": child, "right": child}});
        let tree = json!({"$defs": {"node": node}, "$ref": "#/$defs/node", "type": "object"});
        assert!(compiling_bytes(&tree) < 2e4);

        let choice = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
        assert!(compiling_bytes(&json!({"allOf": vec![choice; 20]})) > 1e9);
        let crossed = json!({"$defs": {"node": node}, "allOf": [child, child]});
        assert_eq!(compiling_bytes(&crossed), f64::INFINITY);
    }
}
