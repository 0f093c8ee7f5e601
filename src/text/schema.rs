//! What a function's JSON schema says about its parameters, through `$ref` and choices.

use std::collections::HashSet;

use serde_json::Value;

/// The schemas that one question may visit. References can form cycles, and can multiply.
const MOST_VISITS: usize = 256;
const MOST_SIGNATURES: usize = 16;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const ANY: Self = Self(0x7F);
    const STRING: Self = Self(1);

    fn named(name: &str) -> Self {
        Self(match &*name.to_ascii_lowercase() {
            "string" => Self::STRING.0,
            "integer" => 2,
            "number" => 2 | 4,
            "boolean" => 8,
            "null" => 16,
            "array" => 32,
            "object" => 64,
            _ => Self::ANY.0,
        })
    }

    fn of_value(value: &Value) -> Self {
        Self::named(match value {
            Value::String(_) => "string",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::Bool(_) => "boolean",
            Value::Null => "null",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        })
    }

    /// The types that `schema`, which lies within `root`, allows.
    pub fn of(root: &Value, schema: &Value) -> Self {
        Walk { root, visits: 0 }.types(schema)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether a value between tags is written as bare text, and not as JSON.
    pub fn is_bare(self) -> bool {
        self != Self::ANY && self.and(Self::STRING) == Self::STRING
    }

    /// Whether bare text that also reads as this JSON `value` stands for the value.
    pub fn prefers(self, value: &Value) -> bool {
        let kind = Self::of_value(value);
        !self.is_bare() || kind != Self::STRING && self.and(kind) == kind
    }
}

/// One set of arguments that a function takes: the schemas that all apply to it.
#[derive(Clone)]
pub struct Signature<'a>(Vec<&'a Value>);

impl<'a> Signature<'a> {
    /// There are several if the schema of the `parameters` is a choice.
    pub fn all_of(parameters: &'a Value) -> Vec<Self> {
        let mut signatures = vec![Self(Vec::new())];
        Walk { root: parameters, visits: 0 }.extend(&mut signatures, parameters);
        signatures
    }

    /// Each parameter's name and schema.
    pub fn parameters(&self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        let mut seen = HashSet::new();
        let all = self.0.iter().filter_map(|schema| schema["properties"].as_object()).flatten();
        all.filter(move |(key, _)| seen.insert(*key))
    }

    pub fn requires(&self, key: &str) -> bool {
        self.0.iter().any(|schema| is_required(schema, key))
    }
}

/// Whether the schema of an object requires `key`.
pub fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key))
}

/// What the `$ref` of `schema` points to within `root`.
pub fn referent<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The only values that `schema` allows, if it lists them.
pub fn constants<'a>(root: &'a Value, schema: &'a Value) -> Option<&'a [Value]> {
    let chain = std::iter::successors(Some(schema), |schema| referent(root, schema));
    chain.take(MOST_VISITS).find_map(own_constants)
}

fn own_constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(list(schema, "enum"))
}

fn list<'a>(schema: &'a Value, keyword: &str) -> Option<&'a [Value]> {
    schema[keyword].as_array().map(Vec::as_slice)
}

struct Walk<'a> {
    root: &'a Value,
    visits: usize,
}

impl<'a> Walk<'a> {
    /// The other schemas that a value must fit, and those of which it must fit one.
    fn visit(&mut self, schema: &'a Value) -> (Vec<&'a Value>, &'a [Value]) {
        self.visits += 1;
        if self.visits > MOST_VISITS {
            return (Vec::new(), &[]);
        }
        let all = list(schema, "allOf").unwrap_or_default().iter().take(MOST_VISITS);
        let choices = list(schema, "anyOf").or(list(schema, "oneOf")).unwrap_or_default();
        (all.chain(referent(self.root, schema)).collect(), choices)
    }

    fn types(&mut self, schema: &'a Value) -> Types {
        let names = list(schema, "type").unwrap_or(std::slice::from_ref(&schema["type"]));
        let named = names.iter().filter_map(Value::as_str).map(Types::named).reduce(Types::or);
        let listed = own_constants(schema).unwrap_or_default().iter().take(MOST_VISITS);
        let listed = listed.map(Types::of_value).reduce(Types::or);
        let (all, choices) = self.visit(schema);
        let choices = choices.iter().take(MOST_VISITS).map(|choice| self.types(choice));
        let chosen = choices.reduce(Types::or);
        let others = all.into_iter().map(|other| self.types(other));
        let types = others.chain(named).chain(listed).chain(chosen).fold(Types::ANY, Types::and);
        // OpenAPI has a keyword of its own for this.
        if schema["nullable"] == true { types.or(Types::named("null")) } else { types }
    }

    /// Adds `schema` to each of the `signatures`.
    fn extend(&mut self, signatures: &mut Vec<Signature<'a>>, schema: &'a Value) {
        if self.visits >= MOST_VISITS {
            return;
        }
        let (all, choices) = self.visit(schema);
        signatures.iter_mut().for_each(|signature| signature.0.push(schema));
        all.into_iter().for_each(|other| self.extend(signatures, other));
        if !choices.is_empty() {
            let common = std::mem::take(signatures);
            for choice in choices.iter().take(MOST_SIGNATURES) {
                let mut narrowed = common.clone();
                self.extend(&mut narrowed, choice);
                signatures.extend(narrowed);
            }
            signatures.truncate(MOST_SIGNATURES);
        }
    }
}
