//! What a family has and we lack is refused by name, and no value of a key makes a panic.

use nibmul::{Options, Session};

use crate::gguf::{File, Tensor, flag, float, int, ints, text};
use crate::models::{PRESETS, model, with_experts};
use crate::program::Fixture;

#[test]
fn a_feature_that_we_lack_is_refused_by_name() {
    for (preset, key, value) in [
        ("deepseek2", "expert_weights_norm", flag(false)),
        ("deepseek2", "expert_gating_func", int(1)),
        ("deepseek2", "attention.kv_lora_rank", int(1024)),
        ("deepseek4", "hyper_connection.count", int(3)),
        ("glm5-next", "attention.indexer.kpool", int(8)),
        ("glm5-next", "rope.dimension_count", int(16)),
        ("nemotron_h_moe", "ssm.conv_kernel", int(3)),
        ("glm4moe", "rope.scaling.type", text("dynamic")),
        ("gpt-oss", "swiglu_clamp_exp", float(3.0)),
        ("gpt-oss", "expert_weights_scale", float(2.0)),
        ("gemma4", "attn_logit_softcapping", float(50.0)),
        ("qwen4exp", "attention.compress_ratios", ints([0, 0, 0, 8])),
        ("qwen4exp", "ple.layers", ints([0, 1])),
        ("qwen4exp", "ple.conv_kernel", int(3)),
        ("qwen4exp", "ple.head_vocab_sizes", ints([101, 103, 107, 500])),
    ] {
        let mut file = model(preset);
        file.set(&format!("{preset}.{key}"), value);
        Fixture::new(&file).refuses("run hi", key);
    }

    let stray = Tensor { shape: vec![4], kind: 0, data: vec![0; 16] };
    let mut unsplit = model("deepseek2");
    unsplit.tensors.remove("blk.0.attn_k_b.weight");
    unsplit.tensors.insert("blk.0.attn_kv_b.weight".into(), stray.clone());
    Fixture::new(&unsplit).refuses("run hi", "attn_kv_b");
    let mut voxtral = model("mistral3");
    voxtral.tensors.insert("blk.0.ffn_norm_ada_up.weight".into(), stray);
    Fixture::new(&voxtral).refuses("run hi", "ffn_norm_ada_up");
    let mut misrouted = model("deepseek4");
    misrouted.tensors.get_mut("blk.0.ffn_gate_tid2eid.weight").unwrap().data.fill(0xff);
    Fixture::new(&misrouted).refuses("run hi", "names expert -1");
}

/// Returns whether the file ran. It may be refused.
fn runs(fixture: &Fixture, file: &File) -> bool {
    file.write(&fixture.model);
    let mut options = Options::default();
    (options.threads, options.context, options.device) = (Some(1), Some(16), Some("cpu".into()));
    let session = Session::open(&fixture.model, &options);
    session.and_then(|mut session| session.logits(&[3; 13], 12, |_| ())).is_ok()
}

#[test]
fn an_odd_or_missing_key_is_refused_or_runs() {
    let newer = PRESETS.iter().filter(|preset| {
        ["qwen4exp", "gpt-oss", "gemma4-e", "deepseek2", "mistral3", "phi3", "qwen3next"]
            .contains(preset)
            || ["deepseek4", "glm5-next", "nemotron_h_moe"].contains(preset)
    });
    for preset in newer {
        let whole = model(preset);
        let (fixture, mut outcomes) = (Fixture::new(&whole), [0; 2]);
        for key in whole.keys.keys().filter(|key| !key.starts_with("tokenizer")) {
            for value in [None, Some(int(1)), Some(int(5)), Some(int(1 << 24)), Some(ints([0, 3]))]
            {
                let mut file = whole.clone();
                match value {
                    Some(value) => file.set(key, value),
                    None => drop(file.keys.remove(key)),
                }
                outcomes[usize::from(runs(&fixture, &file))] += 1;
            }
        }
        assert!(outcomes.iter().all(|&count| count > 0), "{preset}: {outcomes:?}");
    }
}

#[test]
fn deepseek_v3_chooses_in_groups_although_its_file_does_not_say_so() {
    let mut file = with_experts("deepseek2", 256);
    file.set("deepseek2.block_count", int(61));
    file.set("deepseek2.leading_dense_block_count", int(60));
    let layer = |file: &File, from: usize, to: usize| -> Vec<_> {
        let renamed = |(name, tensor): (&String, &Tensor)| {
            Some((
                format!("blk.{to}.{}", name.strip_prefix(&format!("blk.{from}."))?),
                tensor.clone(),
            ))
        };
        file.tensors.iter().filter_map(renamed).collect()
    };
    let layers: Vec<_> = (0..61).flat_map(|to| layer(&file, to / 60, to)).collect();
    file.tensors.retain(|name, _| !name.starts_with("blk."));
    file.tensors.extend(layers);
    file.set("deepseek2.expert_used_count", int(16));
    file.set("deepseek2.expert_group_used_count", int(4));
    let [grouped, ungrouped, silent] = [8, 1, 0].map(|groups| {
        file.set("deepseek2.expert_group_count", int(groups));
        Fixture::new(&file).logits(&[1, 2, 3], "")
    });
    assert!(silent == grouped && silent != ungrouped);
}
