//! What an operator sees and sets: the log, `/health`, shutting down, and the flags.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

#[cfg(unix)]
use super::client::Reply;
use super::client::Server;
use super::load::{ENDLESS, RUNNING, endless};
use super::{CHAT, body, content};
use crate::gguf::{float, int};
use crate::models::model;
use crate::program::Fixture;

fn health(server: &Server) -> u16 {
    server.call("GET /health", "", "").status
}

#[test]
fn each_request_leaves_one_line_without_its_text() {
    let fixture = Fixture::new(&model("llama"));
    let mut server = Server::start(&fixture, "");
    assert_eq!(health(&server), 200);
    let request = body(CHAT, "secret", json!({"max_tokens": 2, "ignore_eos": true}));
    let words = |line: String| {
        let is_time = |word: &&str| word.contains('.') && word.ends_with('s');
        Vec::from_iter(line.split(' ').filter(|word| !is_time(word))).join(" ")
    };
    server.post(CHAT, &request);
    assert_eq!(
        words(server.log_line()),
        format!("POST {CHAT} 200 prompt=9 cached=0 generated=2 end=length")
    );
    server.stream(CHAT, &request);
    assert_eq!(
        words(server.log_line()),
        format!("POST {CHAT} 200 prompt=9 cached=8 generated=2 end=length")
    );
    let refusal = server.try_post(&format!("{CHAT}?secret"), &json!({"messages": "secret"}));
    assert!(refusal.text.contains("secret"));
    assert_eq!(words(server.log_line()), format!("POST {CHAT} 400 error=invalid_request_error"));
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_request() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    let line = format!("GET /{}", "x".repeat(80));
    assert!((0..900).all(|_| server.call(&line, "", "").status == 404));
}

#[test]
fn health_fails_when_no_request_can_succeed() {
    let request = json!({"prompt": "a", "n_predict": 1});
    let fixture = Fixture::new(&model("llama"));
    let mut server = Server::start(&fixture, "");
    let moved = fixture.path("moved");
    std::fs::rename(&fixture.model, &moved).unwrap();
    assert_eq!([server.try_post("/completion", &request).status, health(&server)], [200; 2]);
    server.log_line();
    std::fs::File::options()
        .write(true)
        .open(moved)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert_eq!([server.try_post("/completion", &request).status, health(&server)], [500, 503]);
    assert!(server.log_line().contains("the model's file has changed"));

    // Only the token `a` is damaged at first, and then all are.
    let mut file = model("llama");
    for (damaged, status) in [(97..98, 200), (0..258, 503)] {
        let table = &mut file.tensors.get_mut("token_embd.weight").unwrap().data;
        let row = table.len() / 258;
        table[damaged.start * row..damaged.end * row].fill(0xFF);
        let fixture = Fixture::new(&file);
        let server = Server::start(&fixture, "");
        assert_eq!(
            [server.try_post("/completion", &request).status, health(&server)],
            [500, status]
        );
    }
}

#[cfg(unix)]
#[test]
fn sigterm_lets_requests_end_and_a_second_one_ends_them() {
    let fixture = Fixture::new(&model("llama"));
    let mut server = Server::start(&fixture, &format!("--timeout 1000 -c {ENDLESS}"));
    let terminate = |server: &Server| {
        let process = server.child.id().to_string();
        assert!(
            std::process::Command::new("sh")
                .args(["-c", "kill $0", &process])
                .status()
                .unwrap()
                .success()
        );
    };
    let holder = server.send("POST /completion", "", &endless(false));
    server.wait_for(RUNNING, 1);
    let short = server.send("POST /completion", "", r#"{"prompt": "a", "n_predict": 3}"#);
    server.wait_for(super::load::WAITING, 1);
    let long = server.send("POST /completion", "", &endless(false));
    server.wait_for(super::load::WAITING, 2);
    terminate(&server);
    assert_eq!(server.log_line(), "shutting down");
    assert_eq!(
        [health(&server), server.try_post("/completion", &json!({"prompt": "a"})).status],
        [503; 2]
    );
    drop(holder);
    Reply::read(short).ok();
    terminate(&server);
    let cut = Reply::read(long);
    assert!(cut.status == 503 && cut.text.contains("shutting down"));
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_stream_that_must_wait_gets_its_headers_and_then_pings() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, &format!("--timeout 1 -c {ENDLESS}"));
    let _holder = server.send("POST /completion", "", &endless(false));
    server.wait_for(RUNNING, 1);
    let pings = [
        (CHAT, ":", 1),
        ("/api/chat", r#""done":false}"#, 1),
        ("/v1/messages", "event: ping", 1),
        ("/v1/responses", "event: response.in_progress", 2),
    ];
    let waiting = pings.map(|(route, ..)| {
        let mut request = body(CHAT, "?", json!({"stream": true}));
        request["input"] = "?".into();
        server.send(&format!("POST {route}"), "", &request.to_string())
    });
    for (client, (route, ping, count)) in waiting.into_iter().zip(pings) {
        client.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        let lines = BufReader::new(client).lines().map(Result::unwrap);
        assert!(lines.filter(|line| line.ends_with(ping)).nth(count - 1).is_some(), "{route}");
    }
}

#[test]
fn penalties_come_from_the_request_then_the_flags_then_the_file() {
    let mut file = model("llama");
    file.set("general.sampling.penalty_repeat", float(1.25));
    file.set("general.sampling.penalty_last_n", int(128));
    let fixture = Fixture::new(&file);
    let settings = |flags: &str, mut request: Value| {
        (request["prompt"], request["seed"], request["ignore_eos"]) =
            ("a".into(), 1.into(), true.into());
        let reply =
            Server::start(&fixture, &format!("-n 30 {flags}")).post("/completion", &request);
        let all = &reply["generation_settings"];
        (
            json!(["repeat_penalty", "repeat_last_n", "presence_penalty"].map(|it| &all[it])),
            content(&[reply]),
        )
    };
    let flags = "--repeat-last-n -1 --presence-penalty 1.5";
    for (flags, expected) in [("", json!([1.25, 128, 0.0])), (flags, json!([1.25, -1, 1.5]))] {
        let run = fixture.json(&format!("run a --raw --seed 1 -n 30 --ignore-eos {flags}"));
        assert_eq!(settings(flags, json!({})), (expected, run["text"].as_str().unwrap().into()));
    }
    assert_eq!(settings(flags, json!({"presence_penalty": 2})).0, json!([1.25, -1, 2.0]));
}

#[test]
fn llama_servers_common_flags_are_accepted() {
    let fixture = Fixture::new(&model("llama"));
    let flags = "-fa on -c 0 -ngl all -a tiny -cb -tb 2 --no-webui --embeddings --cache-reuse 256 \
                 --reasoning off --reasoning-format auto --n-predict 9 --chat-template-kwargs {}";
    let server = Server::start(&fixture, flags);
    let request = body(CHAT, "?", json!({"ignore_eos": true}));
    let reply = server.post(CHAT, &request);
    assert_eq!(
        (&reply["model"], &reply["usage"]["completion_tokens"]),
        (&json!("tiny"), &json!(9))
    );
    assert_eq!(server.post("/apply-template", &request)["prompt"], "u:?<end>F");
}
