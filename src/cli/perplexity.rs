//! `perplexity`, by llama-perplexity's method: the text is cut into chunks of the context's length,
//! and the second half of each is scored, so that every scored token has some context.

use std::path::PathBuf;

use clap::Args;
use nibmul_kernels::exp;

use super::input;
use super::load::{self, Load, count};
use super::output::{note, print, print_json};
use crate::error::{Result, fail};
use crate::generate::{Engine, ModelSpec, Options, Vocabulary};
use crate::text::Specials;

/// llama-perplexity's default, so that the two can be compared.
const DEFAULT_CONTEXT: usize = 512;

#[derive(Args)]
#[command(mut_arg("ctx", |ctx| ctx.help("The tokens in a chunk [default: 512]")))]
pub struct Perplexity {
    #[command(flatten)]
    load: Load,
    /// At least one chunk of text
    text_file: PathBuf,
    /// Stop after this many chunks
    #[arg(long, value_name = "N", value_parser = count(u32::MAX.into()))]
    chunks: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Perplexity {
    pub fn execute(self) -> Result<()> {
        let mut options = self.load.options()?;
        let text = input::read_passage(Some(&self.text_file), options.memory)?;
        let asked = options.context;
        let chunk = |spec: &ModelSpec| asked.unwrap_or(DEFAULT_CONTEXT.min(spec.model.context));
        let path = self.load.resolve(|spec| {
            load::check_fits(spec, &Options { context: Some(chunk(spec)), ..options.clone() })
        })?;
        let mut spec = ModelSpec::open(&path)?;
        let context = *options.context.insert(chunk(&spec));
        load::prepare_for_text(&mut spec, &options)?;
        let mut tokens = passage_tokens(&spec.vocabulary, &text)?;
        drop(text);
        if context < 3 {
            fail!(InvalidInput, "a chunk of {context} tokens leaves none to score: raise --ctx");
        }
        if tokens.len() < context {
            let (file, len) = (self.text_file.display(), tokens.len());
            fail!(
                InvalidInput,
                "{file} has {len} tokens, but a chunk needs {context}: add text or lower --ctx"
            );
        }

        // The plan allows for one context of tokens.
        options.reserved = size_of_val(&tokens[context..]) as u64;
        let plan = load::plan(&spec, &options, None)?;
        let start = spec.vocabulary.tokenizer.bos_to_add();
        let mut engine = Engine::load(spec, plan)?;
        let chunks = (tokens.len() / context).min(self.chunks.unwrap_or(usize::MAX));
        let (mut surprise, mut scored) = (0.0, 0usize);
        for (index, chunk) in tokens.chunks_exact_mut(context).take(chunks).enumerate() {
            chunk[0] = start.unwrap_or(chunk[0]);
            let mut targets = chunk[context / 2 + 1..].iter();
            engine.score(&chunk[..context - 1], context / 2, |logits| {
                surprise += targets.next().map_or(0.0, |&target| surprise_at(logits, target));
                scored += 1;
                Ok(())
            })?;
            note(&format!("[{}/{chunks}] {:.4}", index + 1, libm::exp(surprise / scored as f64)));
        }
        let perplexity = libm::exp(surprise / scored as f64);
        if self.json {
            print_json(&serde_json::json!({"perplexity": perplexity, "tokens": scored}))
        } else {
            print(format!("perplexity {perplexity:.4} over {scored} tokens\n"))
        }
    }
}

/// As in llama-perplexity, a control token that the text spells is scored as text.
fn passage_tokens(vocabulary: &Vocabulary, text: &str) -> Result<Vec<u32>> {
    let tokenizer = &vocabulary.tokenizer;
    let controls = tokenizer.find_specials(text, |id| tokenizer.is_control(id))?;
    let mut tokens = Vec::new();
    vocabulary.append(&mut tokens, text, Specials::Except(&controls))?;
    Ok(tokens)
}

/// Minus the logarithm of the target's probability.
fn surprise_at(logits: &[f32], target: u32) -> f64 {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from(exp(logit - max))).sum();
    libm::log(sum) - f64::from(logits[target as usize] - max)
}
