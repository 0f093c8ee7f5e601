//! The keys and tensors of each architecture's presets, besides those that `sized` gives them all.

use super::super::gguf::{Tensor, flag, flags, float, int, ints, text};
use super::{Builder, END, Random, VOCABULARY};

type Family = fn(&mut Builder);

pub const ALL: &[(&str, Family)] = &[
    ("deepseek2", deepseek2),
    ("deepseek4", deepseek4),
    ("gemma3", gemma3),
    ("gemma4", gemma4),
    ("glm4moe", glm4moe),
    ("glm5-next", glm5_next),
    ("gpt-oss", gpt_oss),
    ("granitemoe", granitemoe),
    ("llama", llama),
    ("minimax-m2", minimax_m2),
    ("mistral3", mistral3),
    ("nemotron_h", nemotron_h),
    ("nemotron_h_moe", nemotron_h),
    ("phi3", phi3),
    ("qwen2", qwen2),
    ("qwen3", qwen3),
    ("qwen35", qwen35),
    ("qwen35moe", qwen35),
    ("qwen3moe", qwen3),
    ("qwen3next", qwen3next),
    ("qwen4exp", qwen4exp),
    ("smallthinker", smallthinker),
];

fn qwen2(m: &mut Builder) {
    m.head();
    m.layers(3, |m, _| {
        m.norms(["attn_norm", "ffn_norm"]);
        m.attention();
        m.qkv_biases();
        m.dense();
    });
}

fn llama(m: &mut Builder) {
    m.head();
    m.vector("rope_freqs.weight", &[16], 1.0, 4.0);
    m.layers(3, dense_layer);
}

fn dense_layer(m: &mut Builder, _: usize) {
    m.norms(["attn_norm", "ffn_norm"]);
    m.attention();
    m.dense();
}

fn layer_with_experts(m: &mut Builder, _: usize) {
    m.norms(["attn_norm", "ffn_norm"]);
    m.attention();
    m.experts();
}

fn yarn(m: &mut Builder, original_context: usize) {
    m.keys([
        ("rope.scaling.type", text("yarn")),
        ("rope.scaling.factor", float(4.0)),
        ("rope.scaling.original_context_length", int(original_context)),
    ]);
}

fn granitemoe(m: &mut Builder) {
    m.keys([
        ("embedding_scale", float(3.0)),
        ("residual_scale", float(0.6)),
        ("attention.scale", float(0.125)),
        ("logit_scale", float(2.0)),
    ]);
    m.norms(["output_norm"]);
    m.layers(3, layer_with_experts);
}

fn smallthinker(m: &mut Builder) {
    match m.variant {
        "window" => m.keys([("expert_gating_func", int(1)), ("attention.sliding_window", int(8))]),
        _ => m.keys([("expert_gating_func", int(2))]),
    }
    m.head();
    m.layers(3, layer_with_experts);
}

fn qwen3(m: &mut Builder) {
    if m.variant == "yarn" {
        m.keys([("context_length", int(2048))]);
        yarn(m, 512);
    }
    m.head();
    m.layers(3, |m, layer| {
        if m.architecture == "qwen3" {
            dense_layer(m, layer)
        } else {
            layer_with_experts(m, layer)
        }
        m.qk_norms(32);
    });
}

fn post_norms(m: &mut Builder) {
    m.vector("post_attention_norm.weight", &[m.width], 0.3, 0.9);
    m.vector("post_ffw_norm.weight", &[m.width], 0.3, 0.9);
}

fn gemma3(m: &mut Builder) {
    m.keys([
        ("attention.sliding_window", int(8)),
        ("rope.scaling.type", text("linear")),
        ("rope.scaling.factor", float(8.0)),
    ]);
    m.norms(["output_norm"]);
    m.layers(7, |m, layer| {
        dense_layer(m, layer);
        m.qk_norms(32);
        post_norms(m);
    });
}

