//! Reshaping a conversation for the templates that would refuse it or lose a part of it.
//!
//! Messages come in OpenAI's shape, but with a string as content and an object as arguments.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::{CallFormat, Habits};
use crate::error::{Result, fail};

type Adapter = fn(&mut [Value]);

/// Each applies to a template that contains all of its marks.
const ADAPTERS: [(&[&str], Adapter); 5] = [
    (&["<|channel|>", "message.thinking"], rename_reasoning),
    (&["[THINK]", "'thinking'"], move_reasoning_into_content),
    (&["<|tool_call>"], add_missing_ids),
    (&["[TOOL_CALLS]", "length != 9"], use_ids_of_nine),
    (&["<｜tool▁sep｜>", "['arguments'] + "], quote_arguments),
];

/// Moves all that a template with these `habits` would drop to where it is shown, or refuses it.
/// `format` is that of the model's calls, if they can be read.
pub fn rearrange(
    habits: &Habits,
    format: Option<&CallFormat>,
    messages: &mut Vec<Value>,
    tools: &[Value],
) -> Result<()> {
    if !tools.is_empty() {
        let Some(format) = format else {
            fail!(
                Unsupported,
                "this model does not support tools in a format that nibmul can read"
            );
        };
        if !habits.tools {
            describe_tools(format, messages, tools);
        }
    }
    if !habits.results && messages.iter().any(|message| message["role"] == "tool") {
        fail!(Unsupported, "this model does not support tools: its template shows no results");
    }
    order_results(messages);
    if habits.call && !habits.two_calls {
        split_calls(messages);
    }
    for message in messages.iter_mut().filter(|message| message["tool_calls"].is_array()) {
        let is_shown =
            if message["content"] == "" { habits.call } else { habits.call_beside_content };
        match format {
            _ if is_shown => {}
            Some(format) => spell_out_calls(format, message),
            None => {
                fail!(Unsupported, "this model does not support tools: its template shows no calls")
            }
        }
    }
    place_system_messages(habits, messages);
    Ok(())
}

/// Gives the parts of `messages` and `tools` the names and shapes that this template expects.
pub fn rename_parts(source: &str, messages: &mut [Value], tools: &mut [Value]) {
    for (marks, adapter) in ADAPTERS {
        if marks.iter().all(|mark| source.contains(mark)) {
            adapter(messages);
        }
    }
    if !source.contains("reasoning_content") {
        for message in messages {
            let Some(reasoning) = take_reasoning(message) else { continue };
            (message["thinking"], message["reasoning"]) = (reasoning.clone(), reasoning);
        }
    }
    // Harmony's template fails on a function with no description, which clients may leave out.
    if source.contains("+ tool.description") {
        let descriptions = tools.iter_mut().map(|tool| &mut tool["function"]["description"]);
        descriptions.filter(|text| text.is_null()).for_each(|text| *text = "".into());
    }
}

/// Gemma 4's template opens no turn for the model after calls that came with content.
pub fn open_turn(source: &str, prompt: &mut String) {
    if source.contains("<|turn>model") && prompt.ends_with("<turn|>\n") {
        *prompt += "<|turn>model\n";
    }
}

fn calls_of(message: &mut Value) -> &mut [Value] {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).map_or(&mut [], |calls| calls)
}

fn take_reasoning(message: &mut Value) -> Option<Value> {
    message.as_object_mut()?.shift_remove("reasoning_content")
}

/// Harmony's template reads `thinking`, and refuses a call that has both that and content.
fn rename_reasoning(messages: &mut [Value]) {
    for message in messages {
        let Some(reasoning) = take_reasoning(message) else { continue };
        message["thinking"] = reasoning;
        if !calls_of(message).is_empty() {
            message["content"] = "".into();
        }
    }
}

