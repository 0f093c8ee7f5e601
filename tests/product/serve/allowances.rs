//! What the memory to spare buys: a longer context, and all that works without a budget.

use std::io::{Read, Write};

use serde_json::{Value, json};

use super::client::Server;
use super::load::minimum;
use super::{CHAT, body, content, reasoning_model};
use crate::gguf::int;
use crate::models::model;
use crate::program::Fixture;

fn context(server: &Server) -> Value {
    server.get("/props")["default_generation_settings"]["n_ctx"].take()
}

#[test]
fn the_context_grows_with_the_memory_that_the_weights_leave() {
    let mut file = model("llama");
    file.set("llama.context_length", int(50_000));
    let fixture = Fixture::new(&file);
    let context = |flags: &str| context(&Server::start(&fixture, flags)).as_u64().unwrap();
    assert_eq!(["", "--memory 4G", "-c 0", "-c 99"].map(context), [32_768, 32_768, 50_000, 99]);

    let least = minimum(&fixture, "");
    assert_eq!(least, minimum(&fixture, "-c 4096"));
    assert_eq!(context(&format!("--memory {least}")), 4096);
    let megabytes: u64 = least.trim_end_matches('M').parse().unwrap();
    assert!((8192..32_768).contains(&context(&format!("--memory {}M", megabytes + 50))));
}

#[test]
fn the_context_stops_where_longrope_would_change_the_answers() {
    let mut file = model("phi3");
    file.set("phi3.context_length", int(50_000));
    file.set("phi3.rope.scaling.original_context_length", int(5000));
    assert_eq!(context(&Server::start(&Fixture::new(&file), "")), 5000);
}

#[test]
fn a_roomy_budget_refuses_nothing_that_works_without_one() {
    let fixture = Fixture::new(&reasoning_model("llama", "<tool_call>"));
    let properties =
        Value::from_iter((0..8).map(|at| (format!("key{at}"), json!({"type": "integer"}))));
    let tool = |at| {
        let parameters = json!({"properties": properties, "description": "word ".repeat(30)});
        json!({"function": {"name": format!("f{at}"), "strict": true, "parameters": parameters}})
    };
    let mut call =
        body(CHAT, "hi", json!({"max_tokens": 12, "seed": 1, "reasoning_effort": "none"}));
    (call["tools"], call["tool_choice"]) = ((0..100).map(tool).collect(), "required".into());
    let string = json!({"type": "string", "minLength": 990, "maxLength": 1000});
    let requests = [
        (CHAT, call),
        ("/completion", json!({"prompt": "a", "seed": 1, "json_schema": string})),
        (
            "/completion",
            json!({"prompt": "a", "seed": 1, "n_predict": 300, "n_probs": 20, "ignore_eos": true}),
        ),
        (
            "/completion",
            json!({"prompt": "a", "seed": 1, "n_predict": 3, "unknown": "x".repeat(1 << 20)}),
        ),
    ];
    let start = |flags: &str| Server::start(&fixture, &format!("-c 4096 {flags}"));
    let (free, roomy) = (start(""), start("--memory 4G"));
    let tight = start(&format!("--memory {}", minimum(&fixture, "-c 4096")));
    let head = "POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 190000\r\n\r\n";
    let stall = |_| {
        let mut upload = roomy.connect();
        upload
            .write_all((head.to_owned() + &" ".repeat(180_000)).as_bytes())
            .map(|()| upload)
            .unwrap()
    };
    let _stalled = Vec::from_iter((0..40).map(stall));
    for (number, (route, body)) in requests.iter().enumerate() {
        let [free, roomy] = [&free, &roomy].map(|server| content(&[server.post(route, body)]));
        assert!(!free.is_empty() && free == roomy, "request {number}");
        assert_ne!(tight.try_post(route, body).status, 200, "request {number}");
    }
}

#[test]
fn the_longest_idle_connection_makes_way() {
    let fixture = Fixture::new(&model("llama"));
    let flags = "--queue 0 --timeout 100000";
    let server = Server::start(&fixture, &format!("{flags} --memory {}", minimum(&fixture, flags)));
    let ask = |_| {
        let mut client = server.connect();
        client.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        client.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        assert_ne!(client.read(&mut [0; 999]).unwrap(), 0);
        client
    };
    let mut idle = Vec::from_iter((0..80).map(ask));
    idle[0].read_to_end(&mut Vec::new()).unwrap();
}
