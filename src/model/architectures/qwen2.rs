//! `qwen2`: Qwen2, Qwen2.5 and their distillations. The queries, keys and values have biases.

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
    // A projection adds its bias whenever the file has one.
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.glu(x, Activation::Silu)?;
    Ok(p.add(residual, y))
}
