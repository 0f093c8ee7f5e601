//! `qwen3` and `qwen3moe`: each query and key head is normalized before RoPE.

use nibmul_kernels::Pairing;

use super::Architecture;
use crate::error::Result;
use crate::model::builder::{Builder, Variant};
use crate::model::{Layer, Mixer};

pub(super) const ARCHITECTURE: Architecture = Architecture { pairing: Pairing::Halves, layer };

fn layer(parts: &mut Builder<'_>) -> Result<Layer> {
    let attention = parts.attention(Variant { head_norms: true, gated: false })?;
    let feed_forward = parts.feed_forward()?;
    parts.layer(Mixer::Attention(attention), "ffn_norm", feed_forward)
}
