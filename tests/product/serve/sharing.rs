//! Conversations pay once for the beginning that they share, and keep their own histories.

use serde_json::{Value, json};

use super::client::{Reply, Server};
use crate::logits::tokens;
use crate::models::{END, model};
use crate::program::Fixture;

const EVALUATED: &str = "llamacpp:prompt_tokens_total";

fn ask(prompt: &[u32], reuse: bool) -> Value {
    json!({"prompt": prompt, "n_predict": 3, "n_probs": 1, "temperature": 0, "ignore_eos": true,
           "cache_prompt": reuse})
}

/// Four conversations begin with `shared` tokens, at once or in turn, and then each takes a second turn.
fn assert_shared(preset: &'static str, shared: usize, at_once: bool, flags: &str) {
    let fixture = Fixture::new(&model(preset));
    let server = Server::start(&fixture, &format!("--parallel 4 {flags}"));
    let system: Vec<_> = tokens(shared - 1).into_iter().map(|id| id % END).chain([END]).collect();
    let firsts = [1, 2, 3, 4].map(|own| [&system[..], &[own; 20], &[END, 9]].concat());
    let send =
        |prompt: &Vec<u32>| server.send("POST /completion", "", &ask(prompt, true).to_string());
    let odds = |client| Reply::read(client).ok().json()["completion_probabilities"].take();
    let first_answers = match at_once {
        true => firsts.each_ref().map(send).map(odds),
        false => firsts.each_ref().map(|prompt| odds(send(prompt))),
    };
    assert_eq!(server.metric(EVALUATED), shared as u64 + 4 * 22, "{preset}");
    let seconds = firsts.each_ref().map(|first| [&first[..], &[END; 5]].concat());
    let second_answers = seconds.each_ref().map(|prompt| odds(send(prompt)));
    // A recurrent state goes back to its snapshot, one token before the end of the first prompt.
    assert!(server.metric(EVALUATED) <= shared as u64 + 4 * (22 + 6), "{preset}");

    for (prompt, answer) in [(&firsts[2], &first_answers[2]), (&seconds[3], &second_answers[3])] {
        let alone = server.post("/completion", &ask(prompt, false));
        assert_eq!(&alone["completion_probabilities"], answer, "{preset}");
    }
}

#[test]
fn four_conversations_prefill_their_beginning_once() {
    // Between them, these have every kind of cache and of state.
    for preset in ["llama", "qwen35", "gpt-oss", "deepseek2", "qwen4exp", "deepseek4", "nemotron_h"]
    {
        assert_shared(preset, 300, false, "-b 16");
        assert_shared(preset, 300, true, "-b 16 --draft ngram");
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    #[test]
    #[ignore = "needs a CUDA driver"]
    fn four_conversations_prefill_their_beginning_once() {
        super::assert_shared("gpt-oss", 70, true, "-c 128 --device cuda --cache-type q8_0");
        super::assert_shared("qwen4exp", 70, true, "-c 128 --device cuda");
    }
}

#[test]
fn a_recurrent_model_reuses_most_of_a_long_text_that_has_no_turns() {
    let fixture = Fixture::new(&model("qwen35"));
    let server = Server::start(&fixture, "-c 1024");
    let reused = |question| {
        let prompt = [&[1; 700][..], &[question; 30]].concat();
        server.post("/completion", &ask(&prompt, true))["timings"]["cache_n"].take()
    };
    assert_eq!([2, 3, 4].map(reused), [0, 729 - 256, 700]);
}

#[test]
fn a_request_goes_on_when_the_one_that_it_waits_for_leaves() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--parallel 2 -b 2 -c 1024");
    let body = ask(&[5; 600], true).to_string();
    let leader = server.send("POST /completion", "", &body);
    let follower = server.send("POST /completion", "", &body);
    while server.metric("llamacpp:n_decode_total") < 20 {}
    drop(leader);
    let reply = Reply::read(follower).ok().json();
    let alone = server.post("/completion", &ask(&[5; 600], false));
    assert_eq!(reply["completion_probabilities"], alone["completion_probabilities"]);
}
