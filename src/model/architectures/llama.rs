//! `llama`: pre-norm attention and SwiGLU. With a router, as in Mixtral, the SwiGLU is experts.

use nibmul_kernels::Pairing;

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::Value;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    // llama.cpp's converter reorders the queries and keys, so that neighbours rotate together.
    let params = p.attention_params(Pairing::Adjacent)?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.swiglu_or_moe(x)?;
    Ok(p.add(residual, y))
}
