//! `run`: prompts, sampling, stopping and drafting.

use serde_json::{Value, json};

use crate::gguf::{float, int};
use crate::models::{END, VOCABULARY, model};
use crate::program::{Fixture, floats};

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn greedy_decoding_follows_the_logits_and_streams_the_same_text() {
    let (fixture, line) =
        (Fixture::new(&model("qwen35moe")), "run --raw hello --temp 0 -n 12 --ignore-eos");
    let answer = fixture.json(line);
    let all = [ids(&answer["prompt_tokens"]), ids(&answer["tokens"])].concat();
    assert_eq!(
        (&all[..5], all.len(), &answer["stop_reason"]),
        (&bytes("hello")[..], 17, &json!("length"))
    );
    let logits = floats(&fixture.logits(&all, "")[128..]);
    for (row, &next) in logits.chunks(VOCABULARY).zip(&all[1..]).skip(4) {
        assert!(row[..END as usize].iter().all(|&logit| logit <= row[next as usize]));
    }
    assert_eq!(
        fixture.stdout(line).trim_end_matches('\n'),
        answer["text"].as_str().unwrap().trim_end_matches('\n')
    );
}

#[test]
fn the_prompt_goes_through_the_template_from_any_source() {
    let fixture = Fixture::new(&model("llama"));
    let prompt = |flags: &str| ids(&fixture.json(&format!("run -n 0 {flags}"))["prompt_tokens"]);
    let user = [bytes("u:"), vec![256, END]].concat();
    assert_eq!(prompt("ab"), user);
    assert_eq!(
        prompt("ab --system x --think off"),
        [bytes("s:x"), vec![END], user.clone(), bytes("F")].concat()
    );
    assert_eq!(prompt("ab --think on").last(), bytes("T").last());
    for saved in [&b"ab"[..], b"\xef\xbb\xbfab\r\n", b"\xff\xfea\0b\0\n\0"] {
        std::fs::write(fixture.path("prompt"), saved).unwrap();
        assert_eq!(prompt("-f prompt"), user);
        let piped: Value =
            serde_json::from_slice(&fixture.pipe("run -n 0 --json", saved).stdout).unwrap();
        assert_eq!(ids(&piped["prompt_tokens"]), user);
    }
    assert_eq!(fixture.pipe("tokenize", b"ab\r\n<end>").stdout, b"[256,13,10,257]\n");
}

#[test]
fn a_seed_fixes_the_answer_and_the_file_gives_the_defaults() {
    let mut file = model("llama");
    let tokens = |fixture: &Fixture, flags: &str| {
        fixture.json(&format!("run hi -n 20 --ignore-eos {flags}"))["tokens"].clone()
    };
    let plain = Fixture::new(&file);
    assert_eq!(tokens(&plain, "--seed 1"), tokens(&plain, "--seed 1 -t 3 --kernels scalar"));
    assert_ne!(tokens(&plain, "--seed 1"), tokens(&plain, "--seed 2"));
    file.set("general.sampling.temp", float(3.0));
    file.set("general.sampling.top_k", int(2));
    let opinionated = Fixture::new(&file);
    assert_eq!(tokens(&opinionated, "--seed 1"), tokens(&plain, "--seed 1 --temp 3 --top-k 2"));
    assert_eq!(tokens(&opinionated, "--seed 1 --temp 0.8 --top-k 40"), tokens(&plain, "--seed 1"));
}

#[test]
fn each_way_of_ending_is_reported() {
    let (mut file, line) = (model("llama"), "run --raw hi --seed 3 -n 200 --temp 2");
    let fixture = Fixture::new(&file);
    let full = fixture.json(&format!("{line} --ignore-eos"));
    let text = full["text"].as_str().unwrap();
    let letters = |pair: &[u8]| pair.iter().all(u8::is_ascii_alphanumeric);
    let at = text.as_bytes().windows(2).position(letters).unwrap();
    let stopped = fixture.json(&format!("{line} --ignore-eos --stop {}", &text[at..at + 2]));
    assert_eq!((&stopped["text"], &stopped["stop_reason"]), (&json!(text[..at]), &json!("stop")));

    let cut = fixture.json(&format!("{line} --ignore-eos --ctx 6"));
    assert_eq!(
        (&ids(&cut["tokens"])[..], &cut["stop_reason"]),
        (&ids(&full["tokens"])[..5], &json!("context"))
    );

    let tokens = ids(&fixture.json(line)["tokens"]);
    let fresh = (3..).find(|&at| !tokens[..at].contains(&tokens[at])).unwrap();
    file.set("tokenizer.ggml.eot_token_id", int(tokens[fresh] as usize));
    let ended = Fixture::new(&file).json(line);
    assert_eq!(
        (&ids(&ended["tokens"])[..], &ended["stop_reason"]),
        (&tokens[..fresh], &json!("eos"))
    );
}

/// Random models fall into loops that they keep breaking, so guesses both hold and fail.
#[test]
fn drafting_changes_no_token() {
    for preset in ["granitemoe", "qwen35moe", "smallthinker-window"] {
        let mut file = model(preset);
        // With only a few likely tokens, every run of three soon repeats.
        if let Some(head) = file.tensors.get_mut("output.weight") {
            head.data[3 * 64 * 4..].fill(0);
        }
        let fixture = Fixture::new(&file);
        for flags in ["--temp 0 -n 290", "--seed 5 --top-k 2 --ctx 200 -b 5"] {
            let answer = |draft: &str| {
                fixture.json(&format!("run --raw hello --ignore-eos {flags} --draft {draft}"))
            };
            let (plain, drafted) = (answer("none"), answer("ngram"));
            assert_eq!(
                (&drafted["tokens"], &drafted["stop_reason"]),
                (&plain["tokens"], &plain["stop_reason"])
            );
            assert_ne!(
                drafted["experts"]["hits"], plain["experts"]["hits"],
                "{preset} {flags}: nothing was drafted"
            );
        }
    }
}
