//! The name by which GGUF knows the way a `tokenizer.json` splits text.

use serde_json::Value;

use crate::error::{Result, excerpt, fail};
use crate::text::Tokenizer;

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
pub fn identify(
    stage: &Value,
    normalizer: &Value,
    ignore_merges: Option<bool>,
) -> Result<&'static str> {
    let named = |flag| Tokenizer::pre_tokenizer_name(steps(stage, "pretokenizers"), flag);
    let Some(name) = named(ignore_merges) else {
        let flag = ignore_merges.unwrap_or(false);
        match named(Some(!flag)) {
            Some(name) => fail!(
                Unsupported,
                "ignore_merges in tokenizer.json is {flag}, which a {name} GGUF cannot say"
            ),
            None => fail!(
                Unsupported,
                "the pre-tokenizer in tokenizer.json is none that a GGUF names exactly: use a \
                 GGUF of this model"
            ),
        }
    };
    let is_implied = |step: &Value| step["type"] == "NFC" && name.starts_with("qwen");
    if !steps(normalizer, "normalizers").iter().all(is_implied) {
        let normalizer = excerpt(normalizer);
        fail!(Unsupported, "the normalizer in tokenizer.json has no equal in a GGUF: {normalizer}");
    }
    Ok(name)
}
