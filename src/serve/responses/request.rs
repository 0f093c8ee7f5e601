//! A request to the Responses API, in the words of OpenAI's chat.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::serve::failure::{Result, refuse};
use crate::serve::fields::{Fields, read};
use crate::serve::message;

/// The tools whose calls must be turned back. The model sees them all as plain functions.
#[derive(Default)]
pub struct Tools {
    /// Those that take free text, which the model gives as the one argument `input`.
    pub custom: BTreeSet<String>,
    /// The namespace and the own name of each function that is in one.
    pub namespaced: BTreeMap<String, (String, String)>,
}

pub fn translate(fields: &mut Fields) -> Result<Tools> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.value(name).is_some() {
            refuse!("nibmul stores nothing, so it does not support {name}: send all of the input");
        }
    }
    fields.unsupported(&["background", "top_logprobs"])?;
    fields.rename("max_output_tokens", "max_tokens");
    if let Some(format) = fields.or_default::<Fields>("text")?.value("format") {
        fields.set("response_format", format);
    }

    let system =
        fields.text("instructions")?.map(|text| json!({"role": "system", "content": text}));
    let mut messages = Vec::from_iter(system);
    match fields.require("input")? {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        items => {
            read::<Vec<Fields>>("input", items)?
                .into_iter()
                .try_for_each(|it| add_item(&mut messages, it))?;
        }
    }
    if messages.is_empty() {
        refuse!("input cannot be empty");
    }
    fields.set("messages", messages);

    let (mut tools, mut functions) = (Tools::default(), Vec::new());
    for tool in fields.or_default::<Vec<Fields>>("tools")? {
        tools.add(tool, None, &mut functions)?;
    }
    fields.set("tools", functions);
    match fields.value("tool_choice") {
        Some(choice) if choice["name"].is_string() => {
            fields.set("tool_choice", json!({"function": choice}))
        }
        choice => fields.set("tool_choice", choice),
    }
    Ok(tools)
}

/// The model knows a function in a namespace by both names.
fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

impl Tools {
    fn add(
        &mut self,
        mut tool: Fields,
        namespace: Option<&str>,
        functions: &mut Vec<Value>,
    ) -> Result<()> {
        let kind: String = tool.require("type")?;
        if kind == "namespace" && namespace.is_none() {
            let (name, inner): (String, Vec<Fields>) =
                (tool.require("name")?, tool.require("tools")?);
            return inner.into_iter().try_for_each(|tool| self.add(tool, Some(&name), functions));
        }
        // The others, such as web search, run at OpenAI. The model is not told of them.
        if kind != "function" && kind != "custom" {
            return Ok(());
        }
        let own: String = tool.require("name")?;
        let (name, mut parameters) = (full_name(namespace, &own), tool.value("parameters"));
        if kind == "custom" {
            let mut input = json!({"type": "string"});
            if let Some(grammar) = tool.or_default::<Fields>("format")?.text("definition")? {
                input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
            }
            let properties = json!({"input": input});
            parameters =
                Some(json!({"type": "object", "properties": properties, "required": ["input"]}));
            self.custom.insert(name.clone());
        }
        self.namespaced.extend(namespace.map(|namespace| (name.clone(), (namespace.into(), own))));
        tool.set("name", name);
        functions.push(message::tool(&mut tool, parameters)?);
        Ok(())
    }
}

/// The assistant's reasoning, text and calls are items of their own, and one message here.
fn add_item(messages: &mut Vec<Value>, mut item: Fields) -> Result<()> {
    let kind = item.text("type")?.unwrap_or("message".into());
    let role = if kind == "message" { item.require("role")? } else { String::from("assistant") };
    if role != "assistant" {
        let content = message::text("content", item.value("content"))?;
        messages.push(json!({"role": role, "content": content}));
        return Ok(());
    }
    if kind == "function_call_output" || kind == "custom_tool_call_output" {
        let id: String = item.require("call_id")?;
        let content = message::text("output", item.value("output"))?;
        messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
        return Ok(());
    }
    let mut turn = messages.pop_if(|last| last["role"] == role).unwrap_or(json!({"role": role}));
    match &*kind {
        "message" => {
            message::append(&mut turn, "content", message::text("content", item.value("content"))?)
        }
        "reasoning" => {
            let text =
                item.value("content").filter(|parts| *parts != json!([])).or(item.value("summary"));
            message::append(&mut turn, "reasoning_content", message::text("content", text)?);
        }
        "function_call" | "custom_tool_call" => {
            let (namespace, name) = (item.text("namespace")?, item.require::<String>("name")?);
            let arguments = match item.value("input") {
                Some(input) => json!({"input": input}),
                None => item.or_default("arguments")?,
            };
            let name = full_name(namespace.as_deref(), &name);
            message::append_call(&mut turn, item.require("call_id")?, name, arguments);
        }
        other => refuse!("nibmul does not support input of type {other:?}"),
    }
    messages.push(turn);
    Ok(())
}
