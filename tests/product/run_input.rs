//! What `run` takes besides a prompt: a file, a pipe, and a schema.

use std::fs;

use serde_json::{Value, json};

use crate::models::model;
use crate::program::Fixture;

#[test]
fn a_file_or_a_pipe_goes_before_the_prompt() {
    let fixture = Fixture::new(&model("llama"));
    fs::write(fixture.path("f"), "\u{FEFF}one\r\ntwo\r\n").unwrap();
    let prompt = |flags: &str| {
        let output = fixture.pipe(&format!("run -n 0 --json {flags}"), b"piped\n");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let tokens = report["prompt_tokens"].as_array().unwrap().iter();
        let bytes = tokens.filter_map(|token| u8::try_from(token.as_u64()?).ok());
        String::from_utf8(bytes.collect()).unwrap()
    };
    assert_eq!(prompt("why -f f"), "u:one\ntwo\n\nwhy");
    assert_eq!(prompt("why -f -"), "u:piped\n\nwhy");
    assert_eq!(prompt("-f -"), "u:piped");
    assert_eq!(prompt("why -f - --raw"), "piped\nwhy");
    assert_eq!(prompt("why"), "u:why");
    assert!(fixture.stderr("run why -n 0 -f -").contains("-f is empty"));
}

#[cfg(unix)]
#[test]
fn input_that_is_not_used_is_pointed_out_and_left_unread() {
    use std::io::Seek;

    let fixture = Fixture::new(&model("llama"));
    for (flags, text, warnings, read) in
        [("hi", "abc", 1, 0), ("-f f", "abc", 1, 0), ("hi", "", 0, 0), ("hi -f -", "abc", 0, 3)]
    {
        fs::write(fixture.path("f"), text).unwrap();
        let mut stdin = fs::File::open(fixture.path("f")).unwrap();
        let mut command = fixture.command(&format!("run -n 1 {flags}"));
        let said = command.stdin(stdin.try_clone().unwrap()).output().unwrap().stderr;
        assert_eq!(String::from_utf8(said).unwrap().matches("`-f -`").count(), warnings, "{flags}");
        assert_eq!(stdin.stream_position().unwrap(), read);
    }
}

#[cfg(feature = "serve")]
#[test]
fn a_schema_holds_the_answer_as_it_does_in_the_server_at_any_budget() {
    let fixture = Fixture::new(&model("llama"));
    let schema = json!({
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 10, "maximum": 99}, "e": {"enum": ["x", "é"]}},
        "required": ["n", "e"],
        "additionalProperties": false,
    });
    fs::write(fixture.path("s"), format!("\u{FEFF}{schema:#}").replace('\n', "\r\n")).unwrap();
    let line = "run hi -t 1 --think off --seed 3 --json-schema-file s";
    let answer = fixture.stdout(line);
    let value: Value = serde_json::from_str(&answer).unwrap();
    assert!((10..100).contains(&value["n"].as_u64().unwrap()) && value["e"].is_string());
    assert_eq!(
        fixture.stdout(&format!("run hi --think off --seed 3 --json-schema {schema}")),
        answer
    );

    let body =
        json!({"messages": [{"role": "user", "content": "hi"}], "seed": 3, "json_schema": schema});
    let reply = crate::serve::client::Server::start(&fixture, "--think off")
        .post("/chat/completions", &body);
    assert_eq!(reply["choices"][0]["message"]["content"], answer.trim_end());

    let refusal = fixture.refuses(&format!("{line} --memory {}", fixture.minimum("")), "minimum");
    let least = refusal.trim_end().rsplit(' ').next().unwrap();
    let report = fixture.json(&format!("{line} --memory {least}"));
    assert_eq!(report["text"], answer.trim_end());
    assert!(report["peak_rss_bytes"].as_u64() <= report["budget_bytes"].as_u64());
    assert!(fixture.stderr(&format!("{line} -n 2")).contains("JSON may be incomplete"));
}

#[cfg(feature = "serve")]
#[test]
fn a_schema_that_cannot_be_used_is_refused() {
    let fixture = Fixture::new(&model("llama"));
    fixture.refuses("run hi -j person.json", "use --json-schema-file");
    fixture.refuses("run hi -j [1]", "must be a JSON object");
    fixture.refuses(r#"run hi -j {"type":"nothing"}"#, "cannot enforce the schema");
    assert_eq!(fixture.pipe("run hi -j {} --ignore-eos", b"").status.code(), Some(2));
}

#[test]
fn penalties_change_the_answer() {
    let fixture = Fixture::new(&model("llama"));
    let distinct = |flags: &str| {
        let report = fixture.json(&format!("run hi -n 60 --temp 0 --ignore-eos {flags}"));
        let tokens = report["tokens"].as_array().unwrap().iter().map(Value::as_u64);
        json!(std::collections::BTreeSet::from_iter(tokens).len())
    };
    assert_ne!(distinct(""), 60);
    assert_eq!(distinct("--presence-penalty 100"), 60);
}
