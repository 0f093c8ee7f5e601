//! Each architecture is a function that says what one layer is made of.

mod granite;
mod llama;
mod qwen3;
mod qwen35;
mod smallthinker;

use nibmul_kernels::Pairing;

use super::Layer;
use super::builder::Builder;
use crate::error::{Result, fail};
use crate::gguf::Metadata;

#[derive(Clone, Copy)]
pub(super) struct Architecture {
    pub pairing: Pairing,
    pub layer: fn(&mut Builder<'_>) -> Result<Layer>,
}

const ALL: [(&str, Architecture); 8] = [
    ("granite", granite::ARCHITECTURE),
    ("granitemoe", granite::ARCHITECTURE),
    ("llama", llama::ARCHITECTURE),
    ("qwen3", qwen3::ARCHITECTURE),
    ("qwen3moe", qwen3::ARCHITECTURE),
    ("qwen35", qwen35::ARCHITECTURE),
    ("qwen35moe", qwen35::ARCHITECTURE),
    ("smallthinker", smallthinker::ARCHITECTURE),
];

pub(super) fn find(metadata: &Metadata) -> Result<(&'static str, Architecture)> {
    let name: &str = metadata.require("general.architecture")?;
    let Some(&found) = ALL.iter().find(|(known, _)| *known == name) else {
        let known = ALL.map(|(known, _)| known).join(", ");
        fail!(Unsupported, "the architecture {name:?} is not supported; nibmul runs {known}");
    };
    Ok(found)
}
