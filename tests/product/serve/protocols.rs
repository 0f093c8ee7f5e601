//! OpenAI's Responses and Anthropic's Messages.

use serde_json::{Value, json};

use super::client::Server;
use super::formats::reciter;
use super::refusals::assert_refused;
use super::{CHAT, joined};
use crate::gguf::text;
use crate::program::Fixture;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// A model that reasons, speaks and calls, with a template that shows every part of a conversation.
fn agent() -> Fixture {
    let call = r#"<tool_call>{"name": "n__f", "arguments": {"input": "é"}}</tool_call>"#;
    let mut file = reciter("", &format!("<think>Hm.</think>Wait.{call}"));
    let template = "{# <think> <tool_call> #}{{ enable_thinking }}{{ reasoning_effort }}\
        {% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters | length }}{% endfor %}\
        {% for m in messages %}[{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning_content }} {{ m.content }}\
        {% for c in m.tool_calls or [] %}{{ c.id }}<tool_call>{{ c.function | tojson }}{% endfor %}]{% endfor %}#";
    file.set("tokenizer.chat_template", text(template));
    Fixture::new(&file)
}

/// Asserts that a request gives the very prompt of one conversation in OpenAI's chat.
fn assert_translated(route: &str, counter: &str, request: &Value) {
    let call = json!({"id": "c1", "function": {"name": "f", "arguments": {"a": 1}}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "S"},
            {"role": "user", "content": "U"},
            {"role": "assistant", "reasoning": "R", "content": "C", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "T"},
            {"role": "user", "content": "V"},
        ],
        "tools": [{"function": {"name": "f", "parameters": {"type": "object"}}}],
        "reasoning_effort": "high",
    });
    let fixture = agent();
    let server = Server::start(&fixture, "");
    server.post(route, request);
    let usage = server.post(CHAT, &chat)["usage"].take();
    let count = usage["prompt_tokens"].as_u64().unwrap();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], count - 1);
    assert_eq!(server.post(counter, request)["input_tokens"], count);
}

fn kinds(events: &[Value]) -> String {
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    kinds.dedup();
    kinds.join(" ")
}

#[test]
fn a_request_for_a_response_is_a_chat() {
    let request = json!({
        "instructions": "S",
        "input": [
            {"role": "user", "content": "U"},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "C"}]},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": r#"{"a": 1}"#},
            {"type": "function_call_output", "call_id": "c1", "output": "T"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "V"}]},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}, {"type": "web_search"}],
        "reasoning": {"effort": "high", "summary": "auto"},
    });
    assert_translated(RESPONSES, "/v1/responses/input_tokens", &request);
}

