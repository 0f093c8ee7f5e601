//! `gpt-oss`: attention sinks, a short window in every other layer, and clamped SwiGLU experts.
//!
//! Every projection, router and expert has a bias, which is added whenever the file has one.

use nibmul_kernels::{Activation, Pairing};

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::{Gating, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    // The published files predate this key.
    if let Some(yarn) = &mut p.rope.yarn {
        yarn.truncate = p.keys.get("rope.scaling.yarn_truncate")?.unwrap_or(false);
    }
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let mut params = p.attention_params(Pairing::Halves)?;
    params.window = p.sliding_window(2)?;
    params.sinks = Some(p.vector("attn_sinks.weight", &[params.heads])?);

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "post_attention_norm")?;
    let routing = p.route(x, Gating::Softmax)?;
    let y = p.experts(x, routing, Activation::ClampedSwiglu, None)?;
    Ok(p.add(residual, y))
}
