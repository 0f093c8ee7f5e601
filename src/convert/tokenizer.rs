//! A folder's tokenizer, special tokens, chat template and sampling defaults, as GGUF metadata.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::tree::Tree;
use super::vocabulary::{AddedTokens, Merges, Vocabulary};
use super::{json, pre_tokenizer};
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Strings};

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerFile {
    added_tokens: AddedTokens,
    normalizer: Tree,
    pre_tokenizer: Tree,
    post_processor: Tree,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Vocabulary,
    merges: Merges,
    byte_fallback: bool,
    ignore_merges: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// What we use of `tokenizer_config.json` or `special_tokens_map.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    bos_token: Option<TokenText>,
    eos_token: Option<TokenText>,
    unk_token: Option<TokenText>,
    pad_token: Option<TokenText>,
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    chat_template: Option<Templates>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a special token is neither a string nor an object with `content`")]
enum TokenText {
    Plain(String),
    Detailed { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is neither a string nor a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

/// What we use of `generation_config.json` or `config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Generation {
    bos_token_id: Option<i64>,
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    /// Some files write 50.0, or -1 for none.
    top_k: Option<f64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is neither an integer nor a list of integers")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

/// Adds the tokenizer of a model whose embedding table has `size` rows.
pub fn describe(folder: &Path, size: usize, metadata: &mut Metadata) -> Result<()> {
    let file: TokenizerFile = json::read(&folder.join("tokenizer.json"))?;
    let model = file.model;
    let mut affixes = model.continuing_subword_prefix.iter().chain(&model.end_of_word_suffix);
    if model.kind.is_some_and(|kind| kind != "BPE")
        || model.byte_fallback
        || affixes.any(|affix| !affix.is_empty())
    {
        fail!(
            Unsupported,
            "tokenizer.json is not byte-level BPE, the only kind that nibmul converts: \
             use a GGUF of this model"
        );
    }
    let pre =
        pre_tokenizer::identify(&file.pre_tokenizer.0, &file.normalizer.0, model.ignore_merges)?;
    model.vocab.check_merges(&model.merges)?;
    let (tokens, kinds) = model.vocab.in_order(&file.added_tokens.0, size)?;

    let mut config: TokenizerConfig = json::read_or_default(&folder.join("tokenizer_config.json"))?;
    let generation_path = folder.join("generation_config.json");
    let generation: Generation = json::read_or_default(&generation_path)?;
    describe_templates(folder, config.chat_template.take(), metadata)?;
    describe_sampling(&generation, metadata);
    describe_special_tokens(folder, config, generation, &file.post_processor.0, &tokens, metadata)?;

    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    metadata.set("tokenizer.ggml.merges", model.merges.0);
    Ok(())
}

fn describe_templates(
    folder: &Path,
    configured: Option<Templates>,
    metadata: &mut Metadata,
) -> Result<()> {
    const KEY: &str = "tokenizer.chat_template";
    let path = folder.join("chat_template.jinja");
    // As in transformers, the file wins.
    match if path.exists() { Some(Templates::One(json::read_text(&path)?)) } else { configured } {
        None => {}
        Some(Templates::One(template)) => drop(metadata.set(KEY, template.as_str())),
        Some(Templates::Named(templates)) => {
            for NamedTemplate { name, template } in templates {
                let key = if name == "default" { KEY.into() } else { format!("{KEY}.{name}") };
                metadata.set(key, template.as_str());
            }
        }
    }
    Ok(())
}

fn describe_sampling(generation: &Generation, metadata: &mut Metadata) {
    if generation.do_sample != Some(true) {
        return;
    }
    let &Generation { temperature, top_k, top_p, min_p, .. } = generation;
    for (name, value) in [("temp", temperature), ("top_p", top_p), ("min_p", min_p)] {
        if let Some(value) = value {
            metadata.set(format!("general.sampling.{name}"), value);
        }
    }
    if let Some(top_k) = top_k {
        metadata.set("general.sampling.top_k", top_k as u32);
    }
}

fn describe_special_tokens(
    folder: &Path,
    config: TokenizerConfig,
    generation: Generation,
    post_processor: &Value,
    tokens: &Strings,
    metadata: &mut Metadata,
) -> Result<()> {
    let map: TokenizerConfig = json::read_or_default(&folder.join("special_tokens_map.json"))?;
    let model: Generation = json::read(&folder.join("config.json"))?;
    let by_text = |text: Option<TokenText>| {
        let (TokenText::Plain(text) | TokenText::Detailed { content: text }) = text?;
        (0..tokens.len()).rfind(|&id| tokens.get(id) == text.as_bytes()).map(|id| id as u32)
    };
    // Some configurations say "none" with -1.
    let by_id = |id: i64| (0..tokens.len() as i64).contains(&id).then_some(id as u32);

    let (before, after) = frame(post_processor)?;
    let bos = by_text(before.clone().map(TokenText::Plain).or(config.bos_token).or(map.bos_token));
    let bos = bos.or(generation.bos_token_id.or(model.bos_token_id).and_then(by_id));
    let eos = by_text(after.clone().map(TokenText::Plain).or(config.eos_token).or(map.eos_token));
    let listed = match generation.eos_token_id.or(model.eos_token_id) {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Several(ids)) => ids,
    };
    let mut ends = Vec::from_iter(eos);
    for id in listed.into_iter().filter_map(by_id) {
        if !ends.contains(&id) {
            ends.push(id);
        }
        if ends.len() > 3 {
            fail!(Unsupported, "the model has over three end tokens, which a GGUF cannot list");
        }
    }
    for (name, id) in [
        ("bos", bos),
        // Generation stops at each of these three.
        ("eos", ends.first().copied()),
        ("eot", ends.get(1).copied()),
        ("eom", ends.get(2).copied()),
        ("unknown", by_text(config.unk_token.or(map.unk_token))),
        ("padding", by_text(config.pad_token.or(map.pad_token))),
    ] {
        if let Some(id) = id {
            metadata.set(format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
    let add_bos = before.is_some() || config.add_bos_token == Some(true);
    metadata.set("tokenizer.ggml.add_bos_token", add_bos);
    if after.is_some() || config.add_eos_token == Some(true) {
        metadata.set("tokenizer.ggml.add_eos_token", true);
    }
    Ok(())
}

/// The tokens that the post-processor puts before and after a text.
fn frame(post_processor: &Value) -> Result<(Option<String>, Option<String>)> {
    let special = |item: &Value| item["SpecialToken"]["id"].as_str().map(str::to_owned);
    let mut frame = (None, None);
    for step in pre_tokenizer::steps(post_processor, "processors") {
        let items = step["single"].as_array().into_iter().flatten();
        frame = match &items.map(special).collect::<Vec<_>>()[..] {
            [] if step["type"] == "ByteLevel" => continue,
            [None] => continue,
            [before @ Some(_), None] => (before.clone(), None),
            [None, after @ Some(_)] => (None, after.clone()),
            [before @ Some(_), None, after @ Some(_)] => (before.clone(), after.clone()),
            _ => fail!(Unsupported, "the post-processor in tokenizer.json has no equal in a GGUF"),
        };
    }
    Ok(frame)
}
