//! `serve`, through a socket on loopback.

mod allowances;
mod answers;
pub mod client;
mod conversations;
mod embeddings;
mod formats;
mod guards;
mod load;
mod operating;
mod page;
mod protocols;
mod refusals;
mod reuse;
mod routes;
#[path = "../../../src/text/reply/samples.rs"]
mod samples;
mod sharing;

use serde_json::{Value, json};

use crate::gguf::{File, text};
use crate::models::{END_THINK, with_end_think};

/// The routes that generate.
const ROUTES: [&str; 5] =
    ["/completion", "/v1/completions", "/v1/chat/completions", "/api/generate", "/api/chat"];

/// The rest of those that take a body.
const OTHER_ROUTES: [&str; 9] = [
    "/tokenize",
    "/detokenize",
    "/infill",
    "/api/show",
    "/api/embed",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
];
const CHAT: &str = ROUTES[2];

/// Like Qwen3.5's, it opens the reasoning, and drops that from earlier turns. `tools` tells the
/// server the format of calls.
fn reasoning_model(preset: &'static str, tools: &str) -> File {
    let template = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}\
        {% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}\
        a:{% if enable_thinking is not false %}<think>\n{% endif %}";
    let mut file = with_end_think(preset);
    file.set("tokenizer.chat_template", text(&format!("{{# {tools} #}}{template}")));
    file
}

/// A body for any of the routes, with `settings` where that route looks for them.
fn body(route: &str, prompt: &str, settings: Value) -> Value {
    let mut body = match route.starts_with("/api") {
        true => json!({"options": settings, "stream": false}),
        false => settings,
    };
    body["model"] = "any".into();
    match route.contains("chat") {
        true => body["messages"] = json!([{"role": "user", "content": prompt}]),
        false => body["prompt"] = prompt.into(),
    }
    body
}

/// Settings that make any model write `script`, whose bytes must differ from each other and from
/// the prompt's last ones. `|` stands for the token that ends the reasoning.
fn scripted(script: &[u8]) -> Value {
    let token = |byte: u8| if byte == b'|' { END_THINK } else { byte.into() };
    let bias = script.iter().rev().zip(1..).map(|(&byte, rank)| json!([token(byte), 20 * rank]));
    json!({
        "logit_bias": Vec::from_iter(bias),
        "presence_penalty": 100,
        "frequency_penalty": 100,
        "repeat_last_n": script.len(),
        "temperature": 0,
        "max_tokens": script.len(),
    })
}

/// The strings at any of these places in all the events, joined.
fn joined(events: &[Value], places: &[&str]) -> String {
    let texts =
        events.iter().flat_map(|event| places.iter().filter_map(|place| event.pointer(place)));
    texts.filter_map(Value::as_str).collect()
}

fn content(events: &[Value]) -> String {
    let places = [
        "/content",
        "/response",
        "/message/content",
        "/choices/0/text",
        "/choices/0/delta/content",
        "/choices/0/message/content",
    ];
    joined(events, &places)
}
