//! `inspect`: files that do not run, and the minimum budget.

use serde_json::{Value, json};

use crate::gguf::{File, int, text};
use crate::logits::split;
use crate::models::model;
use crate::program::Fixture;

/// Asserts that the file is shown, with one obstacle for each of `causes`.
fn shown(fixture: &Fixture, causes: &[&str]) -> (Value, String) {
    let (report, page) = (fixture.json("inspect"), fixture.stdout("inspect"));
    let obstacles = report["obstacles"].as_array().unwrap();
    assert!(report["runs"] == false && obstacles.len() == causes.len(), "{report}");
    for (obstacle, cause) in obstacles.iter().zip(causes) {
        assert!(obstacle.as_str().unwrap().contains(cause) && page.contains(cause), "{page}");
    }
    (report, page)
}

#[test]
fn every_part_that_is_unknown_is_named() {
    let mut file = model("llama");
    let runnable = Fixture::new(&file).json("inspect");
    assert_eq!((&runnable["runs"], &runnable["obstacles"]), (&json!(true), &json!([])));
    file.tensors.get_mut("blk.0.attn_q.weight").unwrap().kind = 34;
    shown(&Fixture::new(&file), &["unsupported type TQ1_0"]);

    file.tensors.get_mut("blk.1.attn_q.weight").unwrap().kind = 777;
    file.set("general.architecture", text("mamba"));
    file.set("tokenizer.ggml.model", text("rwkv"));
    let (report, page) = shown(&Fixture::new(&file), &["\"mamba\"", "\"rwkv\""]);
    assert!(
        page.contains("mamba, 258 tokens") && page.contains("TQ1_0          1   unsupported"),
        "{page}"
    );
    assert_eq!(
        report["tensor_types"]["number 777"],
        json!({"tensors": 1, "bytes": 0, "supported": false})
    );
    assert!(report["architecture"] == "mamba" && report["minimum_memory_bytes"].is_null());
    assert!(report.as_object().unwrap().keys().eq(runnable.as_object().unwrap().keys()));
}

#[test]
fn files_that_are_less_than_a_model_are_shown() {
    shown(&Fixture::new(&File::default()), &["general.architecture", "tokenizer.ggml.model"]);
    let mut file = model("llama");
    let [(name, first), ..] = split(&file);
    let mut fixture = Fixture::new(&first);
    fixture.model = fixture.path(&name);
    first.write(&fixture.model);
    shown(&fixture, &["shard 2 of 3 is missing"]);
    file.set("llama.attention.sliding_window", int(8));
    shown(&Fixture::new(&file), &["use --ctx 8 or less"]);
    file.tensors.clear();
    shown(&Fixture::new(&file), &["lacks the tensor"]);
}

#[test]
fn every_command_names_the_minimum_that_inspect_does() {
    let fixture = Fixture::new(&model("qwen35moe"));
    let (page, least) = (fixture.stdout("inspect"), fixture.minimum(""));
    let named = format!("minimum is --memory {}M", least.div_ceil(1 << 20));
    assert!(page.contains(&named), "{page}");
    for line in ["inspect", "run hi -n 1", "run --raw hi -n 1 -b 3", "logits out.npy --tokens 1"] {
        fixture.refuses(&format!("{line} --memory {}", least - 1), &named);
        fixture.stdout(&format!("{line} --memory {least}"));
    }
}
