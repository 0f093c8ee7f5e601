//! The server's JSON grammar, for the one answer of `nibmul run`.

use std::sync::Arc;

use serde_json::Value;

use super::grammar::{self, Grammars, LARGEST_SCALE, PASSING_BYTES, RUNNING_BYTES};
use super::lark::Source;
use super::memory::Pool;
use super::shape::{Reasoning, Shape};
use crate::error::{Error, Result};
use crate::generate::{ChatPrompt, Constraint, ModelSpec, Options, Plan, Vocabulary};

/// llguidance's code, and the stack that it uses.
const PROGRAM_BYTES: usize = 4 << 20;

/// A schema that has its share of the budget, and is not compiled yet.
pub struct LoneSchema {
    source: Source,
    /// See [`Limits::grammar_scale`](super::memory::Limits::grammar_scale).
    scale: Option<usize>,
    /// What the grammar may grow by.
    growth_bytes: usize,
}

impl LoneSchema {
    /// `options`, with the least that a grammar needs of the memory.
    pub fn add_share(spec: &ModelSpec, options: &Options) -> Options {
        let (trie, building_it) = grammar::trie_bytes(&spec.vocabulary);
        let least = PROGRAM_BYTES + trie + building_it.max(PASSING_BYTES + RUNNING_BYTES);
        Options { reserved: options.reserved + least as u64, ..options.clone() }
    }

    /// Adds to that a share of the memory to spare. A raw prompt has no `chat`.
    pub fn new(
        schema: &Value,
        spec: &ModelSpec,
        chat: Option<&ChatPrompt>,
        options: &mut Options,
        prompt_len: usize,
    ) -> Result<Self> {
        let plan = Plan::new(spec, options, Some(prompt_len))?;
        let spare = (plan.share_of_spare() as usize).min(2 * LARGEST_SCALE * PASSING_BYTES);
        options.reserved += spare as u64;
        let scale = plan.budget.map(|_| 1 + spare / 2 / PASSING_BYTES);
        let format = spec.vocabulary.format;
        let shape = Shape {
            format: chat.map(|_| format.reasoning),
            reasoning: chat.map_or(Reasoning::None, |prompt| Reasoning::after(prompt, format)),
            schema: Some(schema),
            ..Shape::default()
        };
        let source =
            shape.grammar(scale).map_err(|failure| Error::InvalidInput(failure.message))?;
        Ok(Self { source: source.expect("a schema has a grammar"), scale, growth_bytes: spare / 2 })
    }

    pub fn compile(self, vocabulary: Arc<Vocabulary>) -> Result<Box<dyn Constraint>> {
        let pool = Pool::new(self.growth_bytes, "the memory for the grammar is full");
        Grammars::new(vocabulary, self.scale, pool).compile(self.source)
    }
}
