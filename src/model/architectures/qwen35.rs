//! `qwen35` and `qwen35moe`: gated delta nets, with gated attention every few layers.

use nibmul_kernels::{Activation, Kernels, Pairing};

use crate::error::{Result, fail};
use crate::model::recorder::Recorder;
use crate::program::{DeltaNet, Gating, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let y = if is_recurrent(p)? { gated_delta_net(p, x)? } else { gated_attention(p, x)? };
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "post_attention_norm")?;
    let y = if p.has_router() { moe(p, x)? } else { p.glu(x, Activation::Silu)? };
    Ok(p.add(residual, y))
}

fn gated_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let mut params = p.attention_params(Pairing::Halves)?;
    params.qk_norm = Some(p.qk_norm(&params)?);
    params.gated = true;

    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    p.linear(heads, "attn_output", p.width)
}

fn gated_delta_net(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let net = delta_net_params(p)?;
    let [channels, values, heads, _] = net.input_widths();

    let [qkv, z] =
        p.linears(x, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?;
    let [beta, alpha] =
        p.linears(x, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)])?;
    let heads = p.ops.delta_net([qkv, z, alpha, beta], net);
    p.linear(heads, "ssm_out", p.width)
}

fn moe(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let routing = p.route(x, Gating::Softmax)?;
    let gate = p.linear(x, "ffn_gate_inp_shexp", 1)?;
    let shared = p.shared_expert(x, Activation::Silu)?;
    let shared = p.ops.gate_tokens(gate, shared);
    p.experts(x, routing, Activation::Silu, Some(shared))
}

fn is_recurrent(p: &Recorder<'_>) -> Result<bool> {
    const KV_HEADS: &str = "attention.head_count_kv";
    if let Some(listed) = p.keys.optional_flag("attention.recurrent_layers", p.layer)? {
        return Ok(listed);
    }
    // Ollama gives the key heads of each layer, and none to a delta net.
    if p.keys.per_layer(KV_HEADS).is_some_and(|mut all| all.any(|n| n.integer() == Some(0))) {
        return Ok(p.optional_size(KV_HEADS)?.is_none());
    }
    let interval = p.optional_size("full_attention_interval")?.unwrap_or(4);
    Ok(!(p.layer + 1).is_multiple_of(interval))
}

fn delta_net_params(p: &mut Recorder<'_>) -> Result<DeltaNet> {
    const TAPS: usize = Kernels::CONVOLUTION_TAPS;
    let (key_heads, value_heads) = (p.size("ssm.group_count")?, p.size("ssm.time_step_rank")?);
    let head_size = p.size("ssm.state_size")?;
    if !head_size.is_multiple_of(Kernels::DELTA_SIZE_STEP) || head_size > 1024 {
        return p.keys.unsupported("ssm.state_size", head_size);
    }
    if !value_heads.is_multiple_of(key_heads) {
        fail!(
            InvalidModel,
            "the model's {value_heads} value heads cannot share {key_heads} key heads"
        );
    }
    p.keys.expect("ssm.conv_kernel", &[TAPS as f32])?;

    // llama.cpp's converter always tiles the value heads, and does not say so. Ollama's says so when
    // it does, and Ollama reads silence as "not tiled". Its files are known by the name of a bias.
    let (tiled, from_ollama) = (p.keys.get::<bool>("ssm.v_head_reordered")?, p.has("ssm_dt"));
    if from_ollama && tiled.is_none() && key_heads != value_heads {
        fail!(
            Unsupported,
            "the model is laid out for Ollama but lacks {}, so the order of its value heads is \
             unknown: pull it again, or use a GGUF made for llama.cpp",
            p.keys.name("ssm.v_head_reordered")
        );
    }
    let channels = (2 * key_heads + value_heads) * head_size;
    Ok(DeltaNet {
        key_heads,
        value_heads,
        head_size,
        tiled: tiled.unwrap_or(true),
        conv_taps: p.vector("ssm_conv1d.weight", &[TAPS, channels])?,
        decay_rates: p.vector("ssm_a", &[value_heads])?,
        alpha_biases: p
            .vector(if from_ollama { "ssm_dt" } else { "ssm_dt.bias" }, &[value_heads])?,
        norm: p.norm("ssm_norm", head_size)?,
    })
}
