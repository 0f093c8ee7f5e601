//! Running a pre-tokenizer's regular expression in linear time and fixed memory.
//!
//! A backtracking engine keeps a frame for each character of `\s+(?!\S)`, and gives up on a long
//! run of spaces. That look-ahead is the only one in the table, and a DFA can do without it: it
//! matches one character too many, which is then given back.

use std::sync::{Mutex, PoisonError};

use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::{Anchored, Input};

const LOOK_AHEAD: &str = r"(?!\S)";

/// The states that the lazy DFA keeps. A full cache is emptied and refilled.
const CACHE_BYTES: usize = 512 << 10;
/// The largest expression's NFA fits in this.
const NFA_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct Expression {
    dfa: DFA,
    /// By pattern of `dfa`: whether its last character only stands in for the look-ahead.
    overshoots: Vec<bool>,
    /// All threads share one cache, so that the memory does not depend on their number.
    cache: Mutex<Cache>,
}

impl Expression {
    /// The most that one holds. The vectors of a cache may have twice the room that they use.
    pub const BYTES: usize = NFA_BYTES + 2 * CACHE_BYTES;
    /// What compiling takes for a moment, with the compiler's code and its Unicode tables.
    pub const COMPILER_BYTES: usize = 2 << 20;

    /// `source` is from the table, where a look-ahead only ever ends a top-level alternative that
    /// is one repeated class. No expression there matches the empty text, or can fail after a long
    /// way at each of many places, which would take quadratic time.
    pub fn new(source: &str) -> Self {
        // Earlier patterns win, as earlier alternatives do.
        let (mut patterns, mut rest) = (Vec::new(), source);
        while let Some((before, after)) = rest.split_once(LOOK_AHEAD) {
            let (others, run) = before.rsplit_once('|').unwrap_or(("", before));
            patterns.push((others.to_owned(), false));
            patterns.push((format!(r"{run}\z"), false));
            patterns.push((format!(r"{run}\s"), true));
            rest = after.trim_start_matches('|');
        }
        patterns.push((rest.to_owned(), false));
        let (patterns, overshoots): (Vec<_>, _) =
            patterns.into_iter().filter(|(pattern, _)| !pattern.is_empty()).unzip();
        let dfa = DFA::builder()
            .configure(DFA::config().cache_capacity(CACHE_BYTES))
            .build_many(&patterns)
            .expect("a test compiles every expression in the table");
        Self { cache: Mutex::new(dfa.create_cache()), dfa, overshoots }
    }

    /// Passes on each match, and the text between matches.
    pub fn split(&self, text: &str, word: &mut dyn FnMut(&str)) {
        // A panic in `word` comes between searches, and leaves the cache whole.
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut passed, mut start) = (0, 0);
        while start < text.len() {
            // An unanchored search would need a reverse DFA too, which is many times larger.
            let Some(len) = self.match_len(&mut cache, &text[start..]) else {
                start = text.ceil_char_boundary(start + 1);
                continue;
            };
            if passed < start {
                word(&text[passed..start]);
            }
            word(&text[start..][..len]);
            start += len;
            passed = start;
        }
        if passed < text.len() {
            word(&text[passed..]);
        }
    }

    /// The length of the match that `text` starts with.
    fn match_len(&self, cache: &mut Cache, text: &str) -> Option<usize> {
        let input = Input::new(text).anchored(Anchored::Yes);
        let found =
            self.dfa.try_search_fwd(cache, &input).expect("the DFA has no reason to quit")?;
        Some(match self.overshoots[found.pattern().as_usize()] {
            true => text.floor_char_boundary(found.offset() - 1),
            false => found.offset(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::{Step, TABLE};
    use super::*;

    /// The words that `fancy-regex`, which backtracks and has look-ahead, finds.
    fn backtracked<'a>(regex: &fancy_regex::Regex, text: &'a str) -> Vec<&'a str> {
        let matches = regex.find_iter(text).map(Result::unwrap);
        let inner = matches.flat_map(|found| [found.start(), found.end()]);
        let mut cuts: Vec<_> = [0].into_iter().chain(inner).chain([text.len()]).collect();
        cuts.dedup();
        cuts.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
    }

    #[test]
    fn every_expression_matches_as_written_and_within_its_memory() {
        let mut seen = Vec::new();
        for step in TABLE.iter().flat_map(|entry| entry.steps) {
            let &Step::Expression(source) = step else { continue };
            if seen.contains(&source) {
                continue;
            }
            seen.push(source);
            let ours = Expression::new(source);
            let reference = fancy_regex::Regex::new(source).unwrap();
            for text in super::super::tests::awkward_texts() {
                let mut words = Vec::new();
                ours.split(&text, &mut |word| words.push(word.to_owned()));
                assert_eq!(words, backtracked(&reference, &text), "{source}");
            }
            let bytes = ours.dfa.get_nfa().memory_usage();
            assert!(bytes <= NFA_BYTES, "{bytes} bytes for {source}");
        }
    }
}
