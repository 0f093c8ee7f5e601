use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use nibmul_kernels::Format;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::test_support::{Recorder, TinyModel, UNLIMITED, assert_refused};
use super::*;
use crate::gguf::{Gguf, Numbers, Strings, TensorInfo};

/// A model's folder, and a place for its GGUF.
struct Scene {
    root: TempDir,
    source: PathBuf,
    out: PathBuf,
}

#[derive(Debug)]
struct Output {
    gguf: Gguf,
    bytes: Vec<u8>,
}

impl Scene {
    fn new(model: &TinyModel) -> Self {
        let root = TempDir::new().unwrap();
        let (source, out) = (root.path().join("мой model"), root.path().join("out.gguf"));
        model.write(&source);
        Self { root, source, out }
    }

    fn convert(&self, target: Target, limits: &Limits) -> Result<Output> {
        let progress = Recorder::default();
        convert(&self.source, &self.out, target, limits, &progress)?;
        let (_, total, done) = progress.tasks.lock().unwrap()[0];
        assert_eq!(done, total);
        Ok(Output { gguf: Gguf::open(&self.out)?, bytes: fs::read(&self.out).unwrap() })
    }

    fn f16(&self) -> Result<Output> {
        self.convert(Target::F16, &UNLIMITED)
    }

    fn edit(&self, file: &str, change: impl Fn(Vec<u8>) -> Vec<u8>) {
        let path = self.source.join(file);
        fs::write(&path, change(fs::read(&path).unwrap_or_default())).unwrap();
    }

    fn entries(&self) -> usize {
        fs::read_dir(self.root.path()).unwrap().count()
    }
}

impl Output {
    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.gguf.tensors.iter().find(|tensor| tensor.name == format!("{name}.weight"))
    }

    fn format(&self, name: &str) -> Format {
        self.tensor(name).unwrap().format().unwrap()
    }

    fn weights(&self, name: &str) -> Vec<f32> {
        let tensor = self.tensor(name).unwrap();
        let mut weights = vec![0.0; tensor.shape.iter().product::<u64>() as usize];
        let bytes = &self.bytes[tensor.offset as usize..][..tensor.bytes as usize];
        self.format(name).dequantize(bytes, &mut weights);
        weights
    }

    fn text(&self, key: &str) -> &str {
        self.gguf.metadata.require(key).unwrap()
    }

    fn token(&self, role: &str) -> Option<u32> {
        self.gguf.metadata.get(&format!("tokenizer.ggml.{role}_token_id")).unwrap()
    }
}

fn f16(model: &TinyModel) -> Result<Output> {
    Scene::new(model).f16()
}

fn llama_with(file: &'static str, changes: Value) -> Result<Output> {
    f16(&TinyModel::llama().with(file, changes))
}

/// Its experts span more than one piece of the pipeline, and no piece ends where an expert does.
fn granite() -> TinyModel {
    TinyModel::new(1, 256, 192, Some(3))
}

#[test]
fn tensors_are_renamed_reordered_and_split() {
    let model = granite();
    let out = f16(&model).unwrap();
    let stored = |name: &str| &model.tensors[&format!("model.layers.0.{name}.weight")].1;
    let pick = |name: &str, len: usize, order: &[usize]| -> Vec<f32> {
        order.iter().flat_map(|index| &stored(name)[index * len..][..len]).copied().collect()
    };
    let (fused, expert) = ("block_sparse_moe.input_linear", 192 * 256);
    assert!(
        out.weights("blk.0.attn_q") == pick("self_attn.q_proj", 256, &[0, 2, 1, 3, 4, 6, 5, 7])
    );
    assert!(out.weights("blk.0.attn_k") == pick("self_attn.k_proj", 256, &[0, 2, 1, 3]));
    assert!(out.weights("blk.0.attn_v") == *stored("self_attn.v_proj"));
    assert!(out.weights("blk.0.ffn_gate_exps") == pick(fused, expert, &[0, 2, 4]));
    assert!(out.weights("blk.0.ffn_up_exps") == pick(fused, expert, &[1, 3, 5]));
    assert!(out.weights("blk.0.ffn_down_exps") == *stored("block_sparse_moe.output_linear"));
    assert_eq!(out.tensor("blk.0.ffn_up_exps").unwrap().shape, [256, 192, 3]);
    assert_eq!(out.format("blk.0.ffn_gate_inp"), Format::F32);
    assert_eq!(out.gguf.metadata.get("granitemoe.residual_scale").unwrap(), Some(0.25f32));
    assert_eq!(out.gguf.metadata.get("granitemoe.attention.key_length").unwrap(), Some(4u32));
    assert_eq!(out.text("general.name"), "мой model");
}