/// Mistral's templates take the reasoning as a part of the content.
fn move_reasoning_into_content(messages: &mut [Value]) {
    for message in messages {
        if message["role"] != "assistant" {
            continue;
        }
        let Some(reasoning) = take_reasoning(message) else { continue };
        message["content"] = json!([
            {"type": "thinking", "thinking": reasoning},
            {"type": "text", "text": message["content"].take()},
        ]);
    }
}

/// Ollama's clients send no ids, and give the results in the order of the calls.
fn add_missing_ids(messages: &mut [Value]) {
    let (mut count, mut unanswered) = (0, VecDeque::new());
    for message in messages {
        if message["role"] != "tool" {
            unanswered.clear();
        } else if let Some(id) = unanswered.pop_front()
            && message["tool_call_id"].is_null()
        {
            message["tool_call_id"] = id;
        }
        for call in calls_of(message) {
            count += 1;
            if call["id"].is_null() {
                call["id"] = format!("call{count:05}").into();
            }
            unanswered.push_back(call["id"].clone());
        }
    }
}

/// Mistral's older templates refuse an id of any other length.
fn use_ids_of_nine(messages: &mut [Value]) {
    add_missing_ids(messages);
    let fit = |id: &mut Value| {
        let Some(text) = id.as_str().filter(|text| text.chars().count() != 9) else { return };
        // The hash is fixed, so that the next turn's prompt begins with this one.
        let hash =
            text.bytes().fold(0u64, |hash, byte| (hash * 257 + u64::from(byte)) % 68_719_476_731);
        *id = format!("{hash:09x}").into();
    };
    for message in messages {
        message.get_mut("tool_call_id").map(fit);
        calls_of(message).iter_mut().for_each(|call| fit(&mut call["id"]));
    }
}

/// DeepSeek's own templates want arguments as text, and no content at all beside calls.
fn quote_arguments(messages: &mut [Value]) {
    for message in messages {
        for call in calls_of(message) {
            let arguments = &mut call["function"]["arguments"];
            *arguments = arguments.to_string().into();
        }
        if !calls_of(message).is_empty() && message["content"] == "" {
            message["content"] = Value::Null;
        }
    }
}

fn append_content(message: &mut Value, gap: &str, text: &str) {
    match &mut message["content"] {
        Value::String(content) if !content.is_empty() => content.extend([gap, text]),
        content => *content = text.into(),
    }
}

/// Lists the tools in the system message, for templates such as DeepSeek-V3's and R1's.
fn describe_tools(format: &CallFormat, messages: &mut Vec<Value>, tools: &[Value]) {
    let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = format.write(&[&json!({"name": "NAME", "arguments": {"KEY": "VALUE"}})]);
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let text = format!("You can call these tools:\n{list}\nWrite a call like this:\n{example}");
    append_content(&mut messages[0], "\n\n", &text);
}

/// Most templates show no ids, so the model pairs results with calls by their order.
fn order_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let Some((caller, results)) = turn.split_first_mut() else { continue };
        let ids = calls_of(caller).iter().map(|call| call["id"].as_str());
        let places: HashMap<_, _> = ids.zip(0..).filter_map(|(id, at)| Some((id?, at))).collect();
        let place = |result: &Value| places.get(result["tool_call_id"].as_str()?).copied();
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_cached_key(place);
        }
    }
}

/// Gives each call a message of its own, before its result. Llama 3's template refuses a second
/// call, and gpt-oss's drops it.
fn split_calls(messages: &mut Vec<Value>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if calls_of(&mut message).len() < 2 {
            messages.push(message);
            continue;
        }
        let calls = Vec::from_iter(calls_of(&mut message).iter_mut().map(Value::take));
        for call in calls {
            message["tool_calls"] = json!([call]);
            messages.push(message);
            messages.extend(rest.next_if(|next| next["role"] == "tool"));
            message = json!({"role": "assistant", "content": ""});
        }
    }
}

/// Puts a message's calls into its content, as the model wrote them.
fn spell_out_calls(format: &CallFormat, message: &mut Value) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let calls = calls.iter().filter_map(Value::as_array).flatten();
    append_content(
        message,
        "",
        &format.write(&Vec::from_iter(calls.map(|call| &call["function"]))),
    );
}

