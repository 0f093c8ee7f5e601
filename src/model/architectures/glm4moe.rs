//! `glm4moe`: GLM-4.5 to 4.7. Attention with biases and partial RoPE, and DeepSeek-V3's experts.

use nibmul_kernels::Pairing;

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::Value;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

pub(super) fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let mut params = p.attention_params(Pairing::Halves)?;
    // The large models have QK-norm, and Air does not.
    params.qk_norm = p.has("attn_q_norm.weight").then(|| p.qk_norm(&params)).transpose()?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "post_attention_norm")?;
    let y = p.deepseek_moe(x)?;
    Ok(p.add(residual, y))
}
