//! One file for each family of models. `notes/adding-a-family.md` shows how to write one.

mod deepseek2;
mod deepseek4;
mod gemma3;
mod gemma4;
mod glm4moe;
mod glm5_next;
mod gpt_oss;
mod granite;
mod llama;
mod minimax_m2;
mod mistral3;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3next;
mod qwen4exp;
mod smallthinker;

use super::recorder::Forward;
use crate::error::{Result, fail};
use crate::gguf::Metadata;

/// Each value of `general.architecture` that runs, and its forward pass.
const ALL: &[(&str, Forward)] = &[
    ("deepseek2", deepseek2::forward),
    ("deepseek4", deepseek4::forward),
    ("gemma3", gemma3::forward),
    ("gemma4", gemma4::forward),
    ("glm4moe", glm4moe::forward),
    ("glm5-next", glm5_next::forward),
    ("gpt-oss", gpt_oss::forward),
    ("granite", granite::forward),
    ("granitemoe", granite::forward),
    ("llama", llama::forward),
    ("minimax-m2", minimax_m2::forward),
    ("mistral3", mistral3::forward),
    ("nemotron_h", nemotron_h::forward),
    ("nemotron_h_moe", nemotron_h::forward),
    ("phi3", phi3::forward),
    ("qwen2", qwen2::forward),
    ("qwen3", qwen3::forward),
    ("qwen3moe", qwen3::forward),
    ("qwen3next", qwen3next::forward),
    ("qwen35", qwen35::forward),
    ("qwen35moe", qwen35::forward),
    ("qwen4exp", qwen4exp::forward),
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

/// The same for a family's MTP block, up to the input of its head's matrix.
pub(super) fn find_mtp(architecture: &str) -> Option<Forward> {
    Some(match architecture {
        "deepseek2" => |p| p.mtp_block(deepseek2::layer),
        "deepseek4" => deepseek4::mtp,
        "glm4moe" => |p| p.mtp_block(glm4moe::layer),
        "glm5-next" => glm5_next::mtp,
        "nemotron_h_moe" => |p| p.mtp_block(nemotron_h::mtp_layer),
        "qwen3next" => |p| p.mtp_block(qwen3next::layer),
        "qwen35" | "qwen35moe" => |p| p.mtp_block(qwen35::layer),
        "qwen4exp" => qwen4exp::mtp,
        _ => return None,
    })
}