/// A system message that the template has no place for joins the first, or becomes the user's.
/// A late one stays where it is, so that the prompt still begins as the last one did.
fn place_system_messages(habits: &Habits, messages: &mut Vec<Value>) {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    let is_in_loop = messages.last().is_some_and(|last| last["role"] == "tool");
    let shows_first = if is_in_loop { habits.system_in_tool_loop } else { habits.system };
    for (at, message) in messages.iter_mut().enumerate() {
        let is_shown = if at < leading { shows_first } else { habits.late_system };
        if message["role"] == "system" && !is_shown {
            message["role"] = "user".into();
        }
    }
    messages.dedup_by(|next, last| {
        let is_apart = match last["role"].as_str() {
            Some("system") => habits.two_systems,
            Some("user") => habits.two_users,
            _ => true,
        };
        let joins = !is_apart && next["role"] == last["role"];
        if joins {
            append_content(last, "\n\n", next["content"].as_str().unwrap_or_default());
        }
        joins
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A turn with two calls, and their results in the opposite order.
    fn turn(ids: [Value; 2]) -> Vec<Value> {
        let call = |name, id| json!({"id": id, "function": {"name": name, "arguments": {"a": 1}}});
        let calls = [call("f", &ids[0]), call("g", &ids[1])];
        vec![
            json!({"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": calls}),
            json!({"role": "tool", "content": "2", "tool_call_id": ids[1]}),
            json!({"role": "tool", "content": "1", "tool_call_id": ids[0]}),
        ]
    }

    fn renamed(source: &str, ids: [Value; 2]) -> Vec<Value> {
        let mut messages = turn(ids);
        rename_parts(source, &mut messages, &mut []);
        messages
    }

    fn with_ids(source: &str) -> Vec<Value> {
        renamed(source, ["call_one_of_ours".into(), "nine9nine".into()])
    }

    #[test]
    fn reasoning_and_arguments_go_where_the_template_looks() {
        assert_eq!(with_ids("<|channel|> message.thinking")[0]["thinking"], "R");
        assert_eq!(with_ids("message.reasoning")[0]["reasoning"], "R");
        assert_eq!(with_ids("[THINK] 'thinking'")[0]["content"][0]["thinking"], "R");
        let deepseek = &with_ids("<｜tool▁sep｜> ['arguments'] + ")[0];
        assert_eq!(deepseek["tool_calls"][1]["function"]["arguments"], r#"{"a":1}"#);
        assert!(deepseek["content"].is_null());
        let untouched = &with_ids("reasoning_content")[0];
        assert_eq!([&untouched["content"], &untouched["reasoning_content"]], ["", "R"]);
    }

    #[test]
    fn results_stay_with_their_calls() {
        let mistral = with_ids("[TOOL_CALLS] length != 9");
        let calls = &mistral[0]["tool_calls"];
        assert_eq!(calls[0]["id"].as_str().unwrap().len(), 9);
        assert_eq!(calls[0]["id"], mistral[2]["tool_call_id"]);
        assert_eq!([&calls[1]["id"], &mistral[1]["tool_call_id"]], ["nine9nine"; 2]);

        let gemma = renamed("<|tool_call>", [Value::Null, Value::Null]);
        assert_eq!(gemma[0]["tool_calls"][1]["id"], gemma[2]["tool_call_id"]);
        assert_ne!(gemma[1]["tool_call_id"], gemma[2]["tool_call_id"]);

        let mut split = turn(["a".into(), "b".into()]);
        order_results(&mut split);
        split_calls(&mut split);
        let name = |at: usize| &split[at]["tool_calls"][0]["function"]["name"];
        let order = [name(0), &split[1]["content"], name(2), &split[3]["content"]];
        assert_eq!(order, ["f", "1", "g", "2"]);
        assert_eq!(split[0]["reasoning_content"], "R");
    }
}
