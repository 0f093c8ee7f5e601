//! Choosing files, the cache's layout, and when the network is used.

use serde_json::json;

use super::*;

fn go_down(hub: &Hub) {
    hub.spoil(|_, response| *response = Response::new(502, ""));
}

#[test]
fn the_cache_has_the_standard_layout_and_then_needs_no_network() {
    let name = "sub folder/m #1.gguf";
    let hub = Hub::new(named(&[name]));
    let user = User::of(&hub);
    let path = user.resolve(MODEL).unwrap();
    assert_eq!(path, user.cached(&format!("snapshots/{}/{name}", hub.commit())));
    assert_eq!(fs::read_to_string(&path).unwrap(), name);
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), hub.commit());
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(&path).unwrap(),
        Path::new("../../../blobs").join(mock::sha256(name.as_bytes()))
    );
    hub.requests();
    assert_eq!(user.resolve(MODEL).unwrap(), path);
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn a_quant_picks_its_own_files() {
    let shards = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let others = ["m-BF16.gguf", "mmproj-F16.gguf", "m.q4_k_m.gguf", "m-Q6_K_L.gguf", "README.md"];
    let hub = Hub::new(named(&[&shards[..], &others, &["m-Q5_0-00001-of-00002.gguf"]].concat()));
    let user = User::of(&hub);
    let pick = |quant: &str| user.resolve(format!("{MODEL}{quant}"));
    let first = pick(":q8_0").unwrap();
    assert!(first.ends_with(shards[0]) && hub.downloads().len() == 2);
    // What is cached must not stand in for the default, nor one shard for both.
    assert!(pick("").unwrap().ends_with("m.q4_k_m.gguf"));
    let second = first.with_file_name("m-Q8_0-00002-of-00002.gguf");
    fs::remove_file(&second).unwrap();
    assert!(pick(":Q8_0").unwrap() == first && second.exists());
    assert!(pick(":m-BF16.gguf").unwrap().ends_with("m-BF16.gguf"));
    assert_refused(pick(":F16"), "has no F16 file: it has m-BF16.gguf");
    assert_refused(pick(":Q6_K"), "has no Q6_K file");
    assert_refused(pick(":Q5_0"), "lacks the shard m-Q5_0-00002-of-00002.gguf");
}

#[test]
fn a_draft_model_is_never_chosen() {
    let drafts =
        ["dflash-Q4_K_M.gguf", "EAGLE3-Q4_K_M.gguf", "a/m-dspark-Q4_K_M.gguf", "mtp-Q4_K_M.gguf"];
    let wanted = "The-Model-Itself-MTP-Q4_K_M.gguf";
    let hub = Hub::new(named(&[&drafts[..], &[wanted]].concat()));
    for name in [MODEL, "hf:owner/repo:q4_k_m"] {
        assert!(User::of(&hub).resolve(name).unwrap().ends_with(wanted));
    }
    assert_refused(User::of(&Hub::new(named(&drafts))).resolve(MODEL), "holds no GGUF model");
}

