//! `qwen35` and `qwen35moe`: gated delta nets, with gated attention every few layers.

use nibmul_kernels::Pairing;

use super::Architecture;
use crate::error::{Result, fail};
use crate::gguf::Value;
use crate::model::builder::{Builder, Variant};
use crate::model::keys::MAX_LAYERS;
use crate::model::{DeltaNet, FeedForward, Layer, Mixer};

pub(super) const ARCHITECTURE: Architecture = Architecture { pairing: Pairing::Halves, layer };

fn layer(parts: &mut Builder<'_>) -> Result<Layer> {
    let mixer = if is_recurrent(parts)? {
        Mixer::DeltaNet(delta_net(parts)?)
    } else {
        Mixer::Attention(parts.attention(Variant { head_norms: true, gated: true })?)
    };
    let mut feed_forward = parts.feed_forward()?;
    if let FeedForward::Experts(experts) = &mut feed_forward {
        experts.shared = Some(parts.shared_expert()?);
    }
    parts.layer(mixer, "post_attention_norm", feed_forward)
}

fn is_recurrent(parts: &Builder<'_>) -> Result<bool> {
    const KEY_HEADS: &str = "attention.head_count_kv";
    if let Some(listed) = parts.keys.optional_flag("attention.recurrent_layers", parts.index)? {
        return Ok(listed);
    }
    // Ollama gives the key heads of each layer, and none to a delta net.
    if let Some(Value::Numbers(counts)) = parts.keys.metadata.value(&parts.keys.name(KEY_HEADS))
        && counts.iter().take(MAX_LAYERS).any(|count| count.integer() == Some(0))
    {
        return Ok(parts.optional_size(KEY_HEADS)?.is_none());
    }
    let interval = parts.optional_size("full_attention_interval")?.unwrap_or(4);
    Ok(!(parts.index + 1).is_multiple_of(interval))
}

/// llama.cpp's converter always tiles the value heads, and does not say so. Ollama's says so when
/// it does, and Ollama reads silence as "not tiled". Its files are known by the name of a bias.
fn delta_net(parts: &mut Builder<'_>) -> Result<DeltaNet> {
    let (key, from_ollama) = (parts.keys.name("ssm.v_head_reordered"), parts.has("ssm_dt"));
    let tiled = parts.keys.metadata.get::<bool>(&key)?;
    if from_ollama
        && tiled.is_none()
        && parts.size("ssm.group_count")? != parts.size("ssm.time_step_rank")?
    {
        fail!(
            Unsupported,
            "the model is laid out for Ollama but lacks {key}, so the order of its value heads is \
             unknown: pull it again, or use a GGUF made for llama.cpp"
        );
    }
    parts.delta_net(if from_ollama { "ssm_dt" } else { "ssm_dt.bias" }, tiled.unwrap_or(true))
}
