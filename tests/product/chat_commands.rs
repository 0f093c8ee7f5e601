//! `chat`'s commands, its saved files, and a conversation that outgrows the context or the budget.

use std::fs;

use serde_json::{Value, json};

use crate::chat::chat;
use crate::gguf::text;
use crate::models::model;
use crate::program::Fixture;

/// As the first release that saved chats wrote it. Every later one must open it.
const VERSION_1: &str = r#"{"format": "nibmul chat", "version": 1, "dropped": 2, "messages": [
  {"role":"system","content":"Sé"},
  {"role":"user","content":"old"},
  {"role":"assistant","content":"gone"},
  {"role":"user","content":"one\ntwo"},
  {"role":"assistant","content":"three"}
]}
"#;

/// What `run` makes of a prompt in which `|` ends a turn.
fn answer(fixture: &Fixture, prompt: &str) -> String {
    let output =
        fixture.pipe("run --raw -n 6 --temp 0 --json", prompt.replace('|', "<end>").as_ref());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    format!("{}\n", report["text"].as_str().unwrap())
}

fn saved(fixture: &Fixture, name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture.path(name)).unwrap()).unwrap()
}

#[test]
fn commands_are_never_sent_and_text_that_resembles_one_is() {
    let fixture = Fixture::new(&model("llama"));
    let input = "/help\n/hlep\n/retry\n/bye now\n/system\n/system Be\\\nbrief\n/usr/bin\n/clear\n \
                 /tmp\n/clear\n/system \"\"\n// x\n/bye\nnever\n";
    let (stdout, stderr) = chat(&fixture, "", input);
    let prompts = ["s:Be\nbrief|u:/usr/bin|", "s:Be\nbrief|u: /tmp|", "u:// x|"];
    assert_eq!(stdout, prompts.map(|prompt| answer(&fixture, prompt)).concat());
    for said in ["/save FILE", "no command /hlep", "no answer to retry", "takes nothing", "\nS\n"] {
        assert!(stderr.contains(said), "{said}: {stderr}");
    }
}

