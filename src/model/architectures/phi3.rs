//! `phi3`: Phi-3, Phi-3.5 and Phi-4. It is Llama, with the projections of each input in one tensor.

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
    let mut params = p.attention_params(Pairing::Halves)?;
    // The publisher applies this window in every layer, although llama.cpp applies it in none.
    params.window = p.optional_size("attention.sliding_window")?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let [gate, up] = p.split_linear(x, "ffn_up", [p.size("feed_forward_length")?; 2])?;
    let hidden = p.ops.gate(Activation::Silu, gate, up);
    let y = p.linear(hidden, "ffn_down", p.width)?;
    Ok(p.add(residual, y))
}
