//! `deepseek4`: DeepSeek-V4. Hyper-connections replace the residual, and the first layers choose
//! their experts from a table of tokens.
//!
//! All heads share one vector for each position, which is both key and value. A token sees those of
//! a short window, and *compressed* entries that stand for the rest: all of them where one pools 128
//! positions, and an indexer's choice where one pools 4.

use nibmul_kernels::{Activation, KvHead, Pairing};

use crate::error::Result;
use crate::model::attention::check_head;
use crate::model::recorder::Recorder;
use crate::program::{Attention, Gating, Indexer, Rope, Router, STREAMS, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    p.clamps_swiglu = true;
    let embeddings = p.embed(1.0)?;
    let counts = look_up_experts(p)?;
    let streams = p.start_streams(embeddings)?;
    let streams =
        p.layers(streams, |p, streams| layer(p, streams, counts.get(p.layer).copied()))?;
    let x = start_head(p, streams)?;
    let x = p.rms_norm(x, "output_norm")?;
    p.logits(x)
}

pub(super) fn mtp(p: &mut Recorder<'_>) -> Result<Value> {
    p.clamps_swiglu = true;
    let streams = p.mtp_input(STREAMS)?;
    let streams = layer(p, streams, None)?;
    let x = p.outside_layers(|p| start_head(p, streams))?;
    p.mtp_norm(x)
}

fn layer(p: &mut Recorder<'_>, streams: Value, counts: Option<Value>) -> Result<Value> {
    let streams = p.hyper_connect(streams, "hc_attn", attention)?;
    p.hyper_connect(streams, "hc_ffn", |p, x| experts(p, x, counts))
}

/// Mixing the streams is part of the head, because an MTP block takes them unmixed.
fn start_head(p: &mut Recorder<'_>, streams: Value) -> Result<Value> {
    p.ops.start_head(streams);
    let weights = p.stream_weights(streams, "output_hc", STREAMS)?;
    Ok(p.ops.remix(streams, weights, None))
}

fn attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let ratio = p.optional_size("attention.compress_ratios")?;
    let (params, rope) = attention_params(p, ratio.is_some())?;
    let Attention { heads, head_size: size, .. } = params;

    let x = p.rms_norm(x, "attn_norm")?;
    let kv = p.linear(x, "attn_kv", size)?;
    let low_rank_q = p.linear(x, "attn_q_a", p.size("attention.q_lora_rank")?)?;
    let kv = p.rms_norm(kv, "attn_kv_a_norm")?;
    let kv = p.ops.rotate(kv, rope, 1);
    let low_rank_q = p.rms_norm(low_rank_q, "attn_q_a_norm")?;
    let q = p.linear(low_rank_q, "attn_q_b", heads * size)?;
    let q = p.unweighted_rms_norm(q, heads);
    let q = p.ops.rotate(q, rope, heads);

    let entries =
        ratio.map(|ratio| compress(p, x, "attn_compressor", [size, ratio], rope)).transpose()?;
    let is_sparse = ratio == Some(Indexer::BLOCK);
    let blocks = is_sparse.then(|| choose_blocks(p, x, low_rank_q, rope)).transpose()?;
    let mixed = p.ops.latent_attention([q, kv], params, blocks, entries.zip(ratio));

    // The values were rotated, since they are the keys, so the results are turned back.
    let mixed = p.ops.rotate(mixed, Rope { reversed: true, ..rope }, heads);
    let groups = p.size("attention.output_group_count")?;
    if !heads.is_multiple_of(groups) {
        return p.keys.unsupported("attention.output_group_count", groups);
    }
    let shape = [mixed.width / groups, groups * p.size("attention.output_lora_rank")?];
    let stack = p.matrix("attn_output_a", &shape)?;
    let y = p.multiply(mixed, stack);
    p.linear(y, "attn_output_b", p.width)
}

