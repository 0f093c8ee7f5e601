//! `gemma3`: a norm before and after each block, GeGLU, and five local layers to each global one.
//!
//! Gemma's norms multiply by `1 + weight`. The converter has already added that 1.

use nibmul_kernels::{Activation, Pairing};

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::{Attention, Rope, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed((p.width as f32).sqrt())?;
    let residual = p.layers(embeddings, layer)?;
    let logits = p.lm_head(residual)?;
    p.soft_cap_logits(logits)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let params = attention_params(p)?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let y = p.rms_norm(y, "post_attention_norm")?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.glu(x, Activation::Gelu)?;
    let y = p.rms_norm(y, "post_ffw_norm")?;
    Ok(p.add(residual, y))
}

fn attention_params(p: &mut Recorder<'_>) -> Result<Attention> {
    // Gemma's base is not the usual default, so a file without one cannot be read safely.
    p.keys.required_factor("rope.freq_base", 0.0)?;
    let mut params = p.attention_params(Pairing::Halves)?;
    params.qk_norm = Some(p.qk_norm(&params)?);
    // The file does not store `query_pre_attn_scalar`. It is the head size in all but the 27B,
    // which llama.cpp too knows by its 62 layers.
    if p.layer_count == 62 {
        let scale = 1.0 / (p.width as f32 / params.heads as f32).sqrt();
        params.scale = p.keys.factor("attention.scale", scale)?;
    }
    if let Some(window) = p.sliding_window(6)? {
        // Only the global layers were stretched for the long context.
        let base = p.keys.factor("rope.freq_base_swa", 10_000.0)?;
        params.rope = params.rope.map(|rope| Rope::unscaled(rope.pairing, rope.dimensions, base));
        params.window = Some(window);
    }
    Ok(params)
}