#[test]
fn the_bytes_do_not_depend_on_limits_or_on_how_the_source_is_stored() {
    let mut scene = Scene::new(&granite());
    let quantize = |scene: &Scene, memory, threads| {
        scene.convert(Target::Q4KM, &Limits { memory, threads }).unwrap().bytes
    };
    let expected = quantize(&scene, None, 1);
    assert!(quantize(&scene, None, 5) == expected);
    assert!(quantize(&scene, Some(30 << 20), 64) == expected);
    for (format, shards) in [(Format::F16, 3), (Format::F32, 1)] {
        let other = Scene::new(&TinyModel { format, shards, ..granite() });
        assert!(quantize(&other, None, 0) == expected, "{format}");
    }
    scene.f16().unwrap();
    scene.source = std::mem::replace(&mut scene.out, scene.root.path().join("second.gguf"));
    assert!(quantize(&scene, None, 2) == expected);
}

#[test]
fn formats_are_those_of_llama_quantize() {
    use Format::*;
    let quantize = |model, target| Scene::new(&model).convert(target, &UNLIMITED).unwrap();
    let out = quantize(TinyModel::new(8, 256, 32, None), Target::Q4KM);
    let series = |name| [0, 1, 2, 3, 4, 5, 6, 7].map(|i| out.format(&format!("blk.{i}.{name}")));
    assert_eq!(series("attn_v"), [Q6_K, Q4_K, Q4_K, Q6_K, Q4_K, Q4_K, Q6_K, Q6_K]);
    // Rows of 32, and then of 8.
    assert_eq!(series("ffn_down"), [Q8_0, Q5_0, Q5_0, Q8_0, Q5_0, Q5_0, Q8_0, Q8_0]);
    assert_eq!(series("attn_output"), [F16; 8]);
    assert_eq!((series("ffn_up"), series("ffn_norm")), ([Q4_K; 8], [F32; 8]));
    assert_eq!((out.format("token_embd"), out.tensor("output")), (Q6_K, None));

    let mut untied = TinyModel::new(1, 256, 32, Some(8));
    untied.add("lm_head.weight", &[8, 256]);
    let out =
        quantize(untied.with("config.json", json!({"tie_word_embeddings": false})), Target::Q4KM);
    let formats = ["token_embd", "output", "blk.0.attn_k", "blk.0.attn_v"].map(|n| out.format(n));
    assert_eq!(formats, [Q4_K, Q6_K, Q8_0, Q8_0]);

    let out = quantize(TinyModel::llama(), "Q8_0".parse().unwrap());
    assert_eq!([out.format("token_embd"), out.format("output_norm")], [Q8_0, F32]);
}

#[test]
fn llama3_rope_scaling_becomes_divisors() {
    // The two pairs turn 64 / 2π and 6.4 / 2π times in the trained context.
    let scaling = json!({
        "rope_type": "llama3", "rope_theta": 100, "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
    });
    for key in ["rope_scaling", "rope_parameters"] {
        let out = llama_with("config.json", json!({key: scaling})).unwrap();
        let divisors = out.weights("rope_freqs");
        assert!(divisors[0] == 1.0 && (divisors[1] - 7.66739).abs() < 1e-4, "{divisors:?}");
        assert_eq!(out.gguf.metadata.get("llama.rope.freq_base").unwrap(), Some(100f32));
    }
}

