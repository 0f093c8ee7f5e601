//! `nemotron_h` and `nemotron_h_moe`: Nemotron-H and Nemotron 3. A layer is one block alone: Mamba-2,
//! attention without RoPE, or a feed-forward network that squares its ReLU and has no gate.

use nibmul_kernels::{Activation, Kernels, Pairing};

use crate::error::{Result, fail};
use crate::model::recorder::Recorder;
use crate::program::{Attention, Norm, Scan, ScanRule, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let y = match p.optional_size("feed_forward_length")? {
        Some(_) if p.has_router() => experts(p, x)?,
        Some(hidden) => feed_forward(p, x, "", hidden)?,
        None if p.optional_size("attention.head_count_kv")?.is_some() => attention(p, x)?,
        None => mamba(p, x)?,
    };
    Ok(p.add(residual, y))
}

/// The MTP block has both attention and experts.
pub(super) fn mtp_layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let y = attention(p, x)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "post_attention_norm")?;
    let y = experts(p, x)?;
    Ok(p.add(residual, y))
}

fn attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let params = Attention { rope: None, ..p.attention_params(Pairing::Halves)? };
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    p.linear(heads, "attn_output", p.width)
}

/// Mamba's `C`, `B` and `x` are the queries, keys and values of a linear attention.
fn mamba(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let scan = mamba_params(p)?;
    let [keys, _, inner, heads, _] = scan.input_widths();
    let [z, channels, dt] = p.split_linear(x, "ssm_in", [inner, inner + 2 * keys, heads])?;
    let channels = p.convolution(channels, "ssm_conv1d", &[channels.width], 1)?;
    let [x, b, c] = [(0, inner), (inner, keys), (inner + keys, keys)]
        .map(|(start, len)| p.ops.slice(1, channels.columns(start, len)));
    let y = p.ops.scan([c, b, x, dt, dt], scan);

    let y = p.ops.gate(Activation::Silu, z, y);
    let groups = scan.key_heads;
    let weight = p.vector("ssm_norm.weight", &[inner / groups, groups])?;
    let y = p.ops.rms_norm(y, Norm { weight, epsilon: p.epsilon }, groups);
    p.linear(y, "ssm_out", p.width)
}

fn mamba_params(p: &mut Recorder<'_>) -> Result<Scan> {
    let (heads, key_heads) = (p.size("ssm.time_step_rank")?, p.size("ssm.group_count")?);
    let (inner, key_size) = (p.size("ssm.inner_size")?, p.size("ssm.state_size")?);
    p.keys.expect("ssm.conv_kernel", &[Kernels::CONVOLUTION_TAPS as f32])?;
    if !heads.is_multiple_of(key_heads) {
        fail!(InvalidModel, "the model's {heads} Mamba heads cannot share {key_heads} groups");
    }
    if !inner.is_multiple_of(heads) || inner / heads > Scan::MAX_SIZE {
        return p.keys.unsupported("ssm.inner_size", inner);
    }
    if key_size > Scan::MAX_SIZE {
        return p.keys.unsupported("ssm.state_size", key_size);
    }
    Ok(Scan {
        heads,
        key_heads,
        key_size,
        value_size: inner / heads,
        rule: ScanRule::Mamba { skips: p.vector("ssm_d", &[1, heads])? },
        decay_rates: p.vector("ssm_a", &[1, heads])?,
        decay_biases: p.vector("ssm_dt.bias", &[heads])?,
    })
}

fn feed_forward(p: &mut Recorder<'_>, x: Value, suffix: &str, hidden: usize) -> Result<Value> {
    let up = p.linear(x, &format!("ffn_up{suffix}"), hidden)?;
    let squared = p.ops.gate(Activation::Relu, up, up);
    p.linear(squared, &format!("ffn_down{suffix}"), p.width)
}

fn experts(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    p.require_normalized_weights()?;
    let router = p.balanced_router()?;
    let routing = p.route(x, router)?;
    let shared = feed_forward(p, x, "_shexp", p.size("expert_shared_feed_forward_length")?)?;

    // The larger models' experts work in a narrower, latent space.
    let Some(latent) = p.optional_size("moe_latent_size")? else {
        let weights = p.expert_weights(p.width, false)?;
        return Ok(p.ops.experts(x, routing, (weights, Activation::Relu), Some(shared)));
    };
    let x = p.linear(x, "ffn_latent_down", latent)?;
    let weights = p.expert_weights(latent, false)?;
    let y = p.ops.experts(x, routing, (weights, Activation::Relu), None);
    let y = p.linear(y, "ffn_latent_up", p.width)?;
    Ok(p.ops.add(shared, y, 1.0))
}
