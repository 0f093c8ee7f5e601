//! `ollama:NAME`: the layers beside the weights.

use std::fs;

use serde_json::{Value, json};

use crate::gguf::File;
use crate::mock::sha256;
use crate::models::{END, END_THINK, with_end_think};
use crate::program::Fixture;

const TURNS: &str = r#"[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]"#;

/// Someone whose Ollama store has one model, with these layers besides its weights.
pub fn store(layers: &[(&str, &str)]) -> Fixture {
    let mut user = Fixture::new(&File::default());
    let (weights, folder) =
        (with_end_think("llama").bytes(), "manifests/registry.ollama.ai/library/m");
    [folder, "blobs"].iter().for_each(|folder| fs::create_dir_all(user.path(folder)).unwrap());
    let blobs = layers.iter().map(|&(kind, text)| (kind, text.as_bytes()));
    let layers = blobs.chain([("model", &weights[..])]).map(|(kind, bytes)| {
        let hash = sha256(bytes);
        fs::write(user.path(&format!("blobs/sha256-{hash}")), bytes).unwrap();
        let media_type = format!("application/vnd.ollama.image.{kind}");
        json!({"mediaType": media_type, "digest": format!("sha256:{hash}")})
    });
    let manifest = json!({"layers": Vec::from_iter(layers)});
    fs::write(user.path(folder).join("latest"), manifest.to_string()).unwrap();
    (user.model, user.variables) =
        ("ollama:m".into(), vec![("OLLAMA_MODELS", user.path("").into())]);
    user
}

fn with_parameters(parameters: Value) -> Fixture {
    store(&[("params", &parameters.to_string())])
}

/// The tokens of a text in which `|` ends a turn.
fn prompt(text: &str) -> Value {
    text.bytes().map(|byte| if byte == b'|' { END } else { byte.into() }).collect()
}

#[test]
fn the_system_message_and_the_turns_open_the_conversation() {
    let user = store(&[("system", "S"), ("messages", TURNS)]);
    let asked = |flags: &str| user.json(&format!("run hi -n 0 {flags}"))["prompt_tokens"].take();
    assert_eq!(asked(""), prompt("s:S|u:Q|a:A|u:hi|"));
    assert_eq!(asked("--system T"), prompt("s:T|u:Q|a:A|u:hi|"));
    assert_eq!(asked("--system="), prompt("u:Q|a:A|u:hi|"));
    assert_eq!(asked("--raw"), prompt("hi"));
    let answer = user.stdout("run hi -n 6 --temp 0");
    assert_eq!(
        user.pipe("chat -n 6 --temp 0", b"hi\n/clear\nhi").stdout,
        answer.repeat(2).as_bytes()
    );
}

#[test]
fn parameters_are_defaults_under_the_flags() {
    let plain = store(&[]);
    let tokens = |user: &Fixture, flags: &str| {
        user.json(&format!("run hi --ignore-eos {flags}"))["tokens"].take()
    };
    let user = with_parameters(json!({
        "temperature": 3, "top_k": 9.0, "top_p": 0.9, "min_p": 0, "seed": 7, "num_predict": 12, "num_ctx": 64,
    }));
    assert_eq!(
        tokens(&user, ""),
        tokens(&plain, "--temp 3 --top-k 9 --top-p 0.9 --min-p 0 --seed 7 -n 12")
    );
    assert_eq!(tokens(&user, "--temp 0 -n 5"), tokens(&plain, "--temp 0 -n 5"));
    assert_eq!(
        [&user.json("inspect")["context"], &user.json("inspect -c 99")["context"]],
        [64, 99]
    );
    user.refuses(&format!("run {}", "x".repeat(70)), "the context holds 64");

    let penalised = with_parameters(json!({"presence_penalty": 100, "repeat_last_n": -1}));
    let mut all: Vec<u32> = serde_json::from_value(tokens(&penalised, "--temp 0 -n 200")).unwrap();
    all.sort_unstable();
    all.dedup();
    assert_eq!(all.len(), 200);

    // Nothing repeats, so sooner or later it writes the control token, which is never shown.
    let stopping = with_parameters(
        json!({"presence_penalty": 100, "repeat_last_n": -1, "stop": ["</think>"]}),
    );
    let [stopped, overridden] = ["", "--stop never"]
        .map(|flags| stopping.json(&format!("run hi --ignore-eos --temp 0 -n 255 {flags}")));
    assert_eq!([&stopped["stop_reason"], &overridden["stop_reason"]], ["stop", "length"]);
    assert_eq!(stopped["tokens"].as_array().unwrap().last().unwrap(), END_THINK);
}

