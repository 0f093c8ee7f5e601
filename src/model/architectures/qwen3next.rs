//! `qwen3next`: Qwen3-Next and Qwen3-Coder-Next. It is `qwen35moe` in the publisher's own packing,
//! which keeps together all that belongs to one key head of a delta net.

use super::qwen35::gated_attention;
use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::{DeltaNet, Value};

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
    let y = p.moe_with_gated_shared_expert(x)?;
    Ok(p.add(residual, y))
}

fn gated_delta_net(p: &mut Recorder<'_>, x: Value) -> Result<Value> {
    let net = DeltaNet { tiled: false, ..p.delta_net_params()? };
    let [channels, values, ..] = net.input_widths();
    let (groups, per_group) = (net.key_heads, net.value_heads / net.key_heads);

    let [qkv, z] = match p.has("ssm_in.weight") {
        true => unpack_qkvz(p, x, &net)?,
        false => p.linears(x, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?,
    };
    let both = p.linear(x, "ssm_ba", 2 * net.value_heads)?;
    let [beta, alpha] =
        [0, per_group].map(|start| p.ops.slice(groups, both.columns(start, per_group)));
    let heads = p.ops.delta_net([qkv, z, alpha, beta], net);
    p.linear(heads, "ssm_out", p.width)
}

/// The first converter left each key head's query, key, values and gates side by side.
fn unpack_qkvz(p: &mut Recorder<'_>, x: Value, net: &DeltaNet) -> Result<[Value; 2]> {
    let (groups, size) = (net.key_heads, net.head_size);
    let values = net.value_heads / groups * size;
    let all = p.linear(x, "ssm_in", groups * 2 * (size + values))?;
    let parts = [(0, size), (size, size), (2 * size, values), (2 * size + values, values)];
    let [q, k, v, z] = parts.map(|(start, len)| p.ops.slice(groups, all.columns(start, len)));
    let qk = p.ops.join(q, k);
    Ok([p.ops.join(qk, v), z])
}