#[test]
fn the_vocabulary_is_ordered_typed_and_padded() {
    let out = f16(&TinyModel::llama()).unwrap();
    let strings = |key| out.gguf.metadata.require::<&Strings>(key).unwrap().clone();
    let tokens = ["<s>", "a", "é", "aé", "<end>", "<tool>", "[PAD6]", "[PAD7]"];
    assert_eq!(strings("tokenizer.ggml.tokens"), Strings::from_iter(tokens));
    assert_eq!(strings("tokenizer.ggml.merges"), Strings::from_iter(["a é"]));
    let kinds: &Numbers = out.gguf.metadata.require("tokenizer.ggml.token_type").unwrap();
    assert!(kinds.iter().map(|kind| kind.integer().unwrap()).eq([3, 1, 1, 1, 3, 4, 5, 5]));
    assert_eq!([out.token("bos"), out.token("eos"), out.token("eot")], [Some(0), Some(4), None]);
    assert_eq!(out.gguf.metadata.get("tokenizer.ggml.add_bos_token").unwrap(), Some(false));
    assert_eq!(out.text("tokenizer.ggml.pre"), "gpt-2");
    assert_eq!(out.text("tokenizer.chat_template"), "{{ messages }}");
}

#[test]
fn a_tokenizer_like_llama3s_is_recognised() {
    let pattern = concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
        ]},
        "post_processor": {"type": "Sequence", "processors": [
            {"type": "ByteLevel"},
            {"type": "TemplateProcessing",
             "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
        ]},
    });
    let generation =
        json!({"eos_token_id": [4, 5, 3], "do_sample": true, "temperature": 0.5, "top_k": 50.0});
    let model = (TinyModel::llama().with("tokenizer.json", tokenizer))
        .with("tokenizer_config.json", json!({"eos_token": "<tool>"}))
        .with("generation_config.json", generation);
    let out = f16(&model).unwrap();
    assert_eq!(out.text("tokenizer.ggml.pre"), "llama-bpe");
    assert_eq!(out.gguf.metadata.get("tokenizer.ggml.add_bos_token").unwrap(), Some(true));
    assert_eq!(["eos", "eot", "eom"].map(|role| out.token(role)), [Some(5), Some(4), Some(3)]);
    assert_eq!(out.gguf.metadata.get("general.sampling.temp").unwrap(), Some(0.5f32));
    assert_eq!(out.gguf.metadata.get("general.sampling.top_k").unwrap(), Some(50u32));
}

#[test]
fn a_pre_tokenizer_is_named_only_if_it_splits_and_merges_alike() {
    let name = |splits: &[Value], use_regex: bool, ignore_merges| {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": use_regex});
        let steps = [splits, &[bytes]].concat();
        pre_tokenizer::identify(&json!({"pretokenizers": steps}), &Value::Null, ignore_merges)
    };
    let split = |x: &str| json!({"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated"});
    let keep = |x: &str| json!({"pattern": {"Regex": x}, "behavior": "Removed", "invert": true});
    let gpt4 = concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    assert_eq!(name(&[split(gpt4)], false, Some(true)).unwrap(), "llama-bpe");
    assert_eq!(name(&[keep(gpt4)], false, Some(false)).unwrap(), "dbrx");
    let digits = json!({"type": "Digits", "individual_digits": true});
    assert_eq!(name(&[digits], true, None).unwrap(), "smollm");
    let deepseek = [
        r"\p{N}{1,3}",
        "[一-龥\u{3040}-ゟ゠-ヿ]+",
        concat!(
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?",
            "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
        ),
    ];
    assert_eq!(name(&deepseek.map(split), false, None).unwrap(), "deepseek-v3");
    assert_refused(name(&deepseek.map(split), false, Some(true)), "ignore_merges");
    assert_refused(name(&deepseek.map(keep), false, None), "none that a GGUF names");
    assert_refused(name(&[split(gpt4)], true, None), "none that a GGUF names");
    assert_refused(name(&[], false, None), "none that a GGUF names");
}

#[test]
fn a_tied_head_is_kept_only_if_it_differs() {
    // The table is longer than one piece of the comparison.
    let mut model = TinyModel::new(1, 4128, 32, None);
    let mut head = model.tensors["model.embed_tokens.weight"].clone();
    model.tensors.insert("lm_head.weight".into(), head.clone());
    assert_eq!(f16(&model).unwrap().tensor("output"), None);
    *head.1.last_mut().unwrap() = 2.0;
    model.tensors.insert("lm_head.weight".into(), head.clone());
    assert!(f16(&model).unwrap().weights("output") == head.1);
}

