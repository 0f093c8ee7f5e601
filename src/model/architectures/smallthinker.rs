//! `smallthinker`: ReLU experts whose router runs before attention.

use nibmul_kernels::{Activation, Pairing};

use super::Architecture;
use crate::device::Gating;
use crate::error::Result;
use crate::model::builder::{Builder, Variant};
use crate::model::{FeedForward, Layer, Mixer};

pub(super) const ARCHITECTURE: Architecture = Architecture { pairing: Pairing::Halves, layer };

/// With a sliding window, every fourth layer instead sees everything, and has no RoPE.
const GLOBAL_INTERVAL: usize = 4;

fn layer(parts: &mut Builder<'_>) -> Result<Layer> {
    let router = parts.router(true)?;
    let mut attention = parts.attention(Variant::default())?;
    if let Some(window) = parts.optional_size("attention.sliding_window")? {
        parts.keys.expect("attention.sliding_window_pattern", &[GLOBAL_INTERVAL as f32])?;
        let local = !parts.index.is_multiple_of(GLOBAL_INTERVAL);
        (attention.heads.window, attention.heads.rotated) = (local.then_some(window), local);
    }
    let gating = match parts.size("expert_gating_func")? {
        1 => Gating::Softmax,
        2 => Gating::Sigmoid,
        other => return parts.keys.unsupported("expert_gating_func", other),
    };
    let experts = parts.experts(router, gating, Activation::Relu)?;
    parts.layer(Mixer::Attention(attention), "ffn_norm", FeedForward::Experts(experts))
}
