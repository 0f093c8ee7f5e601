//! Embeddings, and filling in the middle of a text.

use serde_json::{Value, json};

use super::client::Server;
use super::formats::reciter;
use crate::gguf::{File, flag, int};
use crate::models::{END, VOCABULARY, model};
use crate::program::{Fixture, floats};

fn numbers(vector: &Value) -> Vec<f32> {
    serde_json::from_value(vector.clone()).unwrap()
}

/// The head is linear, so it turns a pooled state into the same pooling of the logits.
fn assert_pooled(file: &File, tokens: &[u32], rows: std::ops::Range<usize>, flags: &str) {
    let fixture = Fixture::new(file);
    let ask = json!({"model": "m", "prompt": "some words"});
    let vector =
        numbers(&Server::start(&fixture, flags).post("/api/embeddings", &ask)["embedding"]);
    let logits = fixture.logits(tokens, flags);
    let logits = floats(&logits[logits.len() - 4 * VOCABULARY * tokens.len()..]);
    let head = file.tensors.get("output.weight").unwrap_or(&file.tensors["token_embd.weight"]);
    for (token, weights) in floats(&head.data).chunks(vector.len()).enumerate() {
        let found: f32 = weights.iter().zip(&vector).map(|(weight, x)| weight * x).sum();
        let sum: f32 = rows.clone().map(|row| logits[row * VOCABULARY + token]).sum();
        assert!((found - sum / rows.len() as f32).abs() < 1e-2, "{found} for {sum} in {rows:?}");
    }
}

#[test]
fn a_text_is_pooled_as_the_file_says() {
    let (mut file, mut tokens) = (model("llama"), b"some words".map(u32::from).to_vec());
    assert_pooled(&file, &tokens, 0..10, "-b 4");
    file.set("llama.pooling_type", int(2));
    assert_pooled(&file, &tokens, 0..1, "");
    file.set("llama.pooling_type", int(3));
    file.set("tokenizer.ggml.add_eos_token", flag(true));
    tokens.push(END);
    assert_pooled(&file, &tokens, 10..11, "-b 4");
}

#[cfg(feature = "cuda")]
mod gpu {
    #[test]
    #[ignore = "needs a CUDA driver"]
    fn a_text_is_pooled() {
        let tokens = b"some words".map(u32::from);
        super::assert_pooled(&super::model("llama"), &tokens, 0..10, "-b 4 --device cuda");
    }
}

#[test]
fn every_route_gives_the_same_unit_vectors_whatever_shares_the_batch() {
    let fixture = Fixture::new(&model("qwen35moe"));
    let alone = Server::start(&fixture, "");
    let shared = Server::start(&fixture, "--parallel 3 -b 8 -c 100000");
    let _decoding = shared.send("POST /completion", "", &super::load::endless(false));
    let texts = ["a", "some more words", "a", "the longest text of them all"];
    let reply = shared.post("/v1/embeddings", &json!({"input": texts}));
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["data"][3]["index"]], [45, 3]);
    for (text, entry) in texts.iter().zip(reply["data"].as_array().unwrap()) {
        let ollama = alone.post("/api/embed", &json!({"model": "m", "input": text}));
        assert_eq!(ollama["embeddings"][0], entry["embedding"]);
        let length: f32 = numbers(&entry["embedding"]).iter().map(|x| x * x).sum();
        assert!((length - 1.0).abs() < 1e-5);
    }
    let one = json!({"input": b"a", "dimensions": 1.0, "encoding_format": "base64"});
    let is_positive = numbers(&reply["data"][0]["embedding"])[0] > 0.0;
    let expected = if is_positive { "AACAPw==" } else { "AACAvw==" };
    assert_eq!(alone.post("/v1/embeddings", &one)["data"][0]["embedding"], expected);

    let mut long = json!({"model": "m", "input": "x".repeat(600)});
    assert_eq!(alone.post("/api/embed", &long)["prompt_eval_count"], 512);
    long["truncate"] = false.into();
    assert_eq!(
        ["/api/embed", "/v1/embeddings"].map(|at| alone.try_post(at, &long).status),
        [400; 2]
    );
}

#[test]
fn a_gap_is_asked_for_with_the_models_own_markers() {
    let markers = "<|repo_name|><|file_sep|><|fim_prefix|><|fim_suffix|><|fim_middle|>";
    let fixture = Fixture::new(&reciter("", &format!("{markers}done")));
    let server = Server::start(&fixture, "-c 100");
    let extra = json!([{"filename": "x.rs", "text": "X"}]);
    let mut body = json!({"input_prefix": "P", "prompt": "p", "input_suffix": "S", "input_extra": extra,
                          "n_indent": 4, "t_max_predict_ms": 500, "temperature": 0});
    let reply = server.post("/infill", &body);
    let expected = "<|repo_name|>myproject\n<|file_sep|>x.rs\nX<|file_sep|>filename\n\
                    <|fim_prefix|>Pp<|fim_suffix|>S<|fim_middle|>";
    assert_eq!([&reply["prompt"], &reply["content"]], [expected, "done"]);

    body["input_prefix"] = ("0".repeat(200) + "<|fim_suffix|>").into();
    body["input_suffix"] = ("S".to_owned() + &"1".repeat(200)).into();
    let reply = server.post("/infill", &body);
    let (zeros, ones) = ("0".repeat(38), "1".repeat(17));
    let expected =
        format!("<|fim_prefix|>{zeros}<|fim_suffix|>p<|fim_suffix|>S{ones}<|fim_middle|>");
    assert_eq!((&reply["prompt"], &reply["tokens_evaluated"]), (&json!(expected), &json!(74)));
    for route in ["/v1/completions", "/api/generate"] {
        let mut body = super::body(route, "P", json!({"temperature": 0}));
        body["suffix"] = "S".into();
        assert_eq!(super::content(&server.stream(route, &body)), "done");
    }
}