#[test]
fn a_retry_takes_the_place_of_the_answer_and_moves_a_fixed_seed_on() {
    let fixture = Fixture::new(&model("llama"));
    let flags = "-n 8 --temp 3 --seed";
    let said = fixture.pipe(&format!("chat {flags} 7"), b"hi\n/retry\n/save c\n").stdout;
    let [first, second] = [7, 8].map(|seed| fixture.json(&format!("run hi {flags} {seed}")));
    let [first, second] = [&first, &second].map(|report| report["text"].as_str().unwrap());
    assert_ne!(first, second);
    assert_eq!(String::from_utf8(said).unwrap(), format!("{first}\n{second}\n"));
    let turn = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": second}]);
    assert_eq!(saved(&fixture, "c")["messages"], turn);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_a_saved_chat_goes_on_alike() {
    for preset in ["llama", "qwen35"] {
        let fixture = Fixture::new(&model(preset));
        let turns: String = (0..30).map(|turn| format!("question {turn}\n")).collect();
        let input = format!("{turns}/save a b.json\nlast\n/save after\n");
        let (stdout, stderr) = chat(&fixture, "--ctx 120", &input);
        assert!(stderr.contains("forgotten the oldest") && !stderr.contains("error"), "{stderr}");
        let file = saved(&fixture, "a b.json");
        let (messages, dropped) = (file["messages"].as_array().unwrap(), &file["dropped"]);
        assert!(messages.len() == 61 && (50..60).contains(&dropped.as_u64().unwrap()), "{dropped}");

        let (resumed, _) = chat(&fixture, "--ctx 120", "/load 'a b.json'\nlast\n/save\n");
        assert!(stdout.ends_with(&resumed));
        assert_eq!(saved(&fixture, "a b.json"), saved(&fixture, "after"));
    }
}

#[test]
fn an_answer_that_fills_the_context_goes_on_without_the_old_turns() {
    // The model writes é, which is two tokens, for ever.
    let mut file = model("llama");
    let zero = |(name, tensor): (&String, &mut crate::gguf::Tensor)| {
        if !name.contains("norm") && !name.contains("rope") {
            tensor.data.fill(0);
        }
    };
    file.tensors.iter_mut().for_each(zero);
    let mut set = |name: &str, token: usize, column: usize| {
        let data = &mut file.tensors.get_mut(name).unwrap().data;
        data[4 * (64 * token + column)..][..4].copy_from_slice(&1f32.to_le_bytes());
    };
    (0..258).for_each(|token| set("token_embd.weight", token, usize::from(token == 0xC3)));
    [(0xC3, 0), (0xA9, 1)].into_iter().for_each(|(token, at)| set("output.weight", token, at));
    let fixture = Fixture::new(&file);
    // One of these ends the context within a character.
    for context in [80, 81] {
        let line = format!("chat --temp 0 -n 30 --ctx {context}");
        let output = fixture.pipe(&line, format!("{}\ny\n/save c\n", "x".repeat(25)).as_ref());
        assert_eq!(output.stdout, format!("{}\n", "é".repeat(15)).repeat(2).as_bytes());
        assert!(String::from_utf8(output.stderr).unwrap().contains("the oldest 1 turn:"));
        assert_eq!(saved(&fixture, "c")["dropped"], 2);
    }
}

#[test]
fn the_first_version_of_the_file_opens_however_it_was_saved_since() {
    let fixture = Fixture::new(&model("llama"));
    let expected = answer(&fixture, "s:Sé|u:one\ntwo|a:three|u:four|");
    let windows = format!("\u{FEFF}{}", VERSION_1.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [VERSION_1.as_bytes(), windows.as_bytes(), &utf16] {
        fs::write(fixture.path("c"), bytes).unwrap();
        assert_eq!(chat(&fixture, "", "/load c\n/save\nfour\n").0, expected);
        assert_eq!(fs::read_to_string(fixture.path("c")).unwrap(), VERSION_1);
    }
}

#[test]
fn a_wrong_file_is_neither_loaded_nor_replaced() {
    let fixture = Fixture::new(&model("llama"));
    let refuses = |command: &str, contents: &str, cause: &str| {
        fs::write(fixture.path("c"), contents).unwrap();
        let output = fixture.pipe("chat -n 1", format!("{command}\nhi\n").as_ref());
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.starts_with("error: ") && said.contains(cause), "{said}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
        assert_eq!(fs::read_to_string(fixture.path("c")).unwrap(), contents);
    };
    refuses("/save c", "my \"nibmul chat\" notes", "c exists and is not a chat");
    refuses("/save", "", "name a file");
    refuses("/load absent", "", "cannot open absent");
    refuses("/load c", "{}", "not a chat that /save wrote");
    refuses("/load c", &VERSION_1[..150], "damaged");
    for (right, wrong, cause) in [
        ("\"version\": 1", "\"version\": 2", "version 2"),
        ("\"dropped\": 2", "\"dropped\": 4", "\"dropped\" is 4"),
        ("assistant", "robot", "robot"),
    ] {
        refuses("/load c", &VERSION_1.replace(right, wrong), cause);
    }
}

#[cfg(unix)]
#[test]
fn a_private_chat_stays_private_and_a_read_only_one_is_not_replaced() {
    use std::os::unix::fs::PermissionsExt;

    let fixture = Fixture::new(&model("llama"));
    for (mode, is_replaced) in [(0o600, true), (0o444, false)] {
        let path = fixture.path("c");
        fs::write(&path, VERSION_1).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(fixture.pipe("chat", b"/save c\n").status.success(), is_replaced);
        assert_eq!(fs::read_to_string(&path).unwrap() != VERSION_1, is_replaced);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, mode);
    }
}

#[test]
fn a_budget_bounds_a_message_and_the_turns_that_are_kept() {
    // This template shows only the start of each message, so that long ones cost no prefill.
    let mut file = model("llama");
    file.set(
        "tokenizer.chat_template",
        text("{% for m in messages %}{{ m.content[:9] }}{% endfor %}"),
    );
    let fixture = Fixture::new(&file);
    let flags = format!("--ctx 40 -t 1 --memory {}", fixture.minimum("--ctx 40 -t 1") + (1 << 20));
    let (line, piece) = ("word ".repeat(1 << 20), "word ".repeat(4000));
    let continued = format!("{piece}\\\n").repeat(20);
    let (stdout, stderr) = chat(&fixture, &flags, &format!("{line}\\\n/bye\n{continued}/bye\nhi"));
    assert_eq!(stdout, chat(&fixture, &flags, "hi").0);
    assert_eq!(stderr.matches("error: the message is over").count(), 2, "{stderr}");

    let input = format!("{}/save c\n/load c\n", format!("{piece}\n").repeat(30));
    let (_, stderr) = chat(&fixture, &flags, &input);
    assert!(
        stderr.matches("/save will lack").count() == 1 && !stderr.contains("error"),
        "{stderr}"
    );
    assert!(fixture.path("c").metadata().unwrap().len() < 300_000);
}

/// Types `keys` into a chat at a terminal. Returns the questions that it got, and its stderr.
#[cfg(target_os = "linux")]
fn at_a_terminal(fixture: &Fixture, history: &str, keys: &str) -> (Value, String) {
    use std::io::Write;
    use std::os::fd::FromRawFd;
    use std::ptr::{null, null_mut};

    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: `openpty` writes two new descriptors, which nothing else owns.
    let [mut keyboard, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
        [ours, theirs].map(|descriptor| fs::File::from_raw_fd(descriptor))
    };
    keyboard.write_all(format!("{keys}/save c\n/bye\n").as_bytes()).unwrap();
    let mut command = fixture.command("chat -n 1");
    command.env("NIBMUL_HISTORY", fixture.path(history)).env("TERM", "xterm");
    let output = command.stdin(terminal).output().unwrap();
    assert!(output.status.success());
    let messages = saved(fixture, "c")["messages"].take();
    let questions = messages.as_array().unwrap().iter().step_by(2).map(|it| it["content"].clone());
    (questions.collect(), String::from_utf8(output.stderr).unwrap())
}

#[cfg(target_os = "linux")]
#[test]
fn at_a_terminal_pasted_lines_all_arrive_mistakes_end_nothing_and_the_history_lasts() {
    let fixture = Fixture::new(&model("llama"));
    let questions = |keys: &str| at_a_terminal(&fixture, "new/history", keys).0;
    let paste = "\x1b[200~a\nb\x1b[201~\n";
    assert_eq!(
        questions(&format!("/load no\none\n{paste} secret\n")),
        json!(["one", "a\nb", " secret"])
    );
    // Ctrl-P goes back past /bye and /save, and the line with a space is not there.
    assert_eq!(questions("\x10\x10\x10\n"), json!(["a\nb"]));
}

/// A folder stands in for /dev/null, whose mode a failing test would change. Opening it would warn.
#[cfg(target_os = "linux")]
#[test]
fn a_history_that_is_no_regular_file_is_never_opened() {
    let fixture = Fixture::new(&model("llama"));
    let (questions, stderr) = at_a_terminal(&fixture, ".", "one\n");
    assert_eq!(questions, json!(["one"]));
    assert!(!stderr.contains("history in"), "{stderr}");
}
