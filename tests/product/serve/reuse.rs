//! Neither a reused prompt nor a shared batch changes a bit.

use serde_json::{Value, json};

use super::client::Server;
use super::{body, content, reasoning_model};
use crate::models::{END, Random, model};
use crate::program::Fixture;

/// The tokens with their log-probabilities, which show any change in the logits; and those reused.
fn complete(server: &Server, prompt: &[u32], reuse: bool) -> (Value, u64) {
    let body = json!({"prompt": prompt, "n_predict": 12, "n_probs": 1, "seed": 3, "ignore_eos": true,
                      "temperature": 0.3, "presence_penalty": 0.1, "cache_prompt": reuse});
    let mut reply = server.post("/completion", &body);
    assert_eq!(reply["tokens_predicted"], 12);
    (reply["completion_probabilities"].take(), reply["timings"]["cache_n"].as_u64().unwrap())
}

/// Prompts that extend, cut and branch from each other, with turns and with loops to guess at.
fn prompts() -> Vec<Vec<u32>> {
    let (mut random, mut prompt) = (Random::new("prompts"), Vec::new());
    let next = |_| {
        let cut = [0, 0, 3, 20, 90][random.bits() as usize % 5];
        prompt.truncate(prompt.len().min(250).saturating_sub(cut));
        let len = 1 + random.bits() % 90;
        prompt.extend((0..len).map(|_| [END, 1, 2, 1, 2, 1, 2, 3][random.bits() as usize % 8]));
        prompt.clone()
    };
    (0..9).map(next).collect()
}

#[test]
fn a_request_gives_the_same_bits_alone_cached_and_among_eight_others() {
    for preset in ["granitemoe-quantized", "smallthinker-window", "qwen35moe"] {
        let (fixture, prompts) = (Fixture::new(&model(preset)), prompts());
        let server = Server::start(&fixture, "");
        let alone: Vec<_> =
            prompts.iter().map(|prompt| complete(&server, prompt, false).0).collect();

        for flags in ["-b 16", "--draft ngram"] {
            let server = Server::start(&fixture, flags);
            for (prompt, alone) in prompts.iter().zip(&alone) {
                assert_eq!(&complete(&server, prompt, true).0, alone, "{preset} {flags}");
                let again = (alone.clone(), prompt.len() as u64 - 1);
                assert_eq!(complete(&server, prompt, true), again, "{preset} {flags}");
            }
        }
        for flags in ["--parallel 9", "--parallel 4 -b 8 --draft ngram"] {
            let server = &Server::start(&fixture, flags);
            std::thread::scope(|scope| {
                for (prompt, alone) in prompts.iter().zip(&alone) {
                    scope.spawn(move || {
                        assert_eq!(&complete(server, prompt, true).0, alone, "{preset} {flags}")
                    });
                }
            });
        }
    }
}

#[test]
fn a_recurrent_model_reuses_the_turns_before_the_reasoning_that_was_dropped() {
    let fixture = Fixture::new(&reasoning_model("qwen35", ""));
    let minimum = super::load::minimum(&fixture, "--ctx 2300");
    for flags in ["--parallel 2".into(), format!("--memory {minimum}")] {
        let server = Server::start(&fixture, &format!("--ctx 2300 {flags}"));
        let route = "/v1/chat/completions";
        let mut body = body(route, "", json!({"max_tokens": 20, "seed": 1, "logprobs": true}));
        let mut messages = vec![json!({"role": "system", "content": "Be brief. ".repeat(200)})];
        let (mut last_prompt, mut last) = (0, Value::Null);
        for turn in 1..=3 {
            messages.push(json!({"role": "user", "content": format!("Question {turn:70}")}));
            body["messages"] = json!(messages);
            last = server.post(route, &body);
            let reused = last["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
            let opening = "a:<think>\n".len() as u64;
            assert_eq!(
                reused,
                u64::saturating_sub(last_prompt, opening),
                "turn {turn} with {flags}"
            );
            last_prompt = last["usage"]["prompt_tokens"].as_u64().unwrap();
            messages.push(json!({"role": "assistant", "content": content(&[last.clone()]) + "."}));
        }
        if flags.contains("parallel") {
            let mut other = body.clone();
            other["messages"] = json!([messages[0], {"role": "user", "content": "Another chat"}]);
            assert_eq!(server.post(route, &other)["timings"]["cache_n"], 2003);
            body["cache_prompt"] = false.into();
            assert_eq!(server.post(route, &body)["choices"], last["choices"]);
        }
    }
}

/// The tokens that each prompt reuses, whose answers must be those of a fresh start.
fn reused<const N: usize>(prompts: [&[&[u32]]; N]) -> [u64; N] {
    let fixture = Fixture::new(&model("qwen35"));
    let (server, fresh) = (Server::start(&fixture, ""), Server::start(&fixture, ""));
    prompts.map(|parts| {
        let (answer, reused) = complete(&server, &parts.concat(), true);
        assert_eq!(answer, complete(&fresh, &parts.concat(), false).0);
        reused
    })
}

#[test]
fn a_recurrent_model_reuses_a_long_beginning_before_short_questions() {
    let start = &[1; 100];
    let system = &[start, &[END][..]].concat();
    assert_eq!(reused([&[system, &[2, END, 9]], &[system, &[3, END, 9]]]), [0, 101]);
    // With no turns, only the second prompt shows what is shared.
    assert_eq!(reused([&[start, &[2, 9]], &[start, &[3, 9]], &[start, &[4, 9]]]), [0, 0, 100]);
    // The first message ends in a date, say.
    let dated = [2, 3, 4, 5].map(|date| [start, &[date; 70][..], &[END, 7, END, 9]].concat());
    let [a, b, c, d] = &dated;
    assert_eq!(reused([&[a], &[b], &[c], &[d]]), [0, 0, 100, 100]);
}

/// Qwen's templates keep the reasoning before a call until the user's next turn.
#[test]
fn a_recurrent_model_does_not_start_over_when_the_reasoning_before_a_call_is_dropped() {
    let (question, think) = (&[&[1; 100][..], &[END, 9]].concat(), &[5][..]);
    let call_and_result = &[6, END, 7, END, 9];
    let prompts: [&[&[u32]]; 3] = [
        &[question, think],
        &[question, think, call_and_result, think],
        &[question, call_and_result, &[8, END, 2, END, 9], think],
    ];
    assert_eq!(reused(prompts)[2], 101);
}

#[test]
fn two_conversations_keep_a_slot_each() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--parallel 2");
    let prompt = |token| [&[1][..], &[token; 40]].concat();
    assert_eq!([7, 8, 7, 8].map(|token| complete(&server, &prompt(token), true).1), [0, 0, 40, 40]);
}
