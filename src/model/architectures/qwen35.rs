//! `qwen35` and `qwen35moe`: gated delta nets, with gated attention every few layers.

use nibmul_kernels::Activation;

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::Value;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

pub(super) fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let x = p.rms_norm(residual, "attn_norm")?;
    let y = if p.is_recurrent()? { gated_delta_net(p, x)? } else { gated_attention(p, x)? };
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "post_attention_norm")?;
    let y = match p.has_router() {
        true => p.moe_with_gated_shared_expert(x)?,
        false => p.glu(x, Activation::Silu)?,
    };
    Ok(p.add(residual, y))
}

fn gated_delta_net(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let net = p.delta_net_params()?;
    p.gated_delta_net(x, net)
}

pub(super) fn gated_attention(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let params = p.gated_attention_params()?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    p.linear(heads, "attn_output", p.width)
}
