//! `hf:` models: what is known of one before it is downloaded, and the way to the hub.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use crate::gguf::{File, int, text};
use crate::logits::split;
use crate::models::model;
use crate::program::Fixture;
use crate::scene::Scene;

/// The commands that would download a model to run it.
fn commands() -> impl Iterator<Item = &'static str> {
    let serve = cfg!(feature = "serve").then_some("serve --port 0");
    ["run hi", "chat", "pull", "bench", "logits a --tokens 1"].into_iter().chain(serve)
}

/// A model whose last tensor has a type with no kernels.
fn ternary() -> File {
    let mut file = model("llama");
    file.tensors.get_mut("token_embd.weight").unwrap().kind = 34;
    file
}

#[test]
fn a_model_that_cannot_run_is_refused_before_any_download() {
    let (mut unknown, mut rotated) = (model("llama"), model("llama"));
    unknown.set("general.architecture", text("mamba"));
    rotated.set("prism.hadamard.version", int(1));
    for (scene, cause) in [
        (Scene::with(&[("m.gguf", unknown)]), "architecture \"mamba\""),
        (Scene::with(&[("m.gguf", rotated)]), "prism.hadamard.version"),
        (Scene::with(&split(&ternary())), "unsupported type TQ1_0"),
    ] {
        commands().for_each(|line| _ = scene.user.refuses(line, cause));
        assert!(scene.user.json("inspect")["obstacles"][0].as_str().unwrap().contains(cause));
        assert!(scene.hub.downloads().is_empty() && !scene.user.path("cache").exists());
        scene.user.stdout("tokenize");
    }
    let mut bare = model("llama");
    bare.keys.remove("tokenizer.chat_template");
    let scene = Scene::with(&[("m.gguf", bare)]);
    for line in ["run hi", "chat"] {
        scene.user.refuses(line, "no chat template");
    }
    assert!(scene.hub.downloads().is_empty());
    scene.user.stdout("run hi -n 1 --chat-template {{messages}}");
}

#[test]
fn a_budget_that_cannot_work_is_refused_before_any_download() {
    let scene = Scene::new();
    for line in commands().chain(["inspect"]) {
        scene.user.refuses(&format!("{line} --memory 20M"), "too small to run this model");
    }
    let minimum = scene.user.minimum("");
    scene.user.refuses(&format!("run hi --memory {}", minimum - 1), "the minimum is");
    #[cfg(feature = "serve")]
    scene.user.refuses(&format!("serve --port 0 --memory {minimum}"), "the minimum is");
    assert!(scene.hub.downloads().is_empty());
    let report = scene.user.json(&format!("run hi -n 1 --memory {minimum}"));
    assert!(report["peak_rss_bytes"].as_u64().unwrap_or(0) <= minimum);

    // A shorter context would fit, so `pull` goes ahead.
    Scene::new().user.stdout(&format!("pull --memory {}", minimum - 1));
}

#[test]
fn inspect_gives_the_local_report_without_the_weights() {
    let whole = model("granitemoe-quantized");
    let (scene, local) = (Scene::with(&split(&whole)), Fixture::new(&whole).json("inspect"));
    let remote = scene.user.json("inspect");
    assert_eq!((&remote["runs"], &remote["tensor_types"]), (&true.into(), &local["tensor_types"]));
    let requests = scene.hub.requests();
    let lasts: Vec<_> = requests.iter().filter_map(|request| request.range_last).collect();
    assert!(lasts.len() == 3 && lasts.iter().all(|&last| last < 256 << 10), "{lasts:?}");
    assert!(!requests.iter().any(|request| request.is_download()));

    scene.user.stdout("pull");
    scene.hub.requests();
    assert_eq!(scene.user.json("inspect"), remote);
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn the_next_default_that_runs_is_taken_and_remembered() {
    let mut scene = Scene::with(&[
        ("m-Q4_K_M.gguf", ternary()),
        ("m-Q4_K_S.gguf", ternary()),
        ("m-Q5_K_M.gguf", model("qwen3")),
        ("m-Q8_0.gguf", model("llama")),
    ]);
    assert_eq!(scene.user.json("inspect")["architecture"], "qwen3");
    let said = scene.user.stderr("run hi -n 1");
    let note = "m-Q4_K_M.gguf cannot run, so m-Q5_K_M.gguf is used instead";
    assert!(said.contains(note) && said.contains("TQ1_0"), "{said}");
    let downloads = scene.hub.downloads();
    assert!(downloads.len() == 1 && downloads[0].path.ends_with("m-Q5_K_M.gguf"));

    // Another quant in the cache does not change what the bare name means.
    scene.user.model = "hf:owner/repo:Q8_0".into();
    scene.user.stdout("pull");
    scene.user.model = "hf:owner/repo:Q4_K_M".into();
    scene.user.refuses("run hi", "m-Q4_K_M.gguf of owner/repo cannot run: ");
    scene.hub.requests();
    scene.user.model = "hf:owner/repo".into();
    assert_eq!(scene.user.json("inspect")["architecture"], "qwen3");
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn a_cause_that_all_quants_share_is_not_looked_up_in_each() {
    let mut file = model("llama");
    file.set("general.architecture", text("mamba"));
    let scene =
        Scene::with(&["Q4_K_M.gguf", "Q4_0.gguf", "Q8_0.gguf"].map(|name| (name, file.clone())));
    scene
        .user
        .refuses("pull", "Q4_K_M.gguf of owner/repo cannot run (nor can Q4_0.gguf): the arch");
    assert!(scene.hub.requests().iter().all(|request| !request.path.contains("Q8_0")));
}

/// Starts a SOCKS5 proxy that leads only to `hub`. It reports each connection that it carries.
fn socks_proxy(hub: String) -> (String, mpsc::Receiver<()>) {
    let (listener, (report, carried)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("socks5://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            // It accepts a greeting with no password, and then a request for an IPv4 address.
            for (len, reply) in [(3, &[5, 0][..]), (10, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
                client.read_exact(&mut vec![0; len]).unwrap();
                client.write_all(reply).unwrap();
            }
            report.send(()).unwrap();
            let server = TcpStream::connect(&hub).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
                thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
            }
        }
    });
    (address, carried)
}

#[test]
fn a_proxy_is_used_or_refused_and_never_bypassed() {
    let mut scene = Scene::new();
    let variables = [("NO_PROXY", ""), ("no_proxy", ""), ("ALL_PROXY", "gopher://127.0.0.1")];
    scene.user.variables.extend(variables.map(|(name, value)| (name, value.into())));
    scene.user.refuses("pull", "ALL_PROXY is not a proxy's address");
    assert!(scene.hub.requests().is_empty());

    let (proxy, carried) = socks_proxy(scene.hub.url().replace("http://", ""));
    scene.user.variables.push(("ALL_PROXY", proxy.into()));
    scene.user.stdout("pull");
    assert_eq!(carried.try_iter().count(), scene.hub.requests().len());
}
