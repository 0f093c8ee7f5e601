//! What each route answers.

use serde_json::{Value, json};

use super::client::Server;
use super::{ROUTES, body, content};
use crate::models::{END, model};
use crate::program::Fixture;

#[test]
fn the_model_is_described_and_text_goes_to_tokens_and_back() {
    let fixture = Fixture::new(&model("granitemoe"));
    let server = Server::start(&fixture, "--alias tiny --parallel 2 --ctx 300 --top-k 7");
    assert_eq!(server.get("/health"), json!({"status": "ok"}));
    let props = server.get("/props");
    assert_eq!((&props["total_slots"], &props["eos_token"]), (&json!(2), &json!("<end>")));
    let settings = &props["default_generation_settings"];
    assert_eq!([&settings["n_ctx"], &settings["params"]["top_k"]], [300, 7]);
    assert_eq!(server.get("/v1/models")["data"][0], server.get("/v1/models/tiny"));
    assert_eq!(server.get("/v1/models")["data"][0]["id"], "tiny");
    assert_eq!(server.get("/api/tags")["models"][0]["name"], "tiny:latest");
    assert_eq!(server.get("/api/version")["version"], "0.14.0");
    assert_eq!(server.call("HEAD /", "", "").status, 200);
    let shown = server.post("/api/show", &json!({"model": "tiny"}));
    assert_eq!(shown["model_info"]["granitemoe.block_count"], 3);
    assert_eq!(shown["model_info"]["granitemoe.context_length"], 300);
    assert_eq!(shown["details"]["family"], "granitemoe");

    let tokenize = |body: Value| server.post("/tokenize", &body)["tokens"].take();
    let tokens = tokenize(json!({"content": "abé<end>"}));
    assert_eq!(tokens, json!([256, 0xc3, 0xa9, END]));
    assert_eq!(server.post("/detokenize", &json!({"tokens": tokens}))["content"], "abé<end>");
    assert_eq!(tokenize(json!({"content": "<end>", "parse_special": false})), json!(b"<end>"));
    let pieces = tokenize(json!({"content": "abé", "with_pieces": true}));
    assert_eq!([&pieces[0]["piece"], &pieces[1]["piece"]], [&json!("ab"), &json!([0xc3])]);
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "S"}]},
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": "begun"},
    ]);
    let prompt = server.post("/apply-template", &json!({"messages": messages}));
    assert_eq!(prompt["prompt"], "s:S<end>u:U<end>Fbegun");
}

/// The random model writes broken UTF-8 all the time.
#[test]
fn every_route_gives_the_text_of_run_streamed_or_not() {
    let fixture = Fixture::new(&model("qwen3moe"));
    let server = Server::start(&fixture, "");
    let settings = json!({"seed": 5, "temperature": 3, "max_tokens": 60, "ignore_eos": true});
    for route in ROUTES {
        let raw =
            if route.ends_with("chat/completions") || route.contains("api") { "" } else { "--raw" };
        let run = fixture.json(&format!("run hello {raw} --seed 5 --temp 3 -n 60 --ignore-eos"));
        let body = body(route, "hello", settings.clone());
        let (whole, events) = (server.post(route, &body), server.stream(route, &body));
        assert!(events.len() > 20, "{route}");
        assert_eq!(
            [content(&events), content(&[whole])],
            [run["text"].as_str().unwrap(); 2],
            "{route}"
        );
    }
    assert_eq!(server.metric("llamacpp:tokens_predicted_total"), 600);
    assert!(server.metric("nibmul_expert_hits_total") > 0);
}

#[test]
fn every_route_honours_the_fields_of_the_others() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    for route in ROUTES {
        let ask = |settings| server.post(route, &body(route, "hi", settings));
        let reply = ask(json!({"max_tokens": 1, "ignore_eos": true, "n_probs": 1}));
        assert!(reply.to_string().contains("top_logprobs"), "{route}");
        // With no `<`, it cannot begin to reason.
        let reply = ask(json!({"json_schema": {"const": 1234}, "logit_bias": {"<": false}}));
        assert_eq!(content(&[reply]), "1234", "{route}");
        let seeded = |seed: i64| {
            let settings =
                json!({"max_tokens": 20, "ignore_eos": true, "temperature": 3, "seed": seed});
            content(&[ask(settings)])
        };
        assert_eq!(seeded(-7), seeded(-7), "{route}");
        assert_ne!(seeded(-1), seeded(-1), "{route}");
    }
}

