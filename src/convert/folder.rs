//! A safetensors folder as the source of a conversion: its files, and its tensors' new names.

use std::fs;
use std::path::Path;

use nibmul_kernels::Format;

use super::config::Config;
use super::safetensors::Tensors;
pub use super::safetensors::{INDEX, SINGLE, file_names as weight_files};
use super::source::{self, Order, Source, SourceFile, SourceTensor, Stored, Weights};
use super::{Limits, memory, tokenizer};
use crate::error::{Result, fail};
use crate::model::MAX_LAYERS;

/// Every file that a conversion reads, other than the weights. The first two are required.
pub const DESCRIPTION_FILES: [&str; 7] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    INDEX,
];

pub fn model_name(folder: &Path) -> String {
    let resolved = folder.canonicalize().unwrap_or_else(|_| folder.into());
    resolved.file_name().map_or("model".into(), |name| name.to_string_lossy().into())
}

/// Refuses a folder that is not a safetensors model, and says what it holds instead.
pub fn check_is_model(folder: &Path) -> Result<()> {
    let (name, has) = (folder.display(), |file: &str| folder.join(file).is_file());
    if !has(SINGLE) && !has(INDEX) {
        if has("adapter_config.json") {
            fail!(
                Unsupported,
                "{name} is a LoRA adapter, not a model: merge it into its base model first"
            );
        }
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        match paths.filter(|path| path.extension().is_some_and(|end| end == "gguf")).min() {
            Some(gguf) => {
                fail!(InvalidModel, "{name} is a folder: name a file, such as {}", gguf.display())
            }
            None => fail!(
                InvalidModel,
                "{name} is a folder with no {SINGLE} or {INDEX}: name a GGUF file or a \
                 safetensors model"
            ),
        }
    }
    match DESCRIPTION_FILES[..2].iter().find(|file| !has(file)) {
        Some(file) => fail!(InvalidModel, "{name} lacks {file}: get it where the weights are from"),
        None => Ok(()),
    }
}

/// Reads everything but the weights, so it also tells whether those are worth downloading.
pub fn describe(folder: &Path) -> Result<Config> {
    let mut config = Config::read(&folder.join("config.json"))?;
    tokenizer::describe(folder, config.vocabulary as usize, &mut config.metadata)?;
    Ok(config)
}

pub(super) fn open(folder: &Path, name: &str, limits: &Limits) -> Result<Source> {
    check_is_model(folder)?;
    let stats = DESCRIPTION_FILES.iter().filter_map(|file| folder.join(file).metadata().ok());
    let threads = memory::threads(limits, stats.map(|stat| stat.len()).sum())?;
    let mut config = describe(folder)?;
    config.metadata.set("general.name", name);
    let open = |name: String| {
        let path = folder.join(name);
        if !path.is_file() {
            fail!(InvalidModel, "a shard of the model is missing: download {}", path.display());
        }
        SourceFile::open(&path, limits)
    };
    let files = weight_files(folder)?.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let tensors = rename(&config, Some(Tensors::read(&files)?), &files, limits)?;
    Ok(Source { metadata: config.metadata, files, tensors, threads })
}

/// What [`open`] would give if the weights were as `config.json` says. It has no files to read.
pub(super) fn outline(folder: &Path, name: &str, limits: &Limits) -> Result<Source> {
    let mut config = describe(folder)?;
    config.metadata.set("general.name", name);
    // Without the weights, nothing else bounds the list of tensors.
    if config.layers > MAX_LAYERS as u64 {
        let layers = config.layers;
        fail!(
            InvalidModel,
            "config.json claims {layers} layers; at most {MAX_LAYERS} are supported"
        );
    }
    let tensors = rename(&config, None, &[], limits)?;
    Ok(Source { metadata: config.metadata, files: Vec::new(), tensors, threads: 0 })
}