/// Only the layers that compress see far, so only their RoPE was stretched.
fn attention_params(p: &mut Recorder<'_>, compresses: bool) -> Result<(Attention, Rope)> {
    let rope = if compresses {
        let freq_base =
            p.keys.required_factor("attention.compress_rope_freq_base", p.rope.freq_base)?;
        // Some early files repeat it under this name.
        p.keys.expect("rope.freq_base_swa", &[freq_base, p.rope.freq_base])?;
        Rope { pairing: Pairing::Adjacent, freq_base, attention_factor: 1.0, ..p.rope }
    } else {
        Rope::unscaled(Pairing::Adjacent, p.rope.dimensions, p.rope.freq_base)
    };
    p.keys.expect("attention.head_count_kv", &[1.0])?;
    let params = p.attention_params_with("", rope)?;
    let params = Attention {
        kv_heads: 1,
        latent: Some(params.head_size),
        rope: None,
        window: Some(p.size("attention.sliding_window")?),
        sinks: Some(p.vector("attn_sinks.weight", &[params.heads])?),
        ..params
    };
    Ok((params, rope))
}

/// Entries of `size` for each `ratio` positions, rotated to the first of those. Small blocks overlap.
fn compress(
    p: &mut Recorder<'_>,
    x: Value,
    stem: &str,
    [size, ratio]: [usize; 2],
    rope: Rope,
) -> Result<Value> {
    let series = if ratio == Indexer::BLOCK { 2 } else { 1 };
    let values = p.linear(x, &format!("{stem}_kv"), series * size)?;
    let entries = p.compress([x, values], stem, ratio, series)?;
    let entries = p.rms_norm(entries, &format!("{stem}_norm"))?;
    Ok(p.ops.rotate(entries, Rope { position_step: ratio, ..rope }, 1))
}

fn choose_blocks(p: &mut Recorder<'_>, x: Value, low_rank_q: Value, rope: Rope) -> Result<Value> {
    let indexer = p.lightning_indexer_params(p.size("attention.indexer.top_k")?)?;
    let Indexer { heads, head_size: size, .. } = indexer;
    check_head(size, KvHead::MAX_SIZE, Some(&rope))?;

    let queries = p.linear(low_rank_q, "indexer.attn_q_b", heads * size)?;
    let queries = p.ops.rotate(queries, rope, heads);
    let weights = p.linear(x, "indexer.proj", heads)?;
    let keys = compress(p, x, "indexer_compressor", [size, Indexer::BLOCK], rope)?;
    Ok(p.ops.indexer([queries, keys], Some(weights), indexer))
}

/// For each layer that has a table, the experts that it names for each token.
fn look_up_experts(p: &mut Recorder<'_>) -> Result<Vec<Value>> {
    let layers = p.optional_size("hash_layer_count")?.unwrap_or(0).min(p.layer_count);
    let (count, used) = (p.size("expert_count")?, p.size("expert_used_count")?);
    p.keys.expect("expert_count", &[count as f32])?;
    let look_up = |layer| {
        let name = format!("blk.{layer}.ffn_gate_tid2eid.weight");
        let table = p.catalog.integer_table(&name, [used, p.vocabulary_len()])?;
        Ok(p.ops.count_experts(table, count))
    };
    (0..layers).map(look_up).collect()
}

fn experts(p: &mut Recorder<'_>, x: Value, counts: Option<Value>) -> Result<Value> {
    p.require_normalized_weights()?;
    // This balances the tokens of images.
    p.skip("exp_probs_b_vl.bias");
    let gating = Gating::SqrtSoftplus;
    let router = match counts {
        Some(_) => {
            Router { weight_sum: p.keys.factor("expert_weights_scale", 1.0)?, ..gating.into() }
        }
        None => Router { gating, ..p.balanced_router()? },
    };
    let x = p.rms_norm(x, "ffn_norm")?;
    let routing = p.route_by_counts(x, counts, router)?;
    let shared = p.shared_expert(x, Activation::Silu)?;
    p.experts(x, routing, Activation::Silu, Some(shared))
}
