//! The way back from a publisher's expressions to the name that a GGUF gives them.

use super::Tokenizer;
use super::fast_path::Pattern;
use super::table::{DIGIT, GPT2, NUMBER, Step, TABLE};

impl Tokenizer {
    /// The `tokenizer.ggml.pre` that splits as `steps` do, which are those of `tokenizer.json`
    /// with the `ByteLevel` step last. `ignores_merges` is `None` if the file does not say.
    pub(crate) fn pre_tokenizer_name(
        steps: &[serde_json::Value],
        ignores_merges: Option<bool>,
    ) -> Option<&'static str> {
        let (bytes, splits) = steps.split_last()?;
        if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] != false {
            return None;
        }
        // Some files hold the line breaks themselves, where others hold their escapes.
        let sources = splits.iter().map(|split| split["pattern"]["Regex"].as_str().unwrap_or(""));
        let sources: Vec<_> =
            sources.map(|x| x.replace('\r', r"\r").replace('\n', r"\n")).collect();
        let steps = splits.iter().zip(&sources).map(|(split, source)| step(split, source));
        let mut steps: Vec<_> = steps.collect::<Option<_>>()?;
        steps.extend((bytes["use_regex"] != false).then_some(GPT2));

        let mut entries = TABLE.iter().filter(|entry| !entry.is_character_level);
        let entry = entries.find(|entry| {
            // Llama 3's first files are older than `ignore_merges`, but were trained with it.
            entry.steps == steps
                && entry.ignores_merges == ignores_merges.unwrap_or(entry.is("llama-bpe"))
        })?;
        Some(entry.names[0])
    }
}

fn step<'a>(split: &serde_json::Value, source: &'a str) -> Option<Step<'a>> {
    if split["type"] == "Digits" {
        return Some(if split["individual_digits"] == true { DIGIT } else { NUMBER });
    }
    let step = Step::Expression(source);
    match (split["behavior"].as_str()?, split["invert"] == true) {
        ("Isolated", false) => Some(step),
        // This drops the text between matches, but these expressions leave none.
        ("Removed", true) if Pattern::of_step(&step).is_some() => Some(step),
        _ => None,
    }
}
