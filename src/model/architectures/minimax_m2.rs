//! `minimax-m2`: one norm across all the query heads, another across the keys, and balanced experts.

use nibmul_kernels::{Activation, Pairing};

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::Value;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let params = p.attention_params(Pairing::Halves)?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let [q, k, v] = p.qkv(x, &params)?;
    let q = p.rms_norm(q, "attn_q_norm")?;
    let k = p.rms_norm(k, "attn_k_norm")?;
    let heads = p.attention([q, k, v], params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let router = p.balanced_router()?;
    let routing = p.route(x, router)?;
    let y = p.experts(x, routing, Activation::Silu, None)?;
    Ok(p.add(residual, y))
}
