//! The name by which GGUF knows the way a `tokenizer.json` splits text.

use serde_json::Value;

use crate::error::{Result, excerpt, fail};

#[rustfmt::skip]
const PATTERNS: [(&str, &str); 3] = [
    ("llama-bpe", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("qwen2", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("qwen35", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
];

/// The steps of a stage of the tokenizer, which lists them under `key` if it has several.
pub fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// The value for `tokenizer.ggml.pre`. That name also settles the normalizer, and whether a piece
/// that is already a token skips the merges.
pub fn identify(stage: &Value, normalizer: &Value, ignore_merges: bool) -> Result<&'static str> {
    let Some(name) = name(steps(stage, "pretokenizers")) else {
        fail!(
            Unsupported,
            "the pre-tokenizer in tokenizer.json is none that nibmul knows (gpt-2, smollm, \
             llama-bpe, qwen2, qwen35): use a GGUF of this model"
        );
    };
    let is_implied = |step: &Value| step["type"] == "NFC" && name.starts_with("qwen");
    if !steps(normalizer, "normalizers").iter().all(is_implied) {
        let normalizer = excerpt(normalizer);
        fail!(Unsupported, "the normalizer in tokenizer.json has no equal in a GGUF: {normalizer}");
    }
    if ignore_merges && name != "llama-bpe" {
        fail!(Unsupported, "tokenizer.json sets ignore_merges, which a {name} GGUF cannot say");
    }
    Ok(name)
}

fn name(steps: &[Value]) -> Option<&'static str> {
    let (bytes, splits) = steps.split_last()?;
    if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] != false {
        return None;
    }
    let has_gpt2_pattern = bytes["use_regex"] != false;
    match (splits, has_gpt2_pattern) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => {
            Some("smollm")
        }
        ([split], false) if split["behavior"] == "Isolated" && split["invert"] != true => {
            let known = PATTERNS.iter().find(|(_, pattern)| split["pattern"]["Regex"] == *pattern);
            known.map(|(name, _)| *name)
        }
        _ => None,
    }
}