/// Every tensor that the configuration calls for, as GGUF names and orders it.
fn rename(
    config: &Config,
    stored: Option<Tensors>,
    files: &[SourceFile],
    limits: &Limits,
) -> Result<Vec<SourceTensor>> {
    const HEAD: &str = "lm_head.weight";
    let mut model = Renamer { stored, renamed: Vec::new() };
    let (table, width) = ([config.vocabulary, config.width], config.width);
    let embeddings = model.take("model.embed_tokens.weight", &table)?;
    model.push("token_embd", &table, Weights::Stored(embeddings, Order::Same));
    model.add("model.norm", "output_norm", &[width], Order::Same)?;
    if !config.is_tied || model.names().any(|name| name == HEAD) {
        let head = model.take(HEAD, &table)?;
        // As in transformers, a head that differs is kept even if config.json ties it.
        let count = config.vocabulary * width;
        if !config.is_tied || !source::are_equal(files, [embeddings, head], count, limits)? {
            model.push("output", &table, Weights::Stored(head, Order::Same));
        }
    }
    if let Some(divisors) = &config.rope_divisors {
        model.push("rope_freqs", &[divisors.len() as u64], Weights::Computed(divisors.clone()));
    }
    (0..config.layers).try_for_each(|layer| model.add_layer(config, layer))?;

    let is_redundant = |name: &str| name.ends_with("emb.inv_freq");
    if let Some(name) = model.names().find(|name| !is_redundant(name)) {
        fail!(
            Unsupported,
            "the weights hold {name:?}, which has no place in the model that config.json \
             describes: use a GGUF of this model"
        );
    }
    Ok(model.renamed)
}

/// Shapes here are those of safetensors, with the row length last.
struct Renamer {
    /// `None` in an outline.
    stored: Option<Tensors>,
    renamed: Vec<SourceTensor>,
}

impl Renamer {
    fn take(&mut self, name: &str, shape: &[u64]) -> Result<Stored> {
        let nowhere = Stored { file: 0, offset: 0, format: Format::F32 };
        self.stored.as_mut().map_or(Ok(nowhere), |stored| stored.take(name, shape))
    }

    /// Of the stored tensors that were not taken.
    fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.iter().flat_map(Tensors::names)
    }

    fn push(&mut self, name: &str, shape: &[u64], weights: Weights) {
        let (name, shape) = (format!("{name}.weight"), shape.iter().rev().copied().collect());
        self.renamed.push(SourceTensor { name, shape, unquantized: Format::F32, weights });
    }

    fn add(&mut self, from: &str, to: &str, shape: &[u64], order: Order) -> Result<()> {
        let stored = self.take(&format!("{from}.weight"), shape)?;
        self.push(to, shape, Weights::Stored(stored, order));
        Ok(())
    }

    fn add_layer(&mut self, config: &Config, layer: u64) -> Result<()> {
        let &Config { width, hidden, head_size, .. } = config;
        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        let (same, rotary) =
            (Order::Same, Order::RotaryPairs { row_len: width, head_rows: head_size });
        let mut add = |from: &str, to: &str, shape: &[u64], order| {
            let (from, to) = (format!("model.layers.{layer}.{from}"), format!("blk.{layer}.{to}"));
            self.add(&from, &to, shape, order)
        };
        add("input_layernorm", "attn_norm", &[width], same)?;
        add("self_attn.q_proj", "attn_q", &[queries, width], rotary)?;
        add("self_attn.k_proj", "attn_k", &[keys, width], rotary)?;
        add("self_attn.v_proj", "attn_v", &[keys, width], same)?;
        add("self_attn.o_proj", "attn_output", &[width, queries], same)?;
        add("post_attention_layernorm", "ffn_norm", &[width], same)?;
        let Some(experts) = config.experts else {
            add("mlp.gate_proj", "ffn_gate", &[hidden, width], same)?;
            add("mlp.up_proj", "ffn_up", &[hidden, width], same)?;
            return add("mlp.down_proj", "ffn_down", &[width, hidden], same);
        };
        add("block_sparse_moe.router.layer", "ffn_gate_inp", &[experts, width], same)?;
        add("block_sparse_moe.output_linear", "ffn_down_exps", &[experts, width, hidden], same)?;
        // Each expert's gate is stored on top of its up matrix.
        let fused = format!("model.layers.{layer}.block_sparse_moe.input_linear.weight");
        let fused = self.take(&fused, &[experts, 2 * hidden, width])?;
        for (which, name) in [(0, "ffn_gate_exps"), (1, "ffn_up_exps")] {
            let weights = Weights::Stored(fused, Order::EveryOther { len: hidden * width, which });
            self.push(&format!("blk.{layer}.{name}"), &[experts, hidden, width], weights);
        }
        Ok(())
    }
}
