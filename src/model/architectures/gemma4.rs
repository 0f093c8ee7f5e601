//! `gemma4`: Gemma 3's sandwich of norms, with large heads in the global layers and a learned scale
//! on each layer.
//!
//! The 26B-A4B has experts beside its dense network. E2B and E4B give each layer an embedding of its
//! own, and their last layers attend to the KV caches of earlier ones.

use nibmul_kernels::{Activation, Pairing};

use crate::error::{Result, fail};
use crate::model::recorder::Recorder;
use crate::program::{Attention, Gating, Norm, QkNorm, Rope, Router, Value};
use crate::weights::Found;

/// Unless the file lists them, every sixth layer is a global one.
const PERIOD: u32 = 6;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed((p.width as f32).sqrt())?;
    let per_layer = PerLayerInputs::find(p, embeddings)?;
    let residual = p.layers(embeddings, |p, residual| layer(p, residual, per_layer))?;
    let logits = p.lm_head(residual)?;
    p.soft_cap_logits(logits)
}

fn layer(
    p: &mut Recorder<'_>,
    residual: Value,
    per_layer: Option<PerLayerInputs>,
) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let heads = attention(p, x)?;
    let y = p.linear(heads, "attn_output", p.width)?;
    let y = p.rms_norm(y, "post_attention_norm")?;
    let residual = p.add(residual, y);

    let y = if p.has_router() { dense_and_experts(p, residual)? } else { dense(p, residual)? };
    let y = p.rms_norm(y, "post_ffw_norm")?;
    let mut residual = p.add(residual, y);

    if let Some(per_layer) = per_layer {
        let input = per_layer.of_this_layer(p);
        let gate = p.linear(residual, "inp_gate", input.width)?;
        let gated = p.ops.gate(Activation::Gelu, gate, input);
        let y = p.linear(gated, "proj", p.width)?;
        let y = p.rms_norm(y, "post_norm")?;
        residual = p.add(residual, y);
    }
    if p.has("layer_output_scale.weight") {
        let scale = p.vector("layer_output_scale.weight", &[1])?;
        residual = p.ops.scale_by(residual, scale);
    }
    Ok(residual)
}

fn attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let shared_layers = p.optional_size("attention.shared_kv_layers")?.unwrap_or(0);
    if p.layer + shared_layers >= p.layer_count {
        return shared_attention(p, x);
    }
    let mut params = attention_params(p)?;
    params.qk_norm = Some(QkNorm { values: true, ..p.qk_norm(&params)? });
    let qkv = if p.has("attn_v.weight") || p.has("attn_qkv.weight") {
        p.qkv(x, &params)?
    } else {
        // The values are then the keys as they were before their norm and RoPE.
        let [q, k, _] = params.qkv_widths();
        let [q, k] = [p.linear(x, "attn_q", q)?, p.linear(x, "attn_k", k)?];
        [q, k, k]
    };
    Ok(p.attention(qkv, params))
}

/// Attends to the KV cache of the last layer of its kind, local or global, that has one.
fn shared_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let window = p.sliding_window(PERIOD)?;
    let Some(mut earlier) = p.ops.last_attention(|earlier| earlier.window == window) else {
        fail!(InvalidModel, "the model's layer {} shares a KV cache that no layer fills", p.layer);
    };
    let query = p.vector("attn_q_norm.weight", &[earlier.attention.head_size])?;
    earlier.attention.qk_norm = earlier.attention.qk_norm.map(|norm| QkNorm { query, ..norm });
    // Some checkpoints keep these, although they are never used.
    ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"]
        .into_iter()
        .for_each(|name| p.skip(name));

    let q = match p.has("attn_qkv.weight") {
        true => p.qkv(x, &earlier.attention)?[0],
        false => p.linear(x, "attn_q", earlier.queries.width)?,
    };
    Ok(p.ops.attend_again(q, earlier))
}

fn attention_params(p: &Recorder<'_>) -> Result<Attention> {
    let window = p.sliding_window(PERIOD)?;
    let params = if window.is_some() {
        let base = p.keys.factor("rope.freq_base_swa", 10_000.0)?;
        let rope = Rope::unscaled(Pairing::Halves, p.size("rope.dimension_count_swa")?, base);
        p.attention_params_with("_swa", rope)?
    } else {
        // The tensor `rope_freqs` brings all but the fastest quarter of the pairs to a standstill.
        p.attention_params(Pairing::Halves)?
    };
    // The norms of the queries and keys have learned the scores' scale.
    Ok(Attention { window, scale: p.keys.factor("attention.scale", 1.0)?, ..params })
}

fn dense(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "ffn_norm")?;
    p.glu(x, Activation::Gelu)
}

fn dense_and_experts(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    // Despite its name, this is the weight of the router's own norm.
    let norm = Norm { weight: p.vector("ffn_gate_inp.scale", &[p.width])?, epsilon: p.epsilon };
    let x = p.ops.rms_norm(residual, norm, 1);
    let logit_scale = 1.0 / (p.width as f32).sqrt();
    let routing = p.route(x, Router { logit_scale, ..Gating::Softmax.into() })?;

    let y = dense(p, residual)?;
    let of_dense = p.rms_norm(y, "post_ffw_norm_1")?;

    let x = p.rms_norm(residual, "pre_ffw_norm_2")?;
    let y = p.experts(x, routing, Activation::Gelu, None)?;
    let of_experts = p.rms_norm(y, "post_ffw_norm_2")?;
    Ok(p.ops.add(of_dense, of_experts, 1.0))
}

/// Per-layer embeddings (PLE). A layer's input is part of a second embedding of the token, plus a
/// projection of its first.
#[derive(Clone, Copy)]
struct PerLayerInputs {
    size: usize,
    embeddings: Value,
    looked_up: Value,
    projection: Found,
    norm: Norm,
}

impl PerLayerInputs {
    fn find(p: &mut Recorder<'_>, embeddings: Value) -> Result<Option<Self>> {
        let Some(size) = p.optional_size("embedding_length_per_layer_input")? else {
            return Ok(None);
        };
        let table = p.table("per_layer_token_embd.weight", p.layer_count * size)?;
        if table.rows < p.vocabulary_len() {
            fail!(InvalidModel, "tensor per_layer_token_embd.weight lacks a row for some tokens");
        }
        Ok(Some(Self {
            size,
            embeddings,
            looked_up: p.ops.lookup(table, None, (size as f32).sqrt()),
            projection: p.matrix("per_layer_model_proj", &[p.width, p.layer_count * size])?,
            norm: p.norm("per_layer_proj_norm", size)?,
        }))
    }

    fn of_this_layer(&self, p: &mut Recorder<'_>) -> Value {
        let start = p.layer * self.size;
        let projected = p.multiply(self.embeddings, self.projection.slice(start, self.size));
        let projected = p.ops.scale(projected, 1.0 / (p.width as f32).sqrt());
        let projected = p.ops.rms_norm(projected, self.norm, 1);
        let looked_up = p.ops.slice(1, self.looked_up.columns(start, self.size));
        let sum = p.ops.add(looked_up, projected, 1.0);
        p.ops.scale(sum, std::f32::consts::FRAC_1_SQRT_2)
    }
}
