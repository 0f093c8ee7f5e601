//! Paths, folders, the Ollama store, and the variables that say where things are.

use serde_json::json;

use super::*;

#[test]
fn a_file_is_itself_and_a_wrong_path_is_explained() {
    let hub = Hub::new(named(&[]));
    let user = User::of(&hub);
    let file = user.home.path().join("models/m.gguf");
    assert_refused(user.resolve(&file), "cannot open");
    write(&file, "anything");
    assert_eq!(user.resolve(&file).unwrap(), file);
    assert_refused(user.resolve(file.parent().unwrap()), "name a file, such as");
    assert_refused(user.resolve(user.home.path()), "is a folder with no model.safetensors");
    assert_refused(user.resolve("owner/repo"), "write hf:owner/repo");
}

#[test]
fn a_folder_is_converted_again_only_when_it_changes() {
    let hub = Hub::new(named(&[]));
    let user = User::of(&hub);
    let folder = user.home.path().join("模型 1");
    TinyModel::llama().write(&folder);
    let first = user.resolve(&folder).unwrap();
    assert!(first.starts_with(user.home.path().join(".cache/huggingface/assets/nibmul")));
    assert_eq!(user.resolve(folder.join(".")).unwrap(), first);
    assert_eq!((user.conversions(), fs::read_dir(&folder).unwrap().count()), (1, 4));

    let weights = fs::File::options().write(true).open(folder.join("model.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(1 << 30)).unwrap();
    assert!(user.resolve(&folder).unwrap().is_file() && !first.exists());
    assert_eq!(user.conversions(), 2);
}

#[test]
fn ollama_names_lead_to_their_blobs() {
    let hub = Hub::new(named(&[]));
    let user = User::of(&hub);
    let store = user.home.path().join(".ollama/models");
    let add = |manifest: &str, kinds: &[&str], hash: &str| {
        let layers = kinds.iter().map(|kind| {
            let digest = format!("sha256:{}", if *kind == "model" { hash } else { "other" });
            json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest})
        });
        let text = json!({"layers": Vec::from_iter(layers)}).to_string();
        write(&store.join("manifests").join(manifest), text);
        let blob = store.join("blobs").join(format!("sha256-{hash}"));
        write(&blob, "GGUF");
        blob
    };
    let [a, b, c] = ["a", "b", "c"].map(|digit| digit.repeat(64));
    let latest = add("registry.ollama.ai/library/qwen/latest", &["projector", "model"], &a);
    let tagged = add("registry.ollama.ai/library/qwen/9b-q4_K_M", &["model", "template"], &b);
    let foreign = add("hf.co/owner/repo/Q8_0", &["model"], &c);
    add("registry.ollama.ai/me/tuned/latest", &["model", "adapter"], &a);
    add("registry.ollama.ai/me/cloud/latest", &[], &a);
    add("registry.ollama.ai/me/hostile/latest", &["model"], "x/../../elsewhere");

    assert_eq!(user.resolve("ollama:qwen").unwrap(), latest);
    assert_eq!(user.resolve("ollama:Qwen:9b-q4_k_m").unwrap(), tagged);
    assert_eq!(user.resolve("ollama:hf.co/owner/repo:Q8_0").unwrap(), foreign);
    assert_refused(user.resolve("ollama:qwen:1b"), "tags of qwen are 9b-q4_K_M, latest");
    assert_refused(user.resolve("ollama:llama"), "run `ollama pull llama`");
    assert_refused(user.resolve("ollama:me/tuned"), "LoRA adapter");
    assert_refused(user.resolve("ollama:me/cloud"), "no GGUF on this machine");
    assert_refused(user.resolve("ollama:me/hostile"), "are missing");
    assert_refused(user.resolve("ollama:"), "does not name a model");
}

#[test]
fn variables_have_their_standard_meanings() {
    let read = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.into());
        Settings::new(Some("/home".into()), lookup)
    };
    let ranked = [
        ("HF_HUB_CACHE", "~/a", "/home/a"),
        ("HUGGINGFACE_HUB_CACHE", "/b", "/b"),
        ("HF_HOME", "/c", "/c/hub"),
        ("XDG_CACHE_HOME", "/d", "/d/huggingface/hub"),
        ("HF_HOME", "", "/home/.cache/huggingface/hub"),
    ];
    for first in 0..ranked.len() {
        let set: Vec<_> = ranked[first..].iter().map(|&(name, value, _)| (name, value)).collect();
        assert_eq!(read(&set).hub_cache, Some(ranked[first].2.into()));
    }
    for (text, seconds) in
        [("1500000000", 86_400), ("inf", 86_400), ("3", 3), ("-1", 10), ("x", 10)]
    {
        assert_eq!(read(&[("HF_HUB_ETAG_TIMEOUT", text)]).metadata_timeout.as_secs(), seconds);
    }
    assert!(
        read(&[("HF_HUB_OFFLINE", "Yes")]).offline && !read(&[("HF_HUB_OFFLINE", "0")]).offline
    );
    assert_eq!(read(&[("HF_ENDPOINT", "https://mirror.test/")]).endpoint, "https://mirror.test");
    assert_eq!(read(&[("HF_TOKEN", "t")]).read_token().as_deref(), Some("t"));
    assert_eq!(
        read(&[("HF_TOKEN", "t"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).read_token(),
        None
    );
    assert_eq!(read(&[("OLLAMA_MODELS", "/o")]).ollama_stores, [PathBuf::from("/o")]);
}
