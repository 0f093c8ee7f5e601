//! `mistral3`: Ministral 3 and Devstral 2. It is Llama, with queries that grow with their position.

use nibmul_kernels::Pairing;

use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::model::rope::{LOG_MULTIPLIER, yarn_mscale};
use crate::program::{Attention, Value};

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    let embeddings = p.embed(1.0)?;
    let residual = p.layers(embeddings, layer)?;
    p.lm_head(residual)
}

fn layer(p: &mut Recorder<'_>, residual: Value) -> Result<Value> {
    let params = attention_params(p)?;

    let x = p.rms_norm(residual, "attn_norm")?;
    let qkv = p.qkv(x, &params)?;
    let heads = p.attention(qkv, params);
    let y = p.linear(heads, "attn_output", p.width)?;
    let residual = p.add(residual, y);

    let x = p.rms_norm(residual, "ffn_norm")?;
    let y = p.swiglu_or_moe(x)?;
    Ok(p.add(residual, y))
}

fn attention_params(p: &Recorder<'_>) -> Result<Attention> {
    let mut params = p.attention_params(Pairing::Adjacent)?;
    params.temperature = p.temperature("rope.scaling.original_context_length")?;
    // With the published multiplier of 1, this takes YaRN's factor back out.
    if let Some(rope) = params.rope.as_mut().filter(|rope| rope.yarn.is_some()) {
        let multiplier = p.keys.factor(LOG_MULTIPLIER, 0.0)?;
        rope.attention_factor /= yarn_mscale(rope.scaling_factor, multiplier);
    }
    Ok(params)
}
