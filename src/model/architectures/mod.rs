//! One file for each family of models. `notes/adding-a-family.md` shows how to write one.

mod gemma3;
mod granite;
mod llama;
mod qwen2;
mod qwen3;
mod qwen35;
mod smallthinker;

use super::recorder::Forward;
use crate::error::{Result, fail};
use crate::gguf::Metadata;

/// Each value of `general.architecture` that runs, and its forward pass.
const ALL: &[(&str, Forward)] = &[
    ("gemma3", gemma3::forward),
    ("granite", granite::forward),
    ("granitemoe", granite::forward),
    ("llama", llama::forward),
    ("qwen2", qwen2::forward),
    ("qwen3", qwen3::forward),
    ("qwen3moe", qwen3::forward),
    ("qwen35", qwen35::forward),
    ("qwen35moe", qwen35::forward),
    ("smallthinker", smallthinker::forward),
];

pub(super) fn find(metadata: &Metadata) -> Result<(&'static str, Forward)> {
    let name: &str = metadata.require("general.architecture")?;
    let Some(&found) = ALL.iter().find(|(known, _)| *known == name) else {
        let known = Vec::from_iter(ALL.iter().map(|(known, _)| *known)).join(", ");
        fail!(Unsupported, "the architecture {name:?} is not supported; nibmul runs {known}");
    };
    Ok(found)
}
