//! `chat`, with its input piped.

use crate::gguf::text;
use crate::models::model;
use crate::program::Fixture;

const FLAGS: &str = "-n 6 --temp 0 --system S";

pub fn chat(fixture: &Fixture, flags: &str, input: &str) -> (String, String) {
    let output = fixture.pipe(&format!("chat {FLAGS} {flags}"), input.as_bytes());
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{stderr}");
    (stdout, stderr)
}

#[test]
fn each_answer_follows_the_whole_conversation() {
    let fixture = Fixture::new(&model("qwen35"));
    let run = |prompt: &str| {
        let output = fixture.pipe("run --raw -n 6 --temp 0 --json", prompt.as_bytes());
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        report["text"].as_str().unwrap().to_owned()
    };
    let first = run("s:S<end>u:one<end>");
    let second = run(&format!("s:S<end>u:one<end>a:{first}<end>u:two\nlines<end>"));
    let input = format!("one\n\n{}\ntwo\\\nlines\n/clear\none\n/exit\nnever\n", "x".repeat(600));
    let (stdout, stderr) = chat(&fixture, "", &input);
    assert_eq!(stdout, format!("{first}\n{second}\n{first}\n"));
    assert!(stderr.contains("the context holds 512"), "{stderr}");
}

#[test]
fn a_pipe_does_not_get_the_reasoning() {
    let mut file = model("llama");
    file.set("tokenizer.chat_template", text("hi{{ '<think>' if enable_thinking }}"));
    let fixture = Fixture::new(&file);
    assert_eq!(chat(&fixture, "--think on", "one").0, "\n");
    assert_ne!(chat(&fixture, "--think off", "one").0, "\n");
}

#[test]
fn a_template_can_be_given_or_replaced() {
    const TEMPLATE: &str = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}\n";
    let mut bare = model("llama");
    bare.keys.remove("tokenizer.chat_template");
    for line in ["run hi", "chat"] {
        Fixture::new(&bare).refuses(line, "give it one with --chat-template-file");
    }
    let windows = format!("\u{FEFF}{}", TEMPLATE.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for fixture in [bare, model("llama")].map(|file| Fixture::new(&file)) {
        let prompt =
            |flags: &str| fixture.json(&format!("run hi -n 0 {flags}"))["prompt_tokens"].take();
        assert_eq!(prompt("--chat-template ({{messages[0].content}})"), serde_json::json!(b"(hi)"));
        for saved in [TEMPLATE.as_bytes(), windows.as_bytes(), &utf16] {
            std::fs::write(fixture.path("t.jinja"), saved).unwrap();
            assert_eq!(prompt("--chat-template-file t.jinja"), serde_json::json!(b"[hi]\n"));
        }
        let answer = fixture.pipe("run --raw -n 6 --temp 0", b"[S]\n[one]\n").stdout;
        assert_eq!(chat(&fixture, "--chat-template-file t.jinja", "one").0.as_bytes(), answer);
        #[cfg(feature = "serve")]
        {
            let server =
                crate::serve::client::Server::start(&fixture, "--chat-template-file t.jinja");
            let body = serde_json::json!({"messages": [{"role": "user", "content": "hi"}]});
            assert_eq!(server.post("/apply-template", &body)["prompt"], "[hi]\n");
        }
    }
}

#[test]
fn what_is_not_a_template_is_refused() {
    let fixture = Fixture::new(&model("llama"));
    fixture.refuses("run hi --chat-template chatml", "not a Jinja template");
    fixture.refuses("run hi --chat-template {{.Prompt}}", "template failed at line 1");
    fixture.refuses("chat --chat-template-file absent", "cannot open absent");
    std::fs::write(fixture.path("config"), r#"{"chat_template": "{{ messages }}"}"#).unwrap();
    fixture.refuses("run hi --chat-template-file config", "config is JSON");
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::{Read, Write};

    use crate::gguf::int;

    // With no token that ends a turn, only the signal can end the answer.
    let mut file = model("llama");
    file.keys.remove("tokenizer.ggml.eos_token_id").unwrap();
    file.set("llama.context_length", int(100_000));
    let fixture = Fixture::new(&file);
    let mut chat = fixture.command("chat -t 1 --ctx 100000").spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"one\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let kill = format!("kill -INT {}", chat.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let output = chat.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", output.status);
}
