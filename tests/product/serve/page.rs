//! The page at `/`, and its live figures. `checks/page` tries it in a browser.

use serde_json::{Value, json};

use super::client::Server;
use crate::models::{model, with_experts};
use crate::program::Fixture;

const BROWSER: &str = "Accept: text/html,*/*;q=0.8\r\n";

#[test]
fn a_browser_gets_the_page_and_other_clients_their_text() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--api-key secret");
    let page = server.call("GET /", BROWSER, "").ok();
    assert!(page.text.starts_with("<!doctype html>") && !page.text.contains("://"));
    assert!(page.headers.contains("content-type: text/html") && page.headers.contains("'sha256-"));
    assert_eq!(server.call("GET /", "X-Api-Key: secret\r\n", "").text, "Ollama is running");
    assert_eq!(server.call("GET /status", BROWSER, "").status, 401);

    let without = Server::start(&fixture, "--no-webui");
    assert_eq!(without.call("GET /", BROWSER, "").text, "Ollama is running");
    assert_eq!(without.get("/status")["expert_map"], json!([]));
}

#[test]
fn the_page_may_call_its_own_server_and_a_neighbour_may_not() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "");
    for (host, origin, status) in [
        ("localhost:8080", "http://localhost:8080", 200),
        ("localhost:8080", "http://localhost:3000", 403),
        ("localhost:8080", "null", 403),
        ("other.test", "http://other.test", 403),
    ] {
        let headers = format!("Host: {host}\r\nOrigin: {origin}\r\n");
        assert_eq!(server.call("POST /tokenize", &headers, "{}").status, status, "{origin}");
    }
}

fn count(status: &Value, letter: char) -> u64 {
    let layers = status["expert_map"].as_array().unwrap().iter();
    layers.map(|layer| layer.as_str().unwrap().matches(letter).count() as u64).sum()
}

#[test]
fn the_map_follows_the_cache() {
    let fixture = Fixture::new(&with_experts("granitemoe", 64));
    assert_eq!(count(&Server::start(&fixture, "").get("/status"), 'r'), 3 * 64);

    let refusal = fixture.refuses("serve --port 0 -t 1 --memory 1M", "minimum");
    let least = refusal.trim_end().rsplit(' ').next().unwrap();
    let server = Server::start(&fixture, &format!("--memory {least}"));
    assert_eq!(count(&server.get("/status"), 'd'), 3 * 64);
    server.post("/completion", &json!({"prompt": "hello", "n_predict": 9, "ignore_eos": true}));
    let status = server.get("/status");
    let [misses, evictions] = ["misses", "evictions"].map(|it| status["experts"][it].as_u64());
    let in_ram = count(&status, 'r');
    assert!(evictions > Some(0) && (2..misses.unwrap().min(3 * 64)).contains(&in_ram), "{status}");
    assert_eq!((count(&status, 'd'), &status["decoded_tokens"]), (3 * 64 - in_ram, &json!(8)));
    assert!(status["rss_bytes"].as_u64() <= status["budget_bytes"].as_u64());

    server.post("/api/generate", &json!({"model": "any", "keep_alive": 0}));
    assert_eq!(count(&server.get("/status"), 'd'), 3 * 64);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA driver"]
fn the_map_shows_what_a_gpu_holds() {
    use crate::gpu::{CUDA, least_gpu_memory};

    let (fixture, flags) = (Fixture::new(&model("granitemoe-quantized")), "--ctx 32 -b 32");
    let places = |gpu_memory: u64| {
        let server = Server::start(&fixture, &format!("{CUDA} {flags} --gpu-memory {gpu_memory}"));
        server.post("/completion", &json!({"prompt": "ab", "n_predict": 9, "ignore_eos": true}));
        ['g', 'r'].map(|letter| count(&server.get("/status"), letter))
    };
    assert_eq!(places(1 << 30), [24, 0]);
    let [on_gpu, in_ram] = places(least_gpu_memory(&fixture, flags) + (3 << 20));
    assert!(on_gpu > 0 && in_ram > 0 && on_gpu + in_ram == 24, "{on_gpu} and {in_ram}");
}
