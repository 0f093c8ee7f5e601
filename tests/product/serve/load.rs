//! Many clients, clients that leave, and the budget.

use serde_json::{Value, json};

use super::client::{Reply, Server};
use super::{ROUTES, body};
use crate::models::model;
use crate::program::Fixture;

pub const RUNNING: &str = "llamacpp:requests_processing";
pub const WAITING: &str = "llamacpp:requests_deferred";
/// More tokens than a test would wait for.
pub const ENDLESS: u64 = 100_000;

/// The smallest budget that `serve` accepts, as it names it.
pub fn minimum(fixture: &Fixture, flags: &str) -> String {
    let refusal =
        fixture.refuses(&format!("serve --port 0 -t 1 {flags} --memory 1M"), "the minimum is");
    refusal.split_whitespace().last().unwrap().into()
}

pub fn endless(stream: bool) -> String {
    json!({"prompt": "a", "ignore_eos": true, "stream": stream, "n_probs": 20 * u8::from(stream)})
        .to_string()
}

#[test]
fn the_queue_is_bounded_and_a_client_that_leaves_frees_its_place() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, &format!("--queue 1 --ctx {ENDLESS}"));
    let long_prompt =
        json!({"prompt": "a ".repeat(ENDLESS as usize / 2), "n_predict": 1}).to_string();
    for request in [endless(false), endless(true), long_prompt] {
        let running = server.send("POST /completion", "", &request);
        server.wait_for(RUNNING, 1);
        let leaving = server.send("POST /completion", "", &request);
        server.wait_for(WAITING, 1);
        for route in ROUTES {
            let reply = server.try_post(route, &body(route, "hi", json!({})));
            assert!(reply.status == 503 && reply.headers.contains("retry-after"), "{route}");
        }
        drop(leaving);
        server.wait_for(WAITING, 0);
        let waiting = server.send("POST /completion", "", r#"{"prompt": "b", "n_predict": 1}"#);
        drop(running);
        Reply::read(waiting).ok();
    }
    assert!(server.metric("llamacpp:tokens_predicted_total") < ENDLESS / 2);
}

#[test]
fn a_client_that_stops_reading_holds_up_nobody_and_is_dropped() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, &format!("--parallel 2 --timeout 1 --ctx {ENDLESS}"));
    let _deaf = server.send("POST /completion", "", &endless(true));
    server.wait_for(RUNNING, 1);
    server.post("/completion", &json!({"prompt": "b", "n_predict": 5}));
    server.wait_for(RUNNING, 0);
    assert!(server.metric("llamacpp:tokens_predicted_total") < ENDLESS / 2);
}

#[test]
fn a_short_request_passes_a_long_prompt_and_shares_its_batches() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, &format!("--parallel 2 -b 16 --ctx {ENDLESS}"));
    let long_prompt = json!({"prompt": "a ".repeat(ENDLESS as usize / 2)}).to_string();
    let long = server.send("POST /completion", "", &long_prompt);
    server.wait_for(RUNNING, 1);
    server.post("/completion", &json!({"prompt": "b", "n_predict": 40, "ignore_eos": true}));
    assert_eq!(server.metric("llamacpp:tokens_predicted_total"), 40);
    assert_eq!(server.metric(RUNNING), 1);
    drop(long);
}

/// Requests of every kind, some of them as wasteful as a client can make them.
fn varied(number: usize) -> (&'static str, Value) {
    let route = ROUTES[number % ROUTES.len()];
    let prompt = format!("{number} {}", "word ".repeat(40));
    let mut body = body(route, &prompt, json!({"max_tokens": 4}));
    match number % 7 {
        0 => body["unknown"] = json!(vec![[0]; 4000]),
        1 => body["unknown"] = "x".repeat(130_000).into(),
        2 => (body["json_schema"], body["format"]) = (json!({"type": "object"}), "json".into()),
        3 => body["n_probs"] = 20.into(),
        _ => {}
    }
    body["stream"] = number.is_multiple_of(2).into();
    (route, body)
}

#[test]
fn at_its_smallest_budget_the_server_answers_everyone_within_it() {
    let fixture = Fixture::new(&model("granitemoe"));
    let flags = "--parallel 4 --queue 20";
    let server =
        &Server::start(&fixture, &format!("{flags} --memory {}", minimum(&fixture, flags)));
    let status = |number| {
        let (route, body) = varied(number);
        server.try_post(route, &body).status
    };
    assert_eq!(Vec::from_iter((0..50).map(status)), [200; 50]);
    let statuses: Vec<_> = std::thread::scope(|scope| {
        let clients: Vec<_> = (50..82).map(|number| scope.spawn(move || status(number))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert!(statuses.iter().all(|status| [200, 503].contains(status)), "{statuses:?}");
    assert!(statuses.iter().filter(|&&status| status == 200).count() >= 24, "{statuses:?}");

    let choice = |key: usize| json!({"anyOf": [{"required": [key.to_string().repeat(2000)]}, {"required": ["a"]}]});
    let pattern = "^((a{1,1000}){1,1000}){1,1000}$";
    for (wasteful, status) in [
        (
            json!({"prompt": "x", "json_schema": {"allOf": Vec::from_iter((0..12).map(choice))}}),
            400,
        ),
        (
            json!({"prompt": "x", "logit_bias": {"97": 99}, "json_schema": {"type": "string", "pattern": pattern}}),
            400,
        ),
        (json!({"prompt": "x ".repeat(65_000)}), 400),
        (json!({"prompt": "x".repeat(130_000)}), 413),
        (json!({"prompt": "x", "unknown": vec![[0]; 30_000]}), 413),
        (json!({"prompt": "x", "json_schema": {"type": "array", "minItems": 1 << 30}}), 200),
    ] {
        let reply = server.try_post("/completion", &wasteful);
        assert_eq!(reply.status, status, "{:.300}", reply.text);
    }
    let odds = json!({"prompt": "x", "n_probs": 20, "ignore_eos": true});
    let reply = server.try_post("/completion", &odds);
    assert!(reply.status == 503 && reply.text.contains("stream it"), "{:.300}", reply.text);
    if cfg!(unix) {
        assert!(
            server.metric("nibmul_peak_resident_bytes") <= server.metric("nibmul_budget_bytes")
        );
    }
}

#[test]
fn a_long_prompt_does_not_starve_among_short_ones() {
    let fixture = Fixture::new(&model("llama"));
    let mut server = Server::start(&fixture, &format!("--parallel 2 -b 16 --ctx {ENDLESS}"));
    let holders = [0, 1].map(|_| server.send("POST /completion", "", &endless(false)));
    server.wait_for(RUNNING, 2);
    let send = |number: usize| {
        let prompt = vec![number; if number == 0 { 160 } else { 96 }];
        let body = json!({"prompt": prompt, "n_predict": 1}).to_string();
        let client = server.send("POST /completion", "", &body);
        server.wait_for(WAITING, number as u64 + 1);
        client
    };
    let clients = Vec::from_iter((0..12).map(send));
    drop(holders);
    clients.into_iter().for_each(|client| _ = Reply::read(client).ok());
    let lines = std::iter::repeat_with(|| server.log_line()).filter(|line| line.contains(" 200 "));
    let passed_it = lines.take_while(|line| !line.contains("prompt=160")).count();
    assert!(passed_it <= 5, "{passed_it}");
}
