//! `llama`: attention, then a dense feed-forward part or softmax experts.

use nibmul_kernels::Pairing;

use super::Architecture;
use crate::error::Result;
use crate::model::builder::{Builder, Variant};
use crate::model::{Layer, Mixer};

pub(super) const ARCHITECTURE: Architecture = Architecture { pairing: Pairing::Adjacent, layer };

fn layer(parts: &mut Builder<'_>) -> Result<Layer> {
    let attention = parts.attention(Variant::default())?;
    let feed_forward = parts.feed_forward()?;
    parts.layer(Mixer::Attention(attention), "ffn_norm", feed_forward)
}
