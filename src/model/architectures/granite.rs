//! `granite` and `granitemoe`: Llama, with multipliers that come from the metadata.

use super::{Architecture, llama};
use crate::error::Result;
use crate::model::Layer;
use crate::model::builder::Builder;

pub(super) const ARCHITECTURE: Architecture = Architecture { layer, ..llama::ARCHITECTURE };

fn layer(parts: &mut Builder<'_>) -> Result<Layer> {
    // Despite its name, this is how a Granite file says that it has no RoPE.
    parts.keys.expect("rope.scaling.finetuned", &[1.0])?;
    (llama::ARCHITECTURE.layer)(parts)
}