#[test]
fn a_request_for_a_message_is_a_chat() {
    let block = |text| json!({"type": "text", "text": text});
    let request = json!({
        "system": [block("x-anthropic-billing-header: cch=1;"), block("S")],
        "messages": [
            {"role": "user", "content": "U"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "R", "signature": "x"},
                block("C"),
                {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": [block("T")]},
                block("V"),
            ]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}, {"type": "web_search_1", "name": "w"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
    });
    assert_translated(MESSAGES, "/v1/messages/count_tokens", &request);
}

#[test]
fn a_response_has_an_item_for_each_part() {
    let fixture = agent();
    let server = Server::start(&fixture, "-a tiny");
    let mut request =
        json!({"model": "other", "input": "?", "tools": [{"type": "function", "name": "n__f"}]});
    let events = server.stream(RESPONSES, &request);
    let item = |text: &str| {
        format!(
            "output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done"
        )
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    let expected =
        ["created in_progress", &item("reasoning_text"), &item("output_text"), call, "completed"];
    assert_eq!(kinds(&events).replace("response.", ""), expected.join(" "));
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    assert_eq!(joined(&events, &["/delta"]), r#"Hm.Wait.{"input":"é"}"#);
    for reply in [&events[events.len() - 1]["response"], &server.post(RESPONSES, &request)] {
        let texts = joined(
            reply["output"].as_array().unwrap(),
            &["/content/0/text", "/name", "/arguments"],
        );
        assert_eq!([&reply["model"], &reply["status"]], ["tiny", "completed"]);
        assert_eq!(texts, r#"Hm.Wait.n__f{"input":"é"}"#);
        assert_eq!(reply["usage"]["output_tokens_details"]["reasoning_tokens"], 2);
    }

    request["tools"] =
        json!([{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}]);
    let call = server.post(RESPONSES, &request)["output"][2].take();
    let fields = ["type", "namespace", "name", "input"].map(|key| &call[key]);
    assert_eq!(fields, ["custom_tool_call", "n", "f", "é"]);

    request["max_output_tokens"] = 2.into();
    let last = server.stream(RESPONSES, &request).pop().unwrap();
    let reason = &last["response"]["incomplete_details"]["reason"];
    assert_eq!([&last["type"], reason], ["response.incomplete", "max_output_tokens"]);
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 12}});
    let reply = server.post(RESPONSES, &json!({"input": "?", "text": {"format": format}}));
    assert_eq!(reply["output"][1]["content"][0]["text"], "12");
}

#[test]
fn a_message_has_a_block_for_each_part() {
    let fixture = agent();
    let server = Server::start(&fixture, "");
    let mut request =
        json!({"messages": [{"role": "user", "content": "?"}], "tools": [{"name": "n__f"}]});
    let events = server.stream(MESSAGES, &request);
    let blocks = "content_block_start content_block_delta content_block_stop ".repeat(3);
    assert_eq!(kinds(&events), format!("message_start {blocks}message_delta message_stop"));
    let places = [
        "/delta/thinking",
        "/delta/text",
        "/content_block/name",
        "/delta/partial_json",
        "/delta/stop_reason",
    ];
    assert_eq!(joined(&events, &places), r#"Hm.Wait.n__f{"input":"é"}tool_use"#);

    let reply = server.post(MESSAGES, &request);
    let parts = joined(
        reply["content"].as_array().unwrap(),
        &["/type", "/thinking", "/text", "/input/input"],
    );
    assert_eq!(
        [&json!(parts), &reply["stop_reason"]],
        ["thinkingHm.textWait.tool_useé", "tool_use"]
    );
    let total = events[0]["message"]["usage"]["input_tokens"].as_u64().unwrap();
    assert_eq!(
        [&reply["usage"]["input_tokens"], &reply["usage"]["cache_read_input_tokens"]],
        [1, total - 1]
    );

    request["stop_sequences"] = json!(["it."]);
    let reply = server.post(MESSAGES, &request);
    assert_eq!([&reply["stop_reason"], &reply["stop_sequence"]], ["stop_sequence", "it."]);
    request["max_tokens"] = 1.into();
    assert_eq!(server.post(MESSAGES, &request)["stop_reason"], "max_tokens");
}

#[test]
fn what_neither_can_do_is_refused_in_its_own_shape() {
    let fixture = agent();
    let server = Server::start(&fixture, "");
    let turn = |content| json!([{"role": "user", "content": content}]);
    for (route, name, value, expected) in [
        (RESPONSES, "input", json!(null), "input is required"),
        (RESPONSES, "input", turn(json!([{"type": "input_image"}])), "input_image"),
        (RESPONSES, "input", json!([{"type": "item_reference"}]), "item_reference"),
        (RESPONSES, "previous_response_id", json!("resp_1"), "stores nothing"),
        (RESPONSES, "tool_choice", json!({"type": "function", "name": "g"}), "tool_choice"),
        (MESSAGES, "messages", json!([]), "empty"),
        (MESSAGES, "messages", turn(json!([{"type": "image"}])), "image"),
        (
            MESSAGES,
            "messages",
            turn(json!("x".repeat(600))),
            "prompt is too long: 610 tokens > 512",
        ),
        (MESSAGES, "tool_choice", json!({"type": "any"}), "tool_choice"),
        (MESSAGES, "max_tokens", json!("many"), "max_tokens"),
    ] {
        let mut body = json!({"input": "?", "messages": turn(json!("?")), "stream": true});
        body[name] = value;
        assert_refused(route, server.try_post(route, &body), 400, expected);
    }
}
