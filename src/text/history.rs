//! Reshaping a conversation for the templates that would refuse it or lose a part of it.
//!
//! Messages come in OpenAI's shape, but with a string as content and an object as arguments.

use std::collections::VecDeque;

use serde_json::{Value, json};

type Adapter = fn(&mut Vec<Value>);

/// Each applies to a template that contains all of its marks.
const ADAPTERS: [(&[&str], Adapter); 6] = [
    (&["<|channel|>", "message.thinking"], rename_reasoning),
    (&["[THINK]", "'thinking'"], move_reasoning_into_content),
    (&["<|tool_call>"], add_missing_ids),
    (&["[TOOL_CALLS]", "length != 9"], use_ids_of_nine),
    (&["<｜tool▁sep｜>", "['arguments'] + "], quote_arguments),
    (&["only supports single tool-calls"], split_calls),
];

const GRANITE_CALLS: &str = "<|tool_call|>";

/// Fits `messages` and `tools` to the template with this `source`.
pub fn adapt(source: &str, messages: &mut Vec<Value>, tools: &mut [Value]) {
    for (marks, adapter) in ADAPTERS {
        if marks.iter().all(|mark| source.contains(mark)) {
            adapter(messages);
        }
    }
    if source.contains(GRANITE_CALLS) && !source.contains("tool_calls") {
        messages.iter_mut().for_each(spell_out_calls);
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
fn rename_reasoning(messages: &mut Vec<Value>) {
    for message in messages {
        let Some(reasoning) = take_reasoning(message) else { continue };
        message["thinking"] = reasoning;
        if !calls_of(message).is_empty() {
            message["content"] = "".into();
        }
    }
}

/// Mistral's templates take the reasoning as a part of the content.
fn move_reasoning_into_content(messages: &mut Vec<Value>) {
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
fn add_missing_ids(messages: &mut Vec<Value>) {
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
fn use_ids_of_nine(messages: &mut Vec<Value>) {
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
fn quote_arguments(messages: &mut Vec<Value>) {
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

/// Llama 3's template refuses two calls in one message, so each gets its own, before its result.
fn split_calls(messages: &mut Vec<Value>) {
    let mut rest = VecDeque::from(std::mem::take(messages));
    while let Some(mut message) = rest.pop_front() {
        if calls_of(&mut message).len() < 2 {
            messages.push(message);
            continue;
        }
        for call in calls_of(&mut message) {
            let mut results = rest.iter().take_while(|next| next["role"] == "tool").peekable();
            let first = results.peek().map(|_| 0);
            let own = results.position(|result| result["tool_call_id"] == call["id"]);
            messages.push(json!({"role": "assistant", "content": "", "tool_calls": [call.take()]}));
            messages.extend(own.or(first).and_then(|at| rest.remove(at)));
        }
    }
}

/// Granite 3's template would leave earlier calls out, so they go into the content.
fn spell_out_calls(message: &mut Value) {
    let calls: Vec<_> = calls_of(message).iter().map(|call| call["function"].to_string()).collect();
    if !calls.is_empty() {
        let content = message["content"].as_str().unwrap_or_default();
        message["content"] = format!("{content}{GRANITE_CALLS}[{}]", calls.join(", ")).into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A turn with two calls, and their results in the opposite order.
    fn adapted(source: &str, ids: [Value; 2]) -> Vec<Value> {
        let call = |name, id| json!({"id": id, "function": {"name": name, "arguments": {"a": 1}}});
        let calls = [call("f", &ids[0]), call("g", &ids[1])];
        let mut messages = vec![
            json!({"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": calls}),
            json!({"role": "tool", "content": "2", "tool_call_id": ids[1]}),
            json!({"role": "tool", "content": "1", "tool_call_id": ids[0]}),
        ];
        adapt(source, &mut messages, &mut []);
        messages
    }

    fn with_ids(source: &str) -> Vec<Value> {
        adapted(source, ["call_one_of_ours".into(), "nine9nine".into()])
    }

    #[test]
    fn reasoning_and_arguments_go_where_the_template_looks() {
        assert_eq!(with_ids("<|channel|> message.thinking")[0]["thinking"], "R");
        assert_eq!(with_ids("[THINK] 'thinking'")[0]["content"][0]["thinking"], "R");
        let deepseek = &with_ids("<｜tool▁sep｜> ['arguments'] + ")[0];
        assert_eq!(deepseek["tool_calls"][1]["function"]["arguments"], r#"{"a":1}"#);
        assert!(deepseek["content"].is_null());
        let untouched = &with_ids("no tools")[0];
        assert_eq!([&untouched["content"], &untouched["reasoning_content"]], ["", "R"]);
    }

    #[test]
    fn results_stay_with_their_calls() {
        let mistral = with_ids("[TOOL_CALLS] length != 9");
        let calls = &mistral[0]["tool_calls"];
        assert_eq!(calls[0]["id"].as_str().unwrap().len(), 9);
        assert_eq!(calls[0]["id"], mistral[2]["tool_call_id"]);
        assert_eq!([&calls[1]["id"], &mistral[1]["tool_call_id"]], ["nine9nine"; 2]);

        let gemma = adapted("<|tool_call>", [Value::Null, Value::Null]);
        assert_eq!(gemma[0]["tool_calls"][1]["id"], gemma[2]["tool_call_id"]);
        assert_ne!(gemma[1]["tool_call_id"], gemma[2]["tool_call_id"]);

        let llama = with_ids("only supports single tool-calls");
        let name = |at: usize| &llama[at]["tool_calls"][0]["function"]["name"];
        let order = [name(0), &llama[1]["content"], name(2), &llama[3]["content"]];
        assert_eq!(order, ["f", "1", "g", "2"]);
    }
}