#[test]
fn a_merge_must_be_of_known_tokens() {
    for (merge, cause) in [
        (json!(["x", "a"]), r#"needs the token "x""#),
        (json!("a \u{1b}"), r#"needs the token "\u{1b}""#),
        (json!(["a", "a"]), r#"needs the token "aa""#),
        (json!("a"), "is not two tokens"),
    ] {
        let mut model = TinyModel::llama();
        model.json.get_mut("tokenizer.json").unwrap()["model"]["merges"] = json!([merge]);
        assert_refused(f16(&model), cause);
    }
}

#[test]
fn text_files_may_be_as_windows_saves_them() {
    let scene = Scene::new(&TinyModel::llama());
    scene.edit("chat_template.jinja", |_| "a\nb".into());
    let clean = scene.f16().unwrap();
    assert_eq!(clean.text("tokenizer.chat_template"), "a\nb");
    scene.edit("chat_template.jinja", |_| "a\r\nb".into());
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        scene.edit(file, |text| ["\u{feff}".into(), text].concat());
    }
    assert!(scene.f16().unwrap().bytes == clean.bytes);
    scene.edit("config.json", |_| b"\xff\xfe{\0}\0".into());
    assert_refused(scene.f16(), "config.json is in UTF-16");
}

#[test]
fn what_we_would_not_write_is_refused() {
    for (changes, cause) in [
        (json!({"model_type": "gemma"}), "not \"gemma\""),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "sets architectures"),
        (json!({"hidden_act": "gelu"}), "sets hidden_act"),
        (json!({"attention_bias": true}), "sets attention_bias"),
        (json!({"quantization_config": {"bits": 4}}), "sets quantization_config"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4}}), "\"yarn\""),
        (json!({"rope_scaling": {"factor": 4}}), "sets factor"),
        (json!({"num_attention_heads": 0}), "num_attention_heads in config.json is 0"),
        (json!({"num_key_value_heads": 3}), "not possible"),
        (json!({"hidden_size": null}), "lacks hidden_size"),
        (json!({"intermediate_size": 32}), "has the shape [64, 32]"),
        (json!({"num_hidden_layers": 16_000_000}), "lack model.layers.1.input_layernorm"),
        (json!({"tie_word_embeddings": false}), "lack lm_head"),
        (json!({"vocab_size": 5}), "ids up to 5"),
        (json!({"vocab_size": 16_000_000}), "not from the same model"),
    ] {
        assert_refused(llama_with("config.json", changes), cause);
    }
    for (changes, cause) in [
        (json!({"pre_tokenizer": {"type": "Whitespace"}}), "pre-tokenizer"),
        (json!({"normalizer": {"type": "Lowercase"}}), "normalizer"),
        (json!({"post_processor": {"type": "BertProcessing"}}), "post-processor"),
        (json!({"model": {"byte_fallback": true}}), "not byte-level BPE"),
        (json!({"model": {"ignore_merges": true}}), "ignore_merges"),
        (json!({"model": {"vocab": {"a": 1, "b": 1}}}), "two tokens the id 1"),
        (json!({"added_tokens": [{"id": 4, "content": "x", "lstrip": true}]}), "spaces around"),
    ] {
        assert_refused(llama_with("tokenizer.json", changes), cause);
    }
    let mut biased = TinyModel::llama();
    biased.add("model.layers.0.self_attn.q_proj.bias", &[8]);
    assert_refused(f16(&biased), "q_proj.bias");
}

