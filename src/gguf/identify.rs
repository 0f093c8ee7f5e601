//! Saying what a file is when it is not a model.

use super::Metadata;
use crate::error::{Result, fail};

/// What a failed download left, if a file that begins with `start` is such, and what to do.
pub fn failed_download(start: &[u8]) -> Option<&'static str> {
    let text = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let starts_with = |tag: &str| {
        text.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()))
    };
    if start.is_empty() {
        Some("it is empty; download it again")
    } else if starts_with("version https://git-lfs") {
        Some("it is a Git LFS pointer; run `git lfs pull` to get the file itself")
    } else if ["<!doctype", "<!--", "<html", "<head", "<?xml"].into_iter().any(starts_with) {
        Some("it is a web page; download the file itself, or name the model as hf:OWNER/REPO")
    } else {
        None
    }
}

/// What a file that does not begin as a GGUF seems to be, and what to do about it.
pub fn describe(start: &[u8]) -> &'static str {
    failed_download(start).unwrap_or(match start {
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
            "it is in the old GGML format; get a GGUF version of the model"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "it is a safetensors file; name its folder instead, and nibmul converts it"
        }
        [b'P', b'K', 3, 4, ..] => {
            "it is a ZIP archive or a PyTorch checkpoint; get a GGUF or safetensors version of the model"
        }
        _ => "it does not start with the bytes \"GGUF\"; name a .gguf file or a safetensors folder",
    })
}

/// Refuses the GGUF files that are published beside a model.
pub fn refuse_companion(metadata: &Metadata, path: &std::path::Path) -> Result<()> {
    let what = match (metadata.get("general.type")?, metadata.get("general.architecture")?) {
        (Some("adapter"), _) => "a LoRA adapter, not a model: merge it into its base model first",
        (Some("imatrix"), _) => "an importance matrix: use the model that it came with",
        (Some("mmproj"), _) | (_, Some("clip")) => {
            "a vision projector: use the language model that it came with"
        }
        _ => return Ok(()),
    };
    fail!(Unsupported, "{} is {what}", path.display())
}
