//! `list` and `rm`. The library's own tests look closer at the cache.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};

use crate::gguf::text;
use crate::logits::split;
use crate::models::model;
use crate::program::{Fixture, program};
use crate::scene::Scene;

/// A command that takes no model, for someone who has no stores but those in the fixture's folder.
fn call(user: &Fixture, line: &str) -> Output {
    let mut command = std::process::Command::new(program());
    let stores = ["HF_HUB_CACHE", "HF_ASSETS_CACHE", "OLLAMA_MODELS"];
    command.envs(stores.map(|name| (name, user.path("absent")))).envs(user.variables.clone());
    command.args(line.split(' ')).output().unwrap()
}

fn list(user: &Fixture, fields: &[&str]) -> Value {
    let report: Value = serde_json::from_slice(&call(user, "list --json").stdout).unwrap();
    let row = |model: &Value| Value::from_iter(fields.iter().map(|&field| model[field].clone()));
    report["models"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn what_is_listed_can_be_run_and_removed_by_that_name() {
    let (mut unknown, mut files) = (model("llama"), split(&model("qwen3")).to_vec());
    unknown.set("general.architecture", text("mamba\u{1b}[2J"));
    let sharded: usize = files.iter().map(|(_, file)| file.bytes().len()).sum();
    files
        .iter_mut()
        .for_each(|(name, _)| *name = format!("Q8_0/m-Q8_0{}", &name[name.len() - 20..]));
    files.push(("m-Q4_0.gguf".into(), unknown.clone()));
    let mut scene = Scene::with(&files);
    assert_eq!(list(&scene.user, &[]), json!([]));
    for quant in ["Q4_0", "Q8_0"] {
        scene.user.model = format!("hf:owner/repo:{quant}").into();
        scene.user.stdout("tokenize");
    }
    scene.hub.requests();
    let [good, bad] = [
        json!(["hf:owner/repo:Q8_0", sharded, true, "qwen3"]),
        json!(["hf:owner/repo:Q4_0", unknown.bytes().len(), false, null]),
    ];
    let fields = ["name", "bytes", "runs", "architecture"];
    assert_eq!(list(&scene.user, &fields), json!([good, bad]));
    let table = String::from_utf8(call(&scene.user, "list").stdout).unwrap();
    assert!(table.contains("no: the architecture \"mamba") && !table.contains('\u{1b}'), "{table}");

    assert!(call(&scene.user, "rm hf:owner/repo:q4_0").status.success());
    assert_eq!(list(&scene.user, &fields), json!([good]));
    assert_eq!(call(&scene.user, "rm hf:owner/repo:q4_0").status.code(), Some(1));
    scene.user.stdout("run hi -n 1");
    scene.user.stdout("rm");
    assert!(!scene.user.path("cache/models--owner--repo").exists());
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn ollamas_models_are_listed_and_neither_they_nor_a_users_file_are_removed() {
    let user = crate::ollama::store(&[]);
    let other = user.path("manifests/example.test/team/cloud");
    fs::create_dir_all(&other).unwrap();
    fs::write(other.join("big"), "{}").unwrap();
    user.refuses("rm", "ollama rm m");
    let models = json!([["ollama:example.test/team/cloud:big", false], ["ollama:m:latest", true]]);
    assert_eq!(list(&user, &["name", "runs"]), models);

    let fixture = Fixture::new(&model("llama"));
    fixture.refuses("rm", "is your own");
    assert!(fixture.model.exists());
}