#[test]
fn json_that_is_wrong_or_would_fill_the_memory_is_named() {
    let many = vec![0; 70_000];
    for (file, text, cause) in [
        ("config.json", "<html>".into(), "config.json is not valid: it is a web page"),
        ("config.json", "[]".into(), "not a JSON object"),
        ("config.json", " ".repeat(5 << 20), "at most 4 MiB"),
        (
            "tokenizer.json",
            format!(r#"{{"model":{{"merges":[{}"#, r#""","#.repeat(1_100_000)),
            "over 1048576",
        ),
        ("tokenizer.json", "version https://git-lfs".into(), "Git LFS pointer"),
        ("tokenizer.json", json!({"normalizer": many}).to_string(), "over 65536 values"),
        ("tokenizer.json", json!({"model": {"merges": [many]}}).to_string(), "over 65536 values"),
        ("tokenizer.json", json!({"model": {"merges": [["a"]]}}).to_string(), "a merge is neither"),
        ("tokenizer.json", json!({"model": "\"".repeat(600_000)}).to_string(), "over 1 MiB long"),
    ] {
        let scene = Scene::new(&TinyModel::llama());
        scene.edit(file, |_| text.clone().into());
        assert_refused(scene.f16(), cause);
    }
    let after_a_backslash = json!({"a": "\\", "b": vec![0; 600_000]});
    llama_with("tokenizer.json", after_a_backslash).unwrap();
}

#[test]
fn damaged_weight_files_are_named() {
    let scene = Scene::new(&TinyModel { shards: 2, ..TinyModel::llama() });
    let shard = "model-00002-of-00002.safetensors";
    let whole = fs::read(scene.source.join(shard)).unwrap();
    for len in [1, 7, 8, 100, whole.len() - 1] {
        scene.edit(shard, |_| whole[..len].into());
        assert_refused(
            scene.f16(),
            &format!("{shard} is truncated or damaged: it has {len} bytes"),
        );
    }
    scene.edit(shard, |_| "version https://git-lfs.github.com/spec/v1".into());
    assert_refused(scene.f16(), "Git LFS pointer");
    scene.edit(shard, |_| "<!DOCTYPE html>".into());
    assert_refused(scene.f16(), "not a safetensors file: it is a web page");
    scene.edit(shard, |_| Vec::new());
    assert_refused(scene.f16(), "it is empty");
    fs::remove_file(scene.source.join(shard)).unwrap();
    assert_refused(scene.f16(), "a shard of the model is missing");
    scene.edit(folder::INDEX, |_| r#"{"weight_map": {"a": "../b.safetensors"}}"#.into());
    assert_refused(scene.f16(), "not a safetensors file beside it");
}

#[test]
fn a_bad_weight_stops_the_conversion_and_harms_nothing() {
    for (weight, cause) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "infinite"), (1e9, "too large")]
    {
        let mut model = TinyModel::llama();
        model.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().1[77] = weight;
        let scene = Scene::new(&model);
        fs::write(&scene.out, "earlier").unwrap();
        assert_refused(scene.convert(Target::Q4KM, &UNLIMITED), cause);
        assert_refused(scene.f16(), "blk.0.ffn_up.weight");
        assert_eq!(fs::read(&scene.out).unwrap(), b"earlier");
        assert_eq!(scene.entries(), 2);
    }
}

#[test]
fn the_output_replaces_only_an_earlier_result() {
    let mut scene = Scene::new(&TinyModel::llama());
    let (gguf, notes) = (scene.out.clone(), scene.root.path().join("notes.txt"));
    scene.convert(Target::Q8_0, &UNLIMITED).unwrap();
    fs::write(&notes, "mine").unwrap();
    scene.out = notes;
    assert_refused(scene.f16(), "exists and is not a .gguf file");
    (scene.source, scene.out) = (gguf.clone(), scene.root.path().join("other.gguf"));
    assert_refused(scene.f16(), "already quantized");
    scene.source = scene.root.path().join("мой model");
    scene.out = gguf.clone();
    scene.f16().unwrap();
    (scene.source, scene.out) = (gguf, scene.root.path().join("мой model/../out.gguf"));
    assert_refused(scene.f16(), "is the source");
}

#[test]
fn a_killed_runs_file_is_cleared_but_a_running_ones_is_kept() {
    let scene = Scene::new(&TinyModel::llama());
    let abandoned = scene.root.path().join("out.gguf.1-0.nibmul-partial");
    File::create(&abandoned).unwrap().write_all(b"GGUF").unwrap();
    let (running, mut file) = Staged::create(&scene.out).unwrap();
    file.write_all(b"running").unwrap();
    scene.f16().unwrap();
    assert!(!abandoned.exists());
    running.commit().unwrap();
    drop(file);
    assert_eq!(fs::read(&scene.out).unwrap(), b"running");
}

#[test]
fn a_small_budget_is_refused_with_the_least_that_works() {
    let scene = Scene::new(&TinyModel::llama());
    let under = |bytes| scene.convert(Target::Q4KM, &Limits { memory: Some(bytes), threads: 8 });
    let Err(Error::BudgetTooSmall { minimum, .. }) = under(8 << 20) else { panic!("accepted") };
    assert_refused(under(minimum - 1), "too small to convert");
    assert_eq!(scene.entries(), 1);
    under(minimum).unwrap();
    assert_eq!(memory::threads(&Limits { memory: Some(minimum), threads: 8 }, 0).unwrap(), 1);
}
