//! `deepseek2`: DeepSeek-V3 and R1, Kimi K2 and GLM-4.7-Flash. Multi-head latent attention (MLA),
//! and DeepSeekMoE.
//!
//! MLA caches one *latent* vector and one rotated key for each position, for all heads together.
//! Keys and values are never expanded from those. Their matrices are *absorbed* instead: that of
//! the keys is applied to the queries, and that of the values to the results.

use nibmul_kernels::{KvHead, LatentHead, Pairing};

use crate::error::{Result, fail};
use crate::model::attention::check_head;
use crate::model::recorder::Recorder;
use crate::model::rope::{LOG_MULTIPLIER, yarn_mscale};
use crate::program::{Attention, Rope, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

pub(super) fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let y = latent_attention(p, x)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.deepseek_moe(x)?;
    Ok(p.add(residual, y))
}

fn latent_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let (params, query_size) = attention_params(p)?;
    let (heads, rank, rotated) = (params.heads, params.value_size(), p.rope.dimensions);

    let [latent, k_rope] = p.split_linear(x, "attn_kv_a_mqa", [rank, rotated])?;
    let q = if p.has("attn_q.weight") {
        p.linear(x, "attn_q", heads * query_size)?
    } else {
        let q = p.linear(x, "attn_q_a", p.size("attention.q_lora_rank")?)?;
        let q = p.rms_norm(q, "attn_q_a_norm")?;
        p.linear(q, "attn_q_b", heads * query_size)?
    };
    let q_nope = p.ops.slice(heads, q.columns(0, query_size - rotated));
    let absorbed = p.linear_by_head(q_nope, "attn_k_b", heads, rank)?;

    // RoPE turns a head's leading dimensions, so the rotated part goes first.
    let q_rope = q.columns(query_size - rotated, rotated);
    let q = p.ops.concat(heads, q_rope, absorbed.columns(0, rank));
    let latent = p.rms_norm(latent, "attn_kv_a_norm")?;
    let k = p.ops.join(k_rope, latent);

    let mixed = p.ops.latent_attention([q, k], params, None, None);
    let values =
        p.linear_by_head(mixed, "attn_v_b", heads, p.size("attention.value_length_mla")?)?;
    p.linear(values, "attn_output", p.width)
}

/// Also returns the size of a query before the keys' matrix is absorbed into it.
fn attention_params(p: &mut Recorder<'_>) -> Result<(Attention, usize)> {
    if !p.has("attn_k_b.weight") && p.has("attn_kv_b.weight") {
        fail!(
            Unsupported,
            "the model has only attn_kv_b, as files from before April 2025 do, so its KV cache \
             cannot stay compressed: use a newer GGUF"
        );
    }
    // Some files keep that tensor beside its two halves.
    p.skip("attn_kv_b.weight");

    let mut rope = Rope { pairing: Pairing::Adjacent, ..p.rope };
    let (rank, query_size) =
        (p.size("attention.kv_lora_rank")?, p.size("attention.key_length_mla")?);
    if rank > KvHead::MAX_SIZE || !rank.is_multiple_of(KvHead::SIZE_STEP) {
        return p.keys.unsupported("attention.kv_lora_rank", rank);
    }
    check_head(rank + rope.dimensions, LatentHead::MAX_SIZE, Some(&rope))?;
    if query_size <= rope.dimensions {
        return p.keys.unsupported("attention.key_length_mla", query_size);
    }

    // YaRN's factor goes on the whole score, and not on the rotated dimensions alone. The converter
    // stores a tenth of its multiplier.
    let (mut mscale, multiplier) = (1.0, 10.0 * p.keys.factor(LOG_MULTIPLIER, 0.0)?);
    if rope.yarn.is_some() && multiplier > 0.0 {
        mscale = yarn_mscale(rope.scaling_factor, multiplier);
        rope.attention_factor /= yarn_mscale(rope.scaling_factor, 1.0);
    }
    let scale = p.keys.factor("attention.scale", mscale * mscale / (query_size as f32).sqrt())?;
    let params = Attention {
        latent: Some(rank),
        rope: Some(rope),
        temperature: p.temperature("attention.temperature_length")?,
        ..Attention::plain(p.size("attention.head_count")?, 1, rank + rope.dimensions, scale)
    };
    Ok((params, query_size))
}