#[test]
fn llama_servers_benchmark_runs_with_its_own_command_line() {
    let fixture = Fixture::new(&model("llama"));
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_nibmul"));
    let flags = "-c 8192 -ngl 999 -ctk f16 -ctv f16 -b 512 -ub 512 --parallel 1 --host 127.0.0.1 \
                 --port 0 --metrics --no-mmap";
    command.args(["serve", "-m"]).arg(&fixture.model).args(flags.split_whitespace());
    command.stderr(std::process::Stdio::piped());
    let server = Server::spawn(command);
    let body = json!({"prompt": " benchmark".repeat(8), "n_predict": 9, "temperature": 0, "seed": 42,
                      "top_k": 20, "cache_prompt": false, "ignore_eos": true});
    for _ in 0..2 {
        let events = server.stream("/completion", &body);
        let (last, timings) = (&events[events.len() - 1], &events[events.len() - 1]["timings"]);
        assert_eq!([&events[0]["stop"], &last["stop"]], [false, true]);
        assert_eq!(
            [&timings["cache_n"], &timings["prompt_n"], &timings["predicted_n"]],
            [0, 80, 9]
        );
        assert!(
            timings["predicted_per_second"].as_f64() > Some(0.0) && last["stop_type"] == "limit"
        );
    }
}

#[test]
fn ollama_unloads_and_loads_again() {
    let fixture = Fixture::new(&model("qwen35"));
    let server = Server::start(&fixture, "-a tiny");
    let options = json!({"num_predict": 4.0, "num_ctx": 512, "num_gpu": 0, "temperature": 0});
    let mut body = body("/api/generate", "hello", options);
    body["think"] = false.into();
    let first = server.post("/api/generate", &body);
    assert_eq!([&first["prompt_eval_count"], &first["eval_count"]], [9, 4]);
    assert!(first["eval_duration"].as_u64() > Some(0) && first["done_reason"] == "length");
    assert_eq!(server.post("/api/generate", &body)["prompt_eval_cached_count"], 8);
    assert_eq!(server.get("/api/ps")["models"][0]["name"], "tiny:latest");
    assert_eq!(first["model"], "tiny:latest");

    let unload = json!({"model": "any", "keep_alive": 0});
    assert_eq!(server.post("/api/generate", &unload)["done_reason"], "unload");
    assert_eq!(server.get("/api/ps"), json!({"models": []}));
    body["keep_alive"] = "0s".into();
    let cold = server.post("/api/generate", &body);
    assert_eq!(
        (&cold["context"], &cold["prompt_eval_cached_count"]),
        (&first["context"], &json!(0))
    );
    assert_eq!(server.get("/api/ps"), json!({"models": []}));
    assert_eq!(server.post("/api/chat", &json!({"model": "any"}))["done_reason"], "load");

    body["context"] = first["context"].clone();
    assert_eq!(server.post("/api/generate", &body)["prompt_eval_count"], 9 + 4 + 9);
    let file = std::fs::File::options().write(true).open(&fixture.model).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let reply = server.try_post("/api/generate", &body);
    assert!(reply.status == 500 && reply.text.contains("has changed"), "{}", reply.text);
}

#[test]
fn usage_and_log_probabilities_are_the_models_own() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    let file = fixture.logits(&[104, 105], "");
    let logits = crate::program::floats(&file[file.len() - 4 * 258..]);
    let expected =
        f64::from(logits[65]) - logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
    let ask = |route: &str, name: &str, value: Value| {
        body(route, "hi", json!({"max_tokens": 2, "logit_bias": {"65": 100}, name: value}))
    };

    let odds = &server.post("/completion", &ask("/completion", "n_probs", json!(3)))["completion_probabilities"]
        [0];
    assert!((odds["logprob"].as_f64().unwrap() - expected).abs() < 1e-4, "{odds} {expected}");
    let best = (0..258).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    assert_eq!((&odds["top_logprobs"][0]["id"], &odds["bytes"]), (&json!(best), &json!([65])));
    assert_eq!(odds["top_logprobs"].as_array().unwrap().len(), 3);

    let reply = server.post("/v1/completions", &ask("/v1/completions", "logprobs", json!(1)));
    let legacy = &reply["choices"][0]["logprobs"];
    assert_eq!(
        (&legacy["token_logprobs"][0], &legacy["text_offset"]),
        (&odds["logprob"], &json!([0, 1]))
    );
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 1);

    let mut chat = ask("/v1/chat/completions", "logprobs", json!(true));
    chat["stream_options"] = json!({"include_usage": true});
    let events = server.stream("/v1/chat/completions", &chat);
    assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(events[1]["choices"][0]["logprobs"]["content"][0]["token"], "A");
    assert_eq!(events[3]["choices"][0]["finish_reason"], "length");
    assert_eq!(
        (&events[4]["choices"], &events[4]["usage"]["total_tokens"]),
        (&json!([]), &json!(7))
    );
}