#[test]
fn what_is_not_applied_is_said() {
    let parameters = r#"{"mirostat": 2, "num_gpu": 9, "stop": null, "odd\u001b": []}"#;
    let user =
        store(&[("template", "{{ .Prompt }}"), ("params", parameters), ("messages", "null")]);
    let said = user.stderr("run hi -n 1");
    assert!(
        said.contains(r"sets mirostat, odd\u{1b}, which") && said.contains("Go TEMPLATE"),
        "{said}"
    );
    for flags in ["--raw", "--chat-template {{messages}}"] {
        assert!(!user.stderr(&format!("run hi -n 1 {flags}")).contains("TEMPLATE"));
    }
}

#[test]
fn a_layer_that_is_wrong_or_missing_is_named() {
    with_parameters(json!({"top_p": 7})).refuses("run hi", "in the Modelfile of m, top-p must be");
    with_parameters(json!({"repeat_penalty": -1})).refuses("run hi", "repeat_penalty must be");
    with_parameters(json!({"stop": 7})).refuses("run hi", "expected a sequence");
    let user = store(&[("system", "S")]);
    fs::remove_file(user.path(&format!("blobs/sha256-{}", sha256(b"S")))).unwrap();
    user.refuses("chat", "the SYSTEM lines of m are missing");
}

#[cfg(feature = "serve")]
#[test]
fn requests_override_the_layers() {
    let parameters = r#"{"temperature": 2, "top_k": 5, "num_predict": 3, "num_ctx": 40, "stop": ["x"], "repeat_penalty": 1.5}"#;
    let user = store(&[("system", "S"), ("messages", TURNS), ("params", parameters)]);
    let server = crate::serve::client::Server::start(&user, "--top-k 6");
    let generated = |mut body: Value| {
        (body["model"], body["stream"], body["prompt"]) = ("m".into(), false.into(), "hi".into());
        body["options"] = json!({"num_predict": 0});
        server.post("/api/generate", &body)["context"].take()
    };
    assert_eq!(generated(json!({})), prompt("s:S|u:Q|a:A|u:hi|"));
    assert_eq!(generated(json!({"system": "T"})), prompt("s:T|u:Q|a:A|u:hi|"));
    assert_eq!(generated(json!({"context": b"z"})), prompt("zu:hi|"));
    let chat = json!({"messages": [{"role": "user", "content": "hi"}]});
    assert_eq!(
        server.post("/apply-template", &chat)["prompt"],
        "s:S<end>u:Q<end>a:A<end>u:hi<end>"
    );
    assert_eq!(server.post("/v1/chat/completions", &chat)["usage"]["prompt_tokens"], 17);
    assert_eq!(server.post("/api/show", &json!({"model": "m"}))["system"], "S");

    let settings = |body: Value| {
        let all = server.post("/completion", &body)["generation_settings"].take();
        json!(
            ["temperature", "top_k", "n_predict", "stop", "repeat_penalty"].map(|name| &all[name])
        )
    };
    assert_eq!(settings(json!({"prompt": "hi"})), json!([2.0, 6, 3, ["x"], 1.5]));
    let own = json!({"prompt": "hi", "temperature": 0, "top_k": 7, "n_predict": -1, "stop": [], "repeat_penalty": 1});
    assert_eq!(settings(own), json!([0.0, 7, -1, [], 1.0]));
}

#[cfg(feature = "serve")]
#[test]
fn a_server_without_a_template_says_that_the_system_message_is_lost() {
    use std::io::{BufRead, BufReader};

    let (user, mut bare) = (store(&[("system", "S")]), with_end_think("llama"));
    let blob = user.path(&format!("blobs/sha256-{}", sha256(&bare.bytes())));
    bare.keys.remove("tokenizer.chat_template");
    bare.write(&blob);
    let mut server = user.command("serve --port 0").spawn().unwrap();
    let said = BufReader::new(server.stderr.take().unwrap()).lines().next();
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(said.unwrap().unwrap().contains("SYSTEM and MESSAGE lines are not applied"));
}
