//! One message, in OpenAI's words or Ollama's, in the shape that templates want.

use serde_json::{Map, Value, json};

use super::failure::{Failure, Result, refuse};
use super::fields::{Fields, parsed_bytes, read};

/// Its content becomes a string, and a call's arguments an object.
pub fn message(mut fields: Fields, json_room: &mut usize) -> Result<Value> {
    fields.unsupported(&["images", "audio", "function_call"])?;
    let role = fields.require::<String>("role")?.to_ascii_lowercase();
    let content = text("content", fields.value("content"))?;
    let role = if role == "developer" { "system" } else { &role };
    let mut message = json!({"role": role, "content": content});
    for (name, known_as) in [
        ("reasoning_content", "reasoning_content"),
        ("reasoning", "reasoning_content"),
        ("thinking", "reasoning_content"),
        ("name", "name"),
        ("tool_name", "name"),
        ("tool_call_id", "tool_call_id"),
    ] {
        if let Some(text) = fields.text(name)? {
            message[known_as] = text.into();
        }
    }
    let calls: Vec<Fields> = fields.or_default("tool_calls")?;
    if !calls.is_empty() {
        message["tool_calls"] =
            calls.into_iter().map(|fields| call(fields, json_room)).collect::<Result<_>>()?;
    }
    Ok(message)
}

/// The text of the field `name`, which is a string or a list of parts.
pub fn text(name: &str, content: Option<Value>) -> Result<String> {
    match content {
        Some(Value::Array(parts)) => {
            Ok(parts.iter().map(text_part).collect::<Result<Vec<_>>>()?.join("\n"))
        }
        Some(content) => read(name, content),
        None => Ok(String::new()),
    }
}

fn text_part(part: &Value) -> Result<&str> {
    const KINDS: [&str; 6] =
        ["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"];
    match part["text"].as_str().or(part["refusal"].as_str()) {
        Some(text) if KINDS.iter().any(|&kind| part["type"] == kind) => Ok(text),
        _ => refuse!("nibmul supports only content of type text, not {}", part["type"]),
    }
}

/// Adds `text` to a field of `message`, in a paragraph of its own.
pub fn append(message: &mut Value, name: &str, text: String) {
    match &mut message[name] {
        _ if text.is_empty() => {}
        Value::String(old) if !old.is_empty() => old.extend(["\n\n", &text]),
        field => *field = text.into(),
    }
}

pub fn append_call(message: &mut Value, id: String, name: String, arguments: Value) {
    let mut call = json!({"id": id, "function": {"name": name}});
    call["function"]["arguments"] = arguments;
    match &mut message["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        field => *field = vec![call].into(),
    }
}

/// A tool, from the `fields` of its function. Only those that a template should show are kept.
pub fn tool(fields: &mut Fields, parameters: Option<Value>) -> Result<Value> {
    let mut function = json!({"name": fields.require::<String>("name")?});
    function["description"] = fields.or_default::<String>("description")?.into();
    function["parameters"] = parameters.unwrap_or(json!({"type": "object", "properties": {}}));
    if fields.or_default("strict")? {
        function["strict"] = true.into();
    }
    Ok(Value::from_iter([("type", "function".into()), ("function", function)]))
}

/// OpenAI's arguments are JSON within a string, so parsing them takes from `json_room`.
fn call(mut fields: Fields, json_room: &mut usize) -> Result<Value> {
    let mut function: Fields = fields.require("function")?;
    let arguments: Map<_, _> = match function.value("arguments").filter(|given| given != "") {
        Some(Value::String(text)) => {
            let left = json_room.checked_sub(parsed_bytes(text.as_bytes()));
            *json_room =
                left.ok_or_else(|| Failure::too_large("the calls have too many values"))?;
            serde_json::from_str(&text)
                .map_err(|error| Failure::invalid(format!("in arguments: {error}")))?
        }
        Some(arguments) => read("arguments", arguments)?,
        None => Map::new(),
    };
    let (id, name) = (fields.text("id")?, function.require::<String>("name")?);
    let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
    call["function"]["arguments"] = arguments.into();
    Ok(call)
}