#[test]
fn only_pull_looks_for_a_newer_revision_and_it_survives_an_outage() {
    let hub = Hub::new(named(&["m.gguf"]));
    let mut user = User::of(&hub);
    let old = user.resolve(MODEL).unwrap();
    hub.upload("m.gguf", "newer");
    assert_eq!(user.resolve(MODEL).unwrap(), old);
    hub.spoil_downloads(1, |response| response.body[0] ^= 1);
    assert_refused(user.pull(MODEL), "damaged");
    assert_eq!(user.resolve(MODEL).unwrap(), old);

    let new = user.pull(MODEL).unwrap();
    assert_eq!(fs::read(&new).unwrap(), b"newer");
    assert_eq!(user.resolve(MODEL).unwrap(), new);
    go_down(&hub);
    assert_eq!(user.pull(MODEL).unwrap(), new);
    assert_refused(User::of(&hub).pull(MODEL), "check the connection");
    hub.requests();
    user.settings.offline = true;
    assert_eq!(user.pull(MODEL).unwrap(), new);
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn safetensors_are_converted_once() {
    let hub = Hub::new(TinyModel { shards: 2, ..TinyModel::llama() }.files());
    hub.upload("consolidated.safetensors", "the same weights again");
    let user = User::of(&hub);
    let path = user.resolve(MODEL).unwrap();
    assert_eq!(Gguf::open(&path).unwrap().metadata.get("general.name").unwrap(), Some("repo"));
    assert_eq!(hub.downloads().len(), 6);
    assert!(user.resolve("hf:owner/repo:Q8_0").unwrap().ends_with("repo-Q8_0.gguf"));
    assert_refused(user.resolve("hf:owner/repo:Q2_K"), "not to Q2_K");

    // Neither deleting the originals nor a new README costs a download or a conversion.
    fs::remove_dir_all(user.cached("blobs")).unwrap();
    assert_eq!(hub.downloads().len(), 0);
    assert_eq!(user.resolve(MODEL).unwrap(), path);
    assert_eq!(hub.requests().len(), 0);
    hub.upload("README.md", "news");
    assert_eq!(user.pull(MODEL).unwrap(), path);
    assert_eq!((hub.downloads().len(), user.conversions()), (0, 2));

    hub.upload("chat_template.jinja", "new");
    let metadata = Gguf::open(&user.pull(MODEL).unwrap()).unwrap().metadata;
    assert_eq!(metadata.get("tokenizer.chat_template").unwrap(), Some("new"));
}

/// If this fails, users' converted models would be lost to the new release.
#[test]
fn a_cache_from_the_first_release_is_found() {
    let hub = Hub::new(named(&[]));
    let user = User::of(&hub);
    let commit = "c".repeat(40);
    let files = json!([
        {"path": "model.safetensors", "size": 9, "hash": "bb"},
        {"path": "config.json", "size": 9, "hash": "aa"},
    ]);
    let listing = json!({"commit": commit, "files": files}).to_string();
    write(&user.cached(&format!("nibmul/listings/{commit}.json")), listing);
    let converted = user.cached("nibmul/df3f3700c46ddebf/repo-Q4_K_M.gguf");
    write(&converted, "GGUF");
    assert_eq!(user.resolve(MODEL).unwrap(), converted);
}

#[test]
fn a_model_that_would_be_refused_is_not_downloaded() {
    let gemma = TinyModel::llama().with("config.json", json!({"model_type": "gemma"}));
    let hub = Hub::new(gemma.files());
    assert_refused(User::of(&hub).pull(MODEL), "not \"gemma\"");
    assert!(hub.downloads().iter().all(|request| request.path.ends_with(".json")));

    for files in [TinyModel::llama().files(), named(&["m.gguf"])] {
        let hub = Hub::new(files);
        let mut user = User::of(&hub);
        user.limits.memory = Some(8 << 20);
        let Err(Error::BudgetTooSmall { minimum, .. }) = user.pull(MODEL) else { panic!() };
        assert_eq!(hub.downloads().len(), 0);
        user.limits.memory = Some(minimum);
        user.pull(MODEL).unwrap();
    }
}

#[test]
fn another_clients_downloads_are_used() {
    let hub = Hub::new(named(&["m-Q4_K_M.gguf", "m-Q8_0.gguf"]));
    let user = User::of(&hub);
    let theirs = user.cached(&format!("snapshots/{}/m-Q8_0.gguf", hub.commit()));
    write(&theirs, "m-Q8_0.gguf");
    write(&user.cached("refs/main"), hub.commit());
    assert_eq!(user.resolve("hf:owner/repo:q8_0").unwrap(), theirs);
    assert_eq!(hub.requests().len(), 0);
    assert!(user.resolve(MODEL).unwrap().ends_with("m-Q4_K_M.gguf"));

    let user = User::of(&hub);
    TinyModel::llama().write(&user.cached(&format!("snapshots/{}", hub.commit())));
    write(&user.cached("refs/main"), hub.commit());
    go_down(&hub);
    assert!(user.resolve(MODEL).unwrap().ends_with("repo-Q4_K_M.gguf"));
}
