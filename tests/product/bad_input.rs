//! Each bad input gets one `error:` that names its cause.

use crate::gguf::{File, Value, flag, float, int, ints, text};
use crate::logits::as_ollama_lays_it_out;
use crate::models::model;
use crate::program::Fixture;

#[test]
fn files_that_are_not_models() {
    let mut fixture = Fixture::new(&model("llama"));
    let whole = std::fs::read(&fixture.model).unwrap();
    let sizes = format!("has {} bytes but needs at least {}", whole.len() - 1, whole.len());
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], sizes.as_str()),
        (&whole[..100], "truncated"),
        (b"", "empty"),
        (b"just some text", "not a GGUF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ] {
        std::fs::write(&fixture.model, bytes).unwrap();
        fixture.refuses("run hi", cause);
    }
    fixture.model = fixture.path("absent.gguf");
    fixture.refuses("run hi", "absent.gguf");
}

#[test]
fn metadata_that_is_wrong_or_would_change_the_answer() {
    let cases: [(&str, Value, &str); 16] = [
        ("general.architecture", text("mamba\x1b[2J"), r#"architecture "mamba\u{1b}[2J""#),
        ("general.architecture", text("clip"), "vision projector"),
        ("general.type", text("adapter"), "LoRA"),
        ("qwen3moe.rope.scaling.type", text("yarn"), "rope.scaling.type"),
        ("qwen3moe.final_logit_softcapping", float(30.0), "final_logit_softcapping"),
        ("qwen3moe.attention.sliding_window", int(8), "sliding_window"),
        ("qwen3moe.expert_gating_func", int(2), "expert_gating_func"),
        ("qwen3moe.attention.head_count", int(0), "head_count is missing or zero"),
        ("qwen3moe.attention.head_count_kv", int(3), "cannot share"),
        ("qwen3moe.attention.head_count_kv", ints([2]), "layer 1"),
        ("qwen3moe.expert_used_count", int(9), "has only 8"),
        ("qwen3moe.block_count", int(1 << 20), "lacks the tensor blk.3"),
        ("qwen3moe.embedding_length", int(128), "has the shape"),
        ("qwen3moe.rope.dimension_count", int(64), "RoPE"),
        ("tokenizer.ggml.pre", text("klingon"), "klingon"),
        ("tokenizer.chat_template", text("{{ raise_exception('no') }}"), "template"),
    ];
    let original = model("qwen3moe");
    for (key, value, cause) in cases {
        let mut file = original.clone();
        file.set(key, value);
        Fixture::new(&file).refuses("run hi", cause);
    }
    let mut without_rope = model("granitemoe");
    without_rope.set("granitemoe.rope.scaling.finetuned", flag(false));
    Fixture::new(&without_rope).refuses("run hi", "rope.scaling.finetuned");
    let mut ollama = as_ollama_lays_it_out(model("qwen35"));
    ollama.keys.remove("qwen35.ssm.v_head_reordered");
    Fixture::new(&ollama).refuses("run hi", "v_head_reordered");
}

#[test]
fn tensors_that_are_wrong() {
    let refused = |change: &dyn Fn(&mut File), cause: &str| {
        let mut file = model("granitemoe");
        change(&mut file);
        Fixture::new(&file).refuses("run hi", cause);
    };
    let query = "blk.1.attn_q.weight";
    refused(&|file| file.tensors.get_mut(query).unwrap().kind = 10, "unsupported type Q2_K");
    refused(&|file| file.tensors.get_mut(query).unwrap().kind = 777, "type number 777");
    refused(&|file| _ = file.tensors.remove(query), query);
    refused(
        &|file| _ = file.tensors.insert("blk.1.attn_q.bias".into(), file.tensors[query].clone()),
        "attn_q.bias",
    );
    for name in [query, "blk.0.ffn_gate_inp.weight", "blk.2.attn_v.weight"] {
        refused(&|file| file.tensors.get_mut(name).unwrap().data[400..404].fill(0xff), "NaN");
    }
}

#[test]
fn prompts_and_settings_that_cannot_work() {
    let fixture = Fixture::new(&model("llama"));
    fixture
        .refuses("run --raw 123456789 --ctx 8", "the prompt has 9 tokens but the context holds 8");
    fixture.refuses("run --raw", "empty");
    fixture.refuses("run -f absent.txt", "absent.txt");
    fixture.refuses("run hi --device cuda:99", "CUDA");
    fixture.refuses(
        if cfg!(target_arch = "aarch64") {
            "run hi --kernels avx2"
        } else {
            "run hi --kernels neon"
        },
        "cannot run",
    );
    fixture.refuses("logits out.npy --tokens 1,258", "no token 258");
    assert!(!fixture.path("out.npy").exists());
    for flags in [
        "--memory lots",
        "-t 0",
        "--ctx 0",
        "--top-p 2",
        "--temp nan",
        "--kernels mmx",
        "--device tpu",
    ] {
        let output = fixture.pipe(&format!("run hi {flags}"), b"");
        assert!(output.status.code() == Some(2) && output.stderr.starts_with(b"error:"), "{flags}");
    }
}

#[test]
fn an_output_never_replaces_the_model() {
    let fixture = Fixture::new(&model("llama"));
    let before = std::fs::read(&fixture.model).unwrap();
    let output = fixture.command("logits --tokens 1").arg(&fixture.model).output().unwrap();
    assert!(output.status.code() == Some(1) && std::fs::read(&fixture.model).unwrap() == before);
}

#[cfg(unix)]
#[test]
fn a_mapped_model_that_shrinks() {
    use std::io::Read;

    let fixture = Fixture::new(&model("llama"));
    let mut child = fixture.command("run --raw hi --ignore-eos --ctx 100000").spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    std::fs::write(&fixture.model, "").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(1)
            && output.stderr.starts_with(b"error: the model was truncated")
    );
}
