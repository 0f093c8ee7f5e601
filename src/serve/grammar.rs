//! Holding an answer to a grammar, with llguidance, in bounded memory.

use std::io::ErrorKind::OutOfMemory;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{
    ApproximateTokEnv, InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie,
};
use llguidance::{ParserFactory, TokenParser};

use super::lark::Source;
use super::memory::{Lease, Pool};
use crate::error::{Error, Result};
use crate::generate::{Constraint, Vocabulary};

/// What every budget has for each slot's grammar. One that outgrows it leases the rest.
pub const RUNNING_BYTES: usize = 8 << 20;
/// What compiling one grammar, or one step of it, may take for a moment at a scale of 1.
pub const PASSING_BYTES: usize = 12 << 20;
/// At this scale, every limit is llguidance's usual one.
pub const LARGEST_SCALE: usize = 50;
/// llguidance's trie cannot hold a longer token.
const LONGEST_TOKEN: usize = 1000;

fn limits(scale: Option<usize>) -> ParserLimits {
    let usual = ParserLimits { verbose_errors: false, ..ParserLimits::default() };
    let scale = scale.unwrap_or(LARGEST_SCALE).max(1);
    ParserLimits {
        initial_lexer_fuel: usual.initial_lexer_fuel.min(100_000 * scale as u64),
        max_lexer_states: usual.max_lexer_states.min(10_000 * scale),
        max_grammar_size: usual.max_grammar_size.min(10_000 * scale),
        ..usual
    }
}

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// See [`Limits::grammar_scale`](super::memory::Limits::grammar_scale).
    scale: Option<usize>,
    memory: Pool,
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>, scale: Option<usize>, memory: Pool) -> Self {
        let grammars = Self { vocabulary, scale, memory, factory: OnceLock::new() };
        if scale.is_some() {
            // Building takes memory that is free only now. An error waits for whom it concerns.
            let _ = grammars.factory();
        }
        grammars
    }

    fn factory(&self) -> Result<&ParserFactory> {
        let build = || {
            let tokenizer = &self.vocabulary.tokenizer;
            let ends = tokenizer.end_tokens();
            let &end = ends.first().ok_or("the model has no token that ends an answer")?;
            let words: Vec<_> = spellings(&self.vocabulary).map(<[u8]>::to_vec).collect();
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words);
            drop(words);
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
            // No slices: each is another trie.
            let factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &[]);
            let mut factory = factory.map_err(|error| error.to_string())?;
            *factory.quiet().limits_mut() = limits(self.scale);
            Ok(factory)
        };
        self.factory.get_or_init(build).as_ref().map_err(cannot_enforce)
    }

    pub fn compile(
        &self,
        Source { lark, rules_bytes, begun }: Source,
    ) -> Result<Box<dyn Constraint>> {
        let factory = self.factory()?;
        let mut lease = self.scale.map(|_| self.memory.empty_lease());
        make_room(&mut lease, rules_bytes)?;
        let mut parser = guarded(|| factory.create_parser(TopLevelGrammar::from_lark(lark)))?;
        // A warning means that part of the schema would be ignored.
        if let Some(warning) = parser.grammar_warnings().first() {
            return Err(cannot_enforce(warning));
        }
        parser.start_without_prompt();
        let begun = parser.token_env.tok_trie().greedy_tokenize(begun.as_bytes());
        let mut grammar = Grammar { parser, lease, rules_bytes, history_bytes: 0, allowed: None };
        for token in begun {
            let misfit = |_| cannot_enforce("the prefilled answer does not fit it");
            grammar.accept(token).map_err(misfit)?;
            grammar.make_room()?;
        }
        // The first step builds much of the lexer, and so belongs to compiling.
        grammar.allowed = Some(grammar.next_tokens()?);
        Ok(Box::new(grammar))
    }
}

/// Leases what a grammar of so many `bytes` needs beyond its slot's share.
fn make_room(lease: &mut Option<Lease>, bytes: usize) -> Result<()> {
    let (Some(lease), more) = (lease, bytes.saturating_sub(RUNNING_BYTES)) else { return Ok(()) };
    // The request's own prompt and reply are in the same pool.
    if !lease.could_hold(2 * more) {
        return Err(cannot_enforce("it needs more memory than this --memory leaves a grammar"));
    }
    let busy = |_| Error::Io { action: "grow a grammar".into(), cause: OutOfMemory.into() };
    lease.grow_to(more).map_err(busy)
}

/// llguidance reports some failures by panicking.
fn guarded<T, E: ToString>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome.map_err(|_| cannot_enforce("llguidance failed"))?.map_err(cannot_enforce)
}

fn cannot_enforce(cause: impl ToString) -> Error {
    // Further lines quote the grammar that we wrote, which the client has never seen.
    let cause = cause.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    Error::InvalidInput(format!("cannot enforce the schema: {cause}"))
}

/// Each token as a grammar sees it. One with no bytes is never allowed.
fn spellings(vocabulary: &Vocabulary) -> impl Iterator<Item = &[u8]> {
    let tokenizer = &vocabulary.tokenizer;
    (0..tokenizer.vocabulary_len() as u32).map(|id| match tokenizer.piece(id) {
        _ if tokenizer.is_end(id) => b"\xff<end>",
        piece if vocabulary.markup.contains(&id) => piece,
        piece if tokenizer.is_control(id) || piece.len() > LONGEST_TOKEN => &[],
        // llguidance marks its special tokens so. The byte is never valid UTF-8.
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => &[],
        piece => piece,
    })
}

/// What the trie of all tokens takes, and what building it takes besides.
pub fn trie_bytes(vocabulary: &Vocabulary) -> (usize, usize) {
    let mut words: Vec<_> = spellings(vocabulary).collect();
    words.sort_unstable();
    let shared = |pair: &[&[u8]]| pair[0].iter().zip(pair[1]).take_while(|(a, b)| a == b).count();
    let bytes: usize = words.iter().map(|word| word.len()).sum();
    let nodes = bytes - words.windows(2).map(shared).sum::<usize>();
    let trie = 12 * words.len() + bytes + 8 * nodes;
    (trie, trie + 72 * words.len() + bytes + 40 * nodes)
}

struct Grammar {
    parser: TokenParser,
    /// `None` without a budget.
    lease: Option<Lease>,
    rules_bytes: usize,
    history_bytes: usize,
    /// The tokens that can come next, if they are known already.
    allowed: Option<SimpleVob>,
}

impl Grammar {
    /// The lexer's tables and the parser's history both grow with the answer, and by doubling.
    fn make_room(&mut self) -> Result<()> {
        let grown = self.parser.parser.lexer_stats().num_bytes + self.history_bytes;
        make_room(&mut self.lease, self.rules_bytes + 2 * grown)
    }

    fn next_tokens(&mut self) -> Result<SimpleVob> {
        let allowed = match self.parser.stopped() {
            true => self.parser.token_env.tok_trie().eos_token_set(),
            false => guarded(|| self.parser.compute_mask())?,
        };
        self.make_room().map(|()| allowed)
    }
}

impl Constraint for Grammar {
    fn forbid(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.allowed.take().map_or_else(|| self.next_tokens(), Ok)?;
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        let history_bytes = |parser: &TokenParser| {
            let stats = parser.parser_stats();
            16 * stats.all_items + 128 * stats.rows + 32 * stats.definitive_bytes
        };
        let before = history_bytes(&self.parser);
        guarded(|| self.parser.consume_token(token).and_then(|_| self.parser.check_stop()))?;
        self.history_bytes += history_bytes(&self.parser) - before;
        Ok(())
    }
}
