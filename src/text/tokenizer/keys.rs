//! The `tokenizer.*` keys that are understood, and a warning for each of the others.

use super::roles;
use crate::error::excerpt;
use crate::gguf::Metadata;

/// Keys under `tokenizer.` that are obeyed, or that cannot change a token.
const KNOWN: [&str; 15] = [
    "ggml.model",
    "ggml.pre",
    "ggml.tokens",
    "ggml.token_type",
    "ggml.scores",
    "ggml.merges",
    "ggml.add_bos_token",
    "ggml.add_space_prefix",
    "chat_template",
    "chat_templates",
    // These repeat what the other keys say.
    "huggingface.json",
    "ggml.added_tokens",
    // These two are for pairs of texts in an encoder.
    "ggml.token_type_count",
    "ggml.add_sep_token",
    // It only removes spaces when llama.cpp turns tokens into text.
    "ggml.clean_spaces",
];

/// Switches that are not implemented, and so are harmless only when they are off.
const KNOWN_WHEN_OFF: [&str; 10] = [
    "ggml.add_eos_token",
    "ggml.add_cls_token",
    "ggml.add_mask_token",
    "ggml.add_padding_token",
    "ggml.add_unknown_token",
    "ggml.dna_auto_tags",
    "ggml.normalizer.lowercase",
    "ggml.normalizer.nfc",
    "ggml.normalizer.strip_accents",
    "ggml.remove_extra_whitespaces",
];

pub fn warnings(metadata: &Metadata) -> Vec<String> {
    const MOST: usize = 8;
    let mut unknown = metadata.iter().map(|(key, _)| key).filter(|key| !is_known(metadata, key));
    let warning = |key| {
        format!(
            "the model sets {}, which nibmul ignores, so its tokens may not be the publisher's",
            excerpt(key)
        )
    };
    let mut warnings: Vec<_> = unknown.by_ref().take(MOST).map(warning).collect();
    if let more @ 1.. = unknown.count() {
        warnings.push(format!("the model sets {more} more tokenizer keys that nibmul ignores"));
    }
    warnings
}

fn is_known(metadata: &Metadata, key: &str) -> bool {
    // Other keys are the model's to judge.
    let Some(name) = key.strip_prefix("tokenizer.") else { return true };
    match name {
        "ggml.metaspace.prepend_scheme" => matches!(metadata.get(key), Ok(Some("never"))),
        // It is obeyed for embeddings, which is what a model with this key is for.
        "ggml.add_eos_token" if metadata.iter().any(|(key, _)| key.ends_with(".pooling_type")) => {
            true
        }
        _ if KNOWN_WHEN_OFF.contains(&name) => matches!(metadata.get(key), Ok(Some(false))),
        _ => {
            KNOWN.contains(&name)
                || name.starts_with("chat_template.")
                || key == roles::END_LIST
                || roles::is_role_key(key)
        }
    }
}
