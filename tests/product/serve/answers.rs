//! Stop strings, reasoning, schemas and tool calls.

use serde_json::{Value, json};

use super::client::Server;
use super::samples::{SAMPLES, Sample};
use super::{ROUTES, body, content, joined, reasoning_model, scripted};
use crate::models::model;
use crate::program::Fixture;

#[test]
fn a_stop_string_is_never_partly_sent_and_a_false_start_is() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    for route in ROUTES {
        for (stop, expected) in [("éYZ", "WX"), ("éYQ", "WXéYZ!"), ("Z!?", "WXéYZ!")] {
            let mut settings = scripted("WXéYZ!".as_bytes());
            settings["stop"] = json!(["never", stop]);
            let body = body(route, "hi", settings);
            let whole = server.post(route, &body);
            if route == "/completion" {
                assert_eq!(whole["stopping_word"], if expected == "WX" { stop } else { "" });
            }
            assert_eq!(
                [content(&server.stream(route, &body)), content(&[whole])],
                [expected; 2],
                "{route}"
            );
        }
    }
}

#[test]
fn reasoning_that_the_template_opened_is_kept_apart() {
    let fixture = Fixture::new(&reasoning_model("llama", ""));
    let server = Server::start(&fixture, "");
    let places = [
        "/thinking",
        "/message/thinking",
        "/choices/0/delta/reasoning_content",
        "/choices/0/message/reasoning_content",
    ];
    for route in &ROUTES[2..] {
        let mut body = body(route, "hi", scripted(b"WX| YZ"));
        for events in [server.stream(route, &body), vec![server.post(route, &body)]] {
            assert_eq!([joined(&events, &places), content(&events)], ["WX", "YZ"], "{route}");
        }
        match route.starts_with("/api") {
            true => body["think"] = false.into(),
            false => body["reasoning_effort"] = "none".into(),
        }
        assert_eq!(content(&[server.post(route, &body)]), "WX</think> YZ");
    }
}

fn schema() -> Value {
    let properties = json!({
        "unit": {"enum": ["7", "kelvin"]},
        "days": {"$ref": "#/$defs/days"},
    });
    json!({
        "type": "object",
        "properties": properties,
        "required": ["unit", "days"],
        "additionalProperties": false,
        "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
    })
}

#[track_caller]
fn assert_fits(value: &Value) {
    let fits = matches!(value["unit"].as_str(), Some("7" | "kelvin"))
        && matches!(value["days"].as_u64(), Some(1..=9));
    assert!(fits && value.as_object().unwrap().len() == 2, "{value}");
}

#[test]
fn a_schema_holds_on_every_route_once_the_reasoning_is_over() {
    let fixture = Fixture::new(&reasoning_model("llama", ""));
    let server = Server::start(&fixture, "--draft ngram");
    for route in ROUTES {
        let mut settings = scripted(b"WX|");
        settings["max_tokens"] = 100.into();
        let mut body = body(route, "hi", settings);
        match route {
            "/completion" => body["json_schema"] = schema(),
            "/api/generate" | "/api/chat" => body["format"] = schema(),
            _ => {
                body["response_format"] =
                    json!({"type": "json_schema", "json_schema": {"schema": schema()}})
            }
        }
        assert_fits(&serde_json::from_str(&content(&server.stream(route, &body))).unwrap());
    }
}

#[test]
fn calls_are_forced_and_read_in_each_format() {
    let tool =
        |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    for Sample { marks: format, before_content, .. } in SAMPLES {
        let fixture = Fixture::new(&reasoning_model("llama", format));
        let server = Server::start(&fixture, "");
        let ask = |route: &str, choice: Value| {
            let mut body = body(route, "hi", json!({"seed": 1, "logit_bias": [["7", 20]]}));
            (body["tools"], body["tool_choice"]) = (json!([tool("f"), tool("g")]), choice);
            (body["parallel_tool_calls"], body["think"]) = (false.into(), false.into());
            body
        };
        let named = ask(ROUTES[2], json!({"type": "function", "function": {"name": "g"}}));
        let choice = &server.post(ROUTES[2], &named)["choices"][0];
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!([&choice["finish_reason"], &function["name"]], ["tool_calls", "g"], "{choice}");
        assert_fits(&serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap());
        let events = server.stream(ROUTES[2], &named);
        assert_eq!(&events[1]["choices"][0]["delta"]["tool_calls"][0]["function"], function);
        assert_eq!(content(&events), "");

        let reply = server.post("/api/chat", &ask("/api/chat", "required".into()));
        assert_fits(&reply["message"]["tool_calls"][0]["function"]["arguments"]);
        let mut free = ask(ROUTES[2], "auto".into());
        free["tools"][0]["function"]["strict"] = true.into();
        (free["max_tokens"], free["logit_bias"]) =
            ((before_content.len() + 3).into(), json!([["7", 100]]));
        assert_eq!(content(&[server.post(ROUTES[2], &free)]), "777");
    }
}

#[test]
fn earlier_calls_reach_a_template_that_would_drop_them() {
    let fixture = Fixture::new(&reasoning_model("llama", "<|tool_call|>"));
    let call = json!({"id": "1", "function": {"name": "f", "arguments": r#"{"a":1}"#}});
    let messages = json!([
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]);
    let reply = Server::start(&fixture, "").post("/apply-template", &json!({"messages": messages}));
    let expected =
        "a:<|tool_call|>[{\"name\":\"f\",\"arguments\":{\"a\":1}}]<end>t:2<end>a:<think>\n";
    assert_eq!(reply["prompt"], expected);
}
