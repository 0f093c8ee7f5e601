//! Bad requests get each protocol's own error, and leave the server working.

use serde_json::{Value, json};

use super::client::{Reply, Server};
use super::{OTHER_ROUTES, ROUTES, body};
use crate::models::model;
use crate::program::Fixture;

#[track_caller]
pub fn assert_refused(route: &str, reply: Reply, status: u16, expected: &str) {
    let error = reply.json()["error"].take();
    let message = if route.starts_with("/api") { &error } else { &error["message"] };
    let is_expected = message.as_str().is_some_and(|message| message.contains(expected));
    assert!(reply.status == status && is_expected, "{route}, {expected}: {} {error}", reply.status);
    match &route[..3] {
        "/ap" => {}
        _ if route.starts_with("/v1/messages") => {
            assert!(reply.json()["type"] == "error" && error["type"].is_string());
        }
        "/v1" => assert!(error["type"].is_string() && error.get("param").is_some()),
        _ => assert!(error["type"].is_string() && error["code"] == status),
    }
}

#[test]
fn a_long_prompt_gets_both_numbers_on_every_route() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--ctx 50");
    for (route, tokens) in ROUTES.into_iter().zip([60, 60, 63, 63, 63]) {
        for stream in [false, true] {
            let mut body = body(route, &"x".repeat(60), json!({}));
            body["stream"] = stream.into();
            let expected = format!("has {tokens} tokens but the context holds 50");
            assert_refused(route, server.try_post(route, &body), 400, &expected);
        }
    }
    let error = &server.try_post("/completion", &json!({"prompt": vec![1; 51]})).json()["error"];
    assert_eq!([&error["n_prompt_tokens"], &error["n_ctx"]], [51, 50]);
    let narrow = body("/api/chat", &"x".repeat(20), json!({"num_ctx": 10}));
    assert_refused(
        "/api/chat",
        server.try_post("/api/chat", &narrow),
        400,
        "23 tokens but the context holds 10",
    );
    let full = server.post("/completion", &json!({"prompt": vec![1; 50], "ignore_eos": true}));
    assert_eq!((&full["tokens_predicted"], &full["truncated"]), (&json!(1), &json!(true)));
}

#[test]
fn malformed_json_wrong_types_and_what_we_cannot_do_are_named() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--max-body 4K");
    for route in ROUTES.into_iter().chain(OTHER_ROUTES) {
        let post = |text: &str| server.call(&format!("POST {route}"), "", text);
        for text in ["", "{\"prompt\": ", "[]", "7", &"[".repeat(300)] {
            assert_refused(route, post(text), 400, "not a JSON object");
        }
        assert_refused(route, post(&" ".repeat(500_000)), 413, "4096 bytes");
        assert_refused(route, server.call(&format!("GET {route}"), "", ""), 405, "GET");
        assert_refused(route, server.call(&format!("GET {route}/x"), "", ""), 404, "no route");
    }
    let every_token = Vec::from_iter((0..258).map(|token| json!([token, false])));
    for route in ROUTES {
        for (name, value, expected) in [
            ("temperature", json!("hot"), "temperature"),
            ("temperature", json!(-1), "temperature"),
            ("top_p", json!(2), "top-p"),
            ("max_tokens", json!(1.5), "max_tokens"),
            ("stop", json!([1]), "stop"),
            ("repeat_penalty", json!(0), "repeat_penalty"),
            ("logit_bias", json!({"258": 1}), "no token 258"),
            ("logit_bias", json!(every_token), "banned"),
            ("n", json!(2), "support n"),
            ("mirostat", json!(2), "mirostat"),
            ("min_keep", json!(2), "min_keep"),
            ("timings_per_token", json!(true), "timings_per_token"),
            ("n_probs", json!(21), "n_probs"),
            ("response_format", json!({"schema": {}}), "type"),
            ("grammar", json!("root ::= x"), "grammar"),
            ("samplers", json!(["temperature", "top_k"]), "order"),
        ] {
            let mut body = body(route, "hi", json!({name: value}));
            body["stream"] = true.into();
            assert_refused(route, server.try_post(route, &body), 400, expected);
        }
        let two = json!({"json_schema": {}, "response_format": {"type": "json_object"}});
        assert_refused(route, server.try_post(route, &body(route, "hi", two)), 400, "two schemas");
        let neutral = json!({"n": 1, "mirostat": 0, "typical_p": 1.0, "seed": null, "new": 1, "max_tokens": 1});
        server.post(route, &body(route, "hi", neutral));
    }
}

#[test]
fn each_route_refuses_its_own_mistakes() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    let image = json!([{"type": "image_url", "image_url": {"url": "picture.png"}}]);
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let cases: [(_, _, Value, _); 21] = [
        ("/completion", "prompt", json!(7), "prompt"),
        ("/completion", "prompt", json!(""), "empty"),
        ("/completion", "prompt", json!([1, 999]), "no token 999"),
        ("/completion", "logprobs", json!(21), "logprobs"),
        ("/completion", "top_logprobs", json!(2), "top_logprobs"),
        ("/v1/completions", "top_logprobs", json!(2), "top_logprobs"),
        ("/completion", "json_schema", json!({"$ref": "other.json"}), "schema"),
        (
            "/completion",
            "json_schema",
            json!({"type": "array", "uniqueItems": true}),
            "uniqueItems",
        ),
        ("/v1/completions", "prompt", json!(["a", "b"]), "several prompts"),
        ("/v1/chat/completions", "messages", json!([]), "messages"),
        (
            "/v1/chat/completions",
            "messages",
            json!([{"role": "user", "content": image}]),
            "image_url",
        ),
        ("/v1/chat/completions", "tools", tools, "does not support tools"),
        ("/v1/chat/completions", "tool_choice", json!("required"), "tool_choice"),
        ("/api/generate", "model", json!(""), "model is required"),
        ("/api/generate", "images", json!(["AAAA"]), "images"),
        ("/api/chat", "shift", json!(true), "shift"),
        ("/api/generate", "suffix", json!("b"), "no FIM tokens"),
        ("/infill", "input_suffix", json!("b"), "input_prefix"),
        ("/v1/embeddings", "input", json!(""), "empty"),
        ("/api/embed", "dimensions", json!(65), "from 1 to 64"),
        ("/detokenize", "tokens", json!([258]), "no token 258"),
    ];
    for (route, name, value, expected) in cases {
        let mut body = body(route, "hi", json!({}));
        body[name] = value;
        assert_refused(route, server.try_post(route, &body), 400, expected);
    }
}
