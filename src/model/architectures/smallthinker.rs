//! `smallthinker`: ReGLU experts whose router runs before attention, so that they load meanwhile.

use nibmul_kernels::{Activation, Pairing};

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::{Attention, Gating, Value};

/// With a sliding window, every fourth layer instead sees everything, and has no RoPE.
const GLOBAL_INTERVAL: usize = 4;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let params = attention_params(p)?;
    let routing = p.route(residual, gating(p)?)?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.experts(x, routing, Activation::Relu, None)?;
    Ok(p.add(residual, y))
}

fn attention_params(p: &Recorder<'_>) -> Result<Attention> {
    let mut params = p.attention_params(Pairing::Halves)?;
    if let Some(window) = p.optional_size("attention.sliding_window")? {
        p.keys.expect("attention.sliding_window_pattern", &[GLOBAL_INTERVAL as f32])?;
        if p.layer.is_multiple_of(GLOBAL_INTERVAL) {
            params.rope = None;
        } else {
            params.window = Some(window);
        }
    }
    Ok(params)
}

fn gating(p: &Recorder<'_>) -> Result<Gating> {
    match p.size("expert_gating_func")? {
        1 => Ok(Gating::Softmax),
        2 => Ok(Gating::Sigmoid),
        other => p.keys.unsupported("expert_gating_func", other),
    }
}
