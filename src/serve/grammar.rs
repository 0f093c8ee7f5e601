//! Holding an answer to a grammar, with llguidance, in bounded memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser};

use crate::error::{Error, Result};
use crate::generate::{Constraint, Vocabulary};

/// Under a budget, what each slot's grammar may grow to. Half is for its rules.
pub const RUNNING_BYTES: usize = 8 << 20;
/// What compiling one grammar, or one step of it, may take for a moment within the limits below.
pub const PASSING_BYTES: usize = 12 << 20;
/// llguidance's trie cannot hold a longer token.
const LONGEST_TOKEN: usize = 1000;

fn limits(frugal: bool) -> ParserLimits {
    let usual = ParserLimits { verbose_errors: false, ..ParserLimits::default() };
    if !frugal {
        return usual;
    }
    ParserLimits {
        initial_lexer_fuel: 100_000,
        max_lexer_states: 10_000,
        max_grammar_size: 10_000,
        ..usual
    }
}

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    frugal: bool,
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>, frugal: bool) -> Self {
        let grammars = Self { vocabulary, frugal, factory: OnceLock::new() };
        if frugal {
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
            *factory.quiet().limits_mut() = limits(self.frugal);
            Ok(factory)
        };
        self.factory.get_or_init(build).as_ref().map_err(cannot_enforce)
    }

    pub fn compile(&self, lark: String) -> Result<Box<dyn Constraint>> {
        let factory = self.factory()?;
        let mut parser = guarded(|| factory.create_parser(TopLevelGrammar::from_lark(lark)))?;
        // A warning means that part of the schema would be ignored.
        if let Some(warning) = parser.grammar_warnings().first() {
            return Err(cannot_enforce(warning));
        }
        parser.start_without_prompt();
        let room = if self.frugal { RUNNING_BYTES / 2 } else { usize::MAX };
        Ok(Box::new(Grammar { parser, room, history_bytes: 0 }))
    }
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
    /// For the lexer's tables and the parser's history, which both grow with the answer.
    room: usize,
    history_bytes: usize,
}

impl Constraint for Grammar {
    fn forbid(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = match self.parser.stopped() {
            true => self.parser.token_env.tok_trie().eos_token_set(),
            false => guarded(|| self.parser.compute_mask())?,
        };
        // Tables grow by doubling.
        if 2 * (self.parser.parser.lexer_stats().num_bytes + self.history_bytes) > self.room {
            return Err(cannot_enforce("it needs more memory than a budget allows a grammar"));
        }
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