/// With experts and values that are keys; or for the variant `e`, with per-layer embeddings and
/// two layers that share KV caches. Every other layer is global, and has heads of 272.
fn gemma4(m: &mut Builder) {
    let (is_e, width, per_layer) = (m.variant == "e", m.width, 16);
    let layers = if is_e { 4 } else { 3 };
    m.keys([
        ("attention.head_count", int(2)),
        ("attention.head_count_kv", ints([2, 1, 2, 1])),
        ("attention.key_length", int(272)),
        ("attention.key_length_swa", int(32)),
        ("attention.sliding_window", int(8)),
        ("attention.sliding_window_pattern", flags([true, false, true, false])),
        ("attention.shared_kv_layers", int(if is_e { 2 } else { 0 })),
        ("embedding_length_per_layer_input", int(if is_e { per_layer } else { 0 })),
        ("rope.dimension_count", int(272)),
        ("rope.dimension_count_swa", int(32)),
        ("rope.freq_base_swa", float(300.0)),
        ("final_logit_softcapping", float(4.0)),
    ]);
    m.vector("rope_freqs.weight", &[136], 1.0, 4.0);
    m.norms(["output_norm"]);
    if is_e {
        m.matrix("per_layer_token_embd", &[layers * per_layer, VOCABULARY], 2.0);
        m.matrix("per_layer_model_proj", &[width, layers * per_layer], 1.0);
        m.norm("per_layer_proj_norm", per_layer);
    }
    m.layers(layers, |m, layer| {
        let (size, kv_heads) = if layer % 2 == 0 { (32, 2) } else { (272, 1) };
        let keys = if is_e && layer >= 2 { 0 } else { kv_heads * size };
        m.projections([2 * size, keys, if size == 32 || is_e { keys } else { 0 }, 2 * size]);
        // Nothing else scales the scores.
        m.vector(
            "attn_q_norm.weight",
            &[size],
            1.0 / (size as f32).sqrt(),
            2.0 / (size as f32).sqrt(),
        );
        m.norm("attn_k_norm", size);
        m.norms(["attn_norm", "ffn_norm"]);
        post_norms(m);
        m.dense();
        m.vector("layer_output_scale.weight", &[1], 0.6, 0.9);
        if is_e {
            m.matrix("inp_gate", &[width, per_layer], 1.0);
            m.matrix("proj", &[per_layer, width], 1.0);
            m.norms(["post_norm"]);
        } else {
            m.experts();
            m.vector("ffn_gate_inp.scale", &[width], 5.0, 11.0);
            m.vector("ffn_down_exps.scale", &[m.experts], 0.5, 2.0);
            m.norms(["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]);
        }
    });
}

fn gpt_oss(m: &mut Builder) {
    yarn(m, 128);
    m.keys([("attention.sliding_window", int(8))]);
    m.head();
    m.layers(3, |m, _| {
        let (width, hidden, experts) = (m.width, m.hidden, m.experts);
        m.norms(["attn_norm", "post_attention_norm"]);
        m.attention();
        m.qkv_biases();
        m.bias("attn_output", &[width]);
        m.vector("attn_sinks.weight", &[width / 16], 0.0, 4.0);
        m.experts();
        m.bias("ffn_gate_inp", &[experts]);
        // These reach past the clamp at 7.
        m.vector("ffn_gate_exps.bias", &[hidden, experts], -20.0, 8.0);
        m.vector("ffn_up_exps.bias", &[hidden, experts], -8.0, 8.0);
        m.matrix("ffn_down_exps", &[hidden, width, experts], 0.03);
        m.bias("ffn_down_exps", &[width, experts]);
    });
}

fn balanced_experts(m: &mut Builder) {
    m.experts();
    m.vector("exp_probs_b.bias", &[m.experts], -0.3, 0.3);
}

/// One dense layer, and then balanced experts beside two shared ones.
fn deepseek_moe(m: &mut Builder, layer: usize) {
    m.keys([
        ("leading_dense_block_count", int(1)),
        ("expert_shared_count", int(2)),
        ("expert_weights_norm", flag(true)),
        ("expert_weights_scale", float(2.5)),
    ]);
    if layer == 0 {
        return m.dense();
    }
    balanced_experts(m);
    m.glu("_shexp", 2 * m.hidden, &[]);
}

fn glm4moe(m: &mut Builder) {
    m.keys([("rope.dimension_count", int(16))]);
    m.head();
    m.layers(3, |m, layer| {
        m.norms(["attn_norm", "post_attention_norm"]);
        m.attention();
        m.qkv_biases();
        m.qk_norms(32);
        deepseek_moe(m, layer);
    });
}

fn minimax_m2(m: &mut Builder) {
    m.keys([("rope.dimension_count", int(16)), ("expert_gating_func", int(2))]);
    m.head();
    m.layers(3, |m, _| {
        m.norms(["attn_norm", "ffn_norm"]);
        m.attention();
        m.norm("attn_q_norm", 2 * m.width);
        m.norm("attn_k_norm", 64);
        balanced_experts(m);
    });
}

fn deepseek2(m: &mut Builder) {
    let (width, heads, rank, rotated, unrotated, values) = (m.width, 4, 64, 16, 32, 24);
    yarn(m, 128);
    m.keys([
        ("attention.head_count", int(heads)),
        ("attention.q_lora_rank", int(32)),
        ("attention.kv_lora_rank", int(rank)),
        ("attention.key_length_mla", int(unrotated + rotated)),
        ("attention.value_length_mla", int(values)),
        ("rope.dimension_count", int(rotated)),
        ("rope.scaling.yarn_log_multiplier", float(0.07)),
        ("expert_group_count", int(4)),
        ("expert_group_used_count", int(2)),
    ]);
    m.head();
    m.layers(3, |m, layer| {
        m.norms(["attn_norm", "ffn_norm"]);
        m.matrix("attn_q_a", &[width, 32], 1.0);
        m.norm("attn_q_a_norm", 32);
        m.matrix("attn_q_b", &[32, heads * (unrotated + rotated)], 1.2);
        m.matrix("attn_kv_a_mqa", &[width, rank + rotated], 1.0);
        m.norm("attn_kv_a_norm", rank);
        m.matrix("attn_k_b", &[unrotated, rank, heads], 0.7);
        m.matrix("attn_v_b", &[rank, values, heads], 1.0);
        m.matrix("attn_output", &[heads * values, width], 0.3);
        deepseek_moe(m, layer);
    });
}

fn mistral3(m: &mut Builder) {
    yarn(m, 32);
    m.keys([
        ("rope.scaling.yarn_log_multiplier", float(1.0)),
        ("attention.temperature_scale", float(0.1)),
    ]);
    m.head();
    m.layers(3, dense_layer);
}

/// The default context is past the original one, so it takes the long factors.
fn phi3(m: &mut Builder) {
    m.keys([
        ("attention.sliding_window", int(30)),
        ("rope.dimension_count", int(24)),
        ("rope.scaling.attn_factor", float(1.2)),
        ("rope.scaling.original_context_length", int(64)),
    ]);
    m.head();
    m.vector("rope_factors_short.weight", &[12], 1.0, 1.5);
    m.vector("rope_factors_long.weight", &[12], 1.0, 9.0);
    m.layers(3, |m, _| {
        let (width, hidden) = (m.width, m.hidden);
        m.norms(["attn_norm", "ffn_norm"]);
        m.matrix("attn_qkv", &[width, 2 * width + 128], 1.0);
        m.matrix("attn_output", &[2 * width, width], 0.3);
        m.matrix("ffn_up", &[width, 2 * hidden], 1.0);
        m.matrix("ffn_down", &[hidden, width], 0.3);
    });
}

/// Three delta nets, whose `alpha` and `beta` are in these matrices, and then gated attention.
fn hybrid_mixer(m: &mut Builder, layer: usize, rates: &[(&str, usize)]) {
    let width = m.width;
    m.keys([
        ("rope.dimension_count", int(8)),
        ("full_attention_interval", int(4)),
        ("expert_shared_feed_forward_length", int(96)),
        ("ssm.conv_kernel", int(4)),
        ("ssm.state_size", int(32)),
        ("ssm.group_count", int(2)),
        ("ssm.time_step_rank", int(4)),
    ]);
    if layer == 3 {
        m.projections([4 * width, 64, 64, 2 * width]);
        return m.qk_norms(32);
    }
    for &(stem, rows) in [("attn_qkv", 256), ("attn_gate", 128)].iter().chain(rates) {
        m.matrix(stem, &[width, rows], 1.0);
    }
    m.matrix("ssm_out", &[128, width], 0.3);
    m.vector("ssm_conv1d.weight", &[4, 256], -1.0, 1.0);
    m.vector("ssm_a", &[4], -1.0, -0.03);
    m.vector("ssm_dt.bias", &[4], -2.0, 0.0);
    m.norm("ssm_norm", 32);
}

const SEPARATE_RATES: &[(&str, usize)] = &[("ssm_alpha", 4), ("ssm_beta", 4)];

fn experts_and_a_gated_shared_one(m: &mut Builder) {
    m.experts();
    m.vector("ffn_gate_inp_shexp.weight", &[m.width], -0.3, 0.3);
    m.glu("_shexp", 96, &[]);
}

fn qwen35(m: &mut Builder) {
    m.head();
    m.layers(4, |m, layer| {
        m.norms(["attn_norm", "post_attention_norm"]);
        hybrid_mixer(m, layer, SEPARATE_RATES);
        if m.architecture == "qwen35" { m.dense() } else { experts_and_a_gated_shared_one(m) }
    });
}

fn qwen3next(m: &mut Builder) {
    m.head();
    m.layers(4, |m, layer| {
        m.norms(["attn_norm", "post_attention_norm"]);
        hybrid_mixer(m, layer, &[("ssm_ba", 8)]);
        experts_and_a_gated_shared_one(m);
    });
}

/// Three streams, an indexer that keeps two blocks, and four heads of n-grams in the second layer.
fn qwen4exp(m: &mut Builder) {
    let (width, count, rank) = (m.width, 3, 16);
    let wide = count * width;
    m.keys([
        ("hyper_connection.count", int(count)),
        ("hyper_connection.low_rank", int(rank)),
        ("attention.indexer.head_count", int(12)),
        ("attention.indexer.key_length", int(16)),
        ("attention.indexer.top_k", int(8)),
        ("attention.compress_ratios", ints([0, 0, 0, 4])),
        ("embedding_length_per_layer_input", int(width / 4)),
        ("ple.layers", ints([1])),
        ("ple.ngram_size", int(3)),
        ("ple.heads_per_ngram", int(2)),
        ("ple.conv_kernel", int(4)),
        ("ple.eos_token_id", int(END as usize)),
        ("ple.layer_multipliers", ints([1_999_999_973, 1_234_567_891, 987_654_323])),
        ("ple.head_offsets", ints([0, 101, 204, 311])),
        ("ple.head_vocab_sizes", ints([101, 103, 107, 109])),
    ]);
    let mixer = move |m: &mut Builder, stem: &str| {
        m.norm(&format!("{stem}_norm"), wide);
        m.matrix(&format!("{stem}_down"), &[wide, rank], 4.0);
        m.matrix(&format!("{stem}_up"), &[rank, wide], 2.0);
    };
    m.matrix("output", &[width, VOCABULARY], 4.0);
    mixer(m, "output_hc");
    m.matrix("per_layer_token_embd", &[width / 4, 448], 4.0);
    m.layers(4, |m, layer| {
        for stem in ["hc_attn", "hc_ffn"] {
            mixer(m, stem);
            m.matrix(&format!("{stem}_inject"), &[wide, count], 4.0);
        }
        hybrid_mixer(m, layer, SEPARATE_RATES);
        experts_and_a_gated_shared_one(m);
        if layer == 1 {
            m.matrix("ple_key", &[width, wide], 1.0);
            m.matrix("ple_value", &[width, width], 0.5);
            ["key", "query", "conv"]
                .into_iter()
                .for_each(|part| m.norm(&format!("ple_norm_{part}"), wide));
            m.vector("ple_conv1d.weight", &[4, wide], -0.4, 0.4);
        } else if layer == 3 {
            m.matrix("attn_output", &[2 * width, width], 2.0);
            m.matrix("indexer.q_proj", &[width, 12 * 16], 1.0);
            m.matrix("indexer.k_proj", &[width, 16], 1.0);
            m.norm("indexer.q_norm", 16);
            m.norm("indexer.k_norm", 16);
        }
    });
}

/// Mamba, a feed-forward layer, attention, and another. The second layer of experts is latent.
fn nemotron_h(m: &mut Builder) {
    let (width, hidden, experts) = (m.width, m.hidden, m.experts);
    m.keys([
        ("feed_forward_length", ints([0, hidden as i32, 0, hidden as i32])),
        ("attention.head_count_kv", ints([0, 0, 2, 0])),
        ("ssm.conv_kernel", int(4)),
        ("ssm.state_size", int(32)),
        ("ssm.group_count", int(2)),
        ("ssm.time_step_rank", int(4)),
        ("ssm.inner_size", int(160)),
    ]);
    m.head();
    m.layers(4, |m, layer| {
        m.norms(["attn_norm"]);
        let feed_forward =
            |m: &mut Builder, suffix: &str, [width, hidden]: [usize; 2], stack: &[usize]| {
                m.matrix(&format!("ffn_up{suffix}"), &[&[width, hidden], stack].concat(), 1.0);
                m.matrix(&format!("ffn_down{suffix}"), &[&[hidden, width], stack].concat(), 0.2);
            };
        match layer {
            0 => {
                m.matrix("ssm_in", &[width, 160 + 288 + 4], 1.0);
                m.vector("ssm_conv1d.weight", &[4, 288], -1.0, 1.0);
                m.bias("ssm_conv1d", &[288]);
                m.vector("ssm_a", &[1, 4], -1.0, -0.03);
                m.vector("ssm_d", &[1, 4], 0.5, 1.5);
                m.vector("ssm_dt.bias", &[4], -2.0, 0.0);
                m.vector("ssm_norm.weight", &[80, 2], 0.6, 1.5);
                m.matrix("ssm_out", &[160, width], 0.3);
            }
            2 => m.attention(),
            _ if m.architecture == "nemotron_h" => feed_forward(m, "", [width, hidden], &[]),
            _ => {
                m.keys([
                    ("expert_count", int(experts)),
                    ("expert_used_count", int(3)),
                    ("expert_shared_feed_forward_length", int(96)),
                    ("expert_weights_norm", flag(true)),
                    ("expert_weights_scale", float(2.5)),
                    ("moe_latent_size", ints([0, 0, 0, 32])),
                ]);
                m.vector("ffn_gate_inp.weight", &[width, experts], -0.3, 0.3);
                m.vector("exp_probs_b.bias", &[experts], -0.3, 0.3);
                feed_forward(m, "_shexp", [width, 96], &[]);
                feed_forward(m, "_exps", [if layer == 3 { 32 } else { width }, hidden], &[experts]);
                if layer == 3 {
                    m.matrix("ffn_latent_down", &[width, 32], 1.0);
                    m.matrix("ffn_latent_up", &[32, width], 1.0);
                }
            }
        }
    });
}

fn stream_weights(m: &mut Builder, stem: &str, count: usize) {
    m.matrix(&format!("{stem}_fn"), &[4 * m.width, count], 1.0);
    m.vector(&format!("{stem}_base.weight"), &[count], -1.0, 1.0);
    m.vector(&format!("{stem}_scale.weight"), &[(count / 4).min(3)], 0.5, 1.5);
}

/// What a layer of GLM-5 shares with one of DeepSeek-V4.
fn hyper_connected_layer(m: &mut Builder) {
    m.keys([
        ("hyper_connection.count", int(4)),
        ("hyper_connection.sinkhorn_iterations", int(2)),
        ("hyper_connection.epsilon", float(0.01)),
        ("swiglu_clamp_exp", float(1.0)),
        ("swiglu_clamp_shexp", float(1.5)),
        ("attention.q_lora_rank", int(32)),
        ("attention.indexer.head_count", int(12)),
        ("attention.indexer.key_length", int(16)),
    ]);
    m.norms(["attn_norm", "ffn_norm"]);
    stream_weights(m, "hc_attn", 24);
    stream_weights(m, "hc_ffn", 24);
}

fn low_rank_queries(m: &mut Builder, width: usize) {
    m.matrix("attn_q_a", &[m.width, 32], 1.0);
    m.norm("attn_q_a_norm", 32);
    m.matrix("attn_q_b", &[32, width], 1.2);
}

fn lightning_indexer(m: &mut Builder) {
    m.matrix("indexer.attn_q_b", &[32, 12 * 16], 1.0);
    m.matrix("indexer.proj", &[m.width, 12], 1.0);
}

fn compressor_gates(m: &mut Builder, stem: &str, width: usize, ratio: usize) {
    m.matrix(&format!("{stem}_gate"), &[m.width, width], 1.0);
    m.vector(&format!("{stem}_ape.weight"), &[width, ratio], -1.0, 1.0);
}

/// Delta attention, sparse attention, and then sparse attention by the same blocks.
fn glm5_next(m: &mut Builder) {
    let (width, heads, rank) = (m.width, 2, 48);
    m.keys([
        ("attention.head_count", int(heads)),
        ("attention.head_count_kv", ints([0, 1, 1])),
        ("attention.kv_lora_rank", int(rank)),
        ("attention.key_length_mla", int(32)),
        ("attention.value_length_mla", int(24)),
        ("attention.indexer.top_k", int(12)),
        ("attention.indexer.types", flags([true, true, false])),
        ("kda.head_dim", int(32)),
        ("kda.gate_lower_bound", float(-2.0)),
    ]);
    m.head();
    m.layers(3, |m, layer| {
        hyper_connected_layer(m);
        deepseek_moe(m, layer);
        if layer == 0 {
            m.projections([64; 4]);
            ["q", "k", "v"].into_iter().for_each(|part| {
                m.vector(&format!("ssm_conv1d_{part}.weight"), &[4, 1, 64], -1.0, 1.0)
            });
            for stem in ["ssm_f", "ssm_g"] {
                m.matrix(&format!("{stem}_a"), &[width, 32], 1.0);
                m.matrix(&format!("{stem}_b"), &[32, 64], 1.0);
            }
            m.matrix("ssm_beta", &[width, heads], 1.0);
            m.vector("ssm_a", &[heads], -2.0, -0.5);
            m.vector("ssm_dt.bias", &[64], -3.0, 0.0);
            return m.norm("ssm_norm", 32);
        }
        low_rank_queries(m, heads * 32);
        m.matrix("attn_kv_a_mqa", &[width, rank], 1.0);
        m.norm("attn_kv_a_norm", rank);
        m.matrix("attn_k_b", &[32, rank, heads], 0.7);
        m.matrix("attn_v_b", &[rank, 24, heads], 1.0);
        m.matrix("attn_output", &[heads * 24, width], 0.5);
        if layer == 1 {
            lightning_indexer(m);
            compressor_gates(m, "indexer_compressor", 16, 4);
            m.matrix("indexer.attn_k", &[width, 16], 1.0);
            m.norm("indexer.k_norm", 16);
            m.bias("indexer.k_norm", &[16]);
        }
    });
}

/// A window alone, with a table that names some experts twice; then blocks of 16, and of 4.
fn deepseek4(m: &mut Builder) {
    let (width, ratios) = (m.width, [0, 16, 4]);
    yarn(m, 128);
    m.keys([
        ("attention.head_count", int(4)),
        ("attention.head_count_kv", int(1)),
        ("attention.sliding_window", int(6)),
        ("attention.compress_ratios", ints(ratios)),
        ("attention.compress_rope_freq_base", float(20_000.0)),
        ("attention.indexer.top_k", int(3)),
        ("attention.output_group_count", int(2)),
        ("attention.output_lora_rank", int(16)),
        ("rope.dimension_count", int(8)),
        ("hash_layer_count", int(1)),
        ("expert_shared_count", int(1)),
        ("expert_weights_norm", flag(true)),
        ("expert_weights_scale", float(1.5)),
    ]);
    m.head();
    stream_weights(m, "output_hc", 4);
    let mut random = Random::new("tid2eid");
    let data = (0..3 * VOCABULARY).flat_map(|_| (random.bits() % m.experts as u32).to_le_bytes());
    let table = Tensor { shape: vec![3, VOCABULARY], kind: 26, data: data.collect() };
    m.file.tensors.insert("blk.0.ffn_gate_tid2eid.weight".into(), table);
    m.layers(3, |m, layer| {
        hyper_connected_layer(m);
        low_rank_queries(m, 4 * 32);
        m.matrix("attn_kv", &[width, 32], 1.0);
        m.norm("attn_kv_a_norm", 32);
        m.vector("attn_sinks.weight", &[4], 0.0, 2.0);
        m.matrix("attn_output_a", &[64, 32], 1.0);
        m.matrix("attn_output_b", &[32, width], 0.6);
        if layer == 0 {
            m.experts()
        } else {
            balanced_experts(m)
        }
        m.glu("_shexp", m.hidden, &[]);
        let compressor = |m: &mut Builder, stem: &str, size: usize, series: usize| {
            compressor_gates(m, stem, series * size, ratios[layer] as usize);
            m.matrix(&format!("{stem}_kv"), &[width, series * size], 1.0);
            m.norm(&format!("{stem}_norm"), size);
        };
        if layer == 2 {
            compressor(m, "attn_compressor", 32, 2);
            compressor(m, "indexer_compressor", 16, 2);
            lightning_indexer(m);
        } else if layer == 1 {
            compressor(m, "attn_compressor", 32, 1);
        }
    });
}
