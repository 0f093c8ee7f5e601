//! Splitting text into the words that merges stay within, by the steps of a pre-tokenizer.

use super::expression::Expression;
use super::fast_path::Pattern;
use super::table::Step;

type Word<'a> = &'a mut dyn FnMut(&str);

#[derive(Debug)]
enum Pass {
    FastPath(Pattern),
    Expression(Box<Expression>),
    Rule(fn(&str, Word)),
}

#[derive(Debug)]
pub struct Splitter(Vec<Pass>);

impl Splitter {
    pub fn new(steps: &[Step]) -> Self {
        let (steps, pattern) = Pattern::split_off(steps);
        let pass = |step: &Step| match (Pattern::of_step(step), *step) {
            (Some(pattern), _) => Pass::FastPath(pattern),
            (_, Step::Expression(source)) => Pass::Expression(Box::new(Expression::new(source))),
            (_, Step::Thousands) => Pass::Rule(thousands),
            (_, Step::ThousandsInAscii) => Pass::Rule(thousands_in_ascii),
            (_, Step::PowersOfTwo) => Pass::Rule(powers_of_two),
            (_, Step::TrailingSpaces) => Pass::Rule(trailing_spaces),
        };
        Self(steps.iter().map(pass).chain(pattern.map(Pass::FastPath)).collect())
    }

    /// The most that [`Self::new`] and its result ever take.
    pub fn peak_bytes(steps: &[Step]) -> usize {
        let is_compiled =
            |step: &&Step| matches!(step, Step::Expression(_)) && Pattern::of_step(step).is_none();
        match Pattern::split_off(steps).0.iter().filter(is_compiled).count() {
            0 => 0,
            count => Expression::COMPILER_BYTES + count * Expression::BYTES,
        }
    }

    /// Passes on each word of `text`, in order. None is empty.
    pub fn split(&self, text: &str, word: Word) {
        split(&self.0, text, word);
    }
}

fn split(passes: &[Pass], text: &str, word: Word) {
    if text.is_empty() {
        return;
    }
    let Some((pass, later)) = passes.split_first() else { return word(text) };
    let next = &mut |part: &str| split(later, part, word);
    match pass {
        Pass::FastPath(pattern) => pattern.words(text).for_each(next),
        Pass::Expression(expression) => expression.split(text, next),
        Pass::Rule(rule) => rule(text, next),
    }
}

fn thousands(mut text: &str, word: Word) {
    while let Some(start) = text.find(char::is_numeric) {
        let digits = || text[start..].char_indices().take_while(|(_, c)| c.is_numeric());
        let mut cut = 0;
        for ((place, digit), digits_after) in digits().zip((0..digits().count()).rev()) {
            if digits_after % 3 == 0 {
                let end = start + place + digit.len_utf8();
                word(&text[cut..end]);
                cut = end;
            }
        }
        text = &text[cut..];
    }
    word(text);
}

fn thousands_in_ascii(text: &str, word: Word) {
    let (mut cut, mut end) = (0, 0);
    for run in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        end += run.len();
        for groups_left in (1..=run.len() / 3).rev() {
            let start = end - 3 * groups_left;
            word(&text[cut..start]);
            cut = start;
        }
    }
    word(&text[cut..]);
}

fn powers_of_two(mut text: &str, word: Word) {
    const LONGEST: usize = 512;
    if text.contains(|c: char| !c.is_whitespace() || c == '\r' || c == '\n') {
        return word(text);
    }
    while !text.is_empty() {
        let count = 1 << text.chars().take(LONGEST).count().ilog2();
        let (spaces, rest) = text.split_at(text.chars().take(count).map(char::len_utf8).sum());
        word(spaces);
        text = rest;
    }
}

fn trailing_spaces(text: &str, word: Word) {
    let (before, spaces) = text.split_at(text.trim_end().len());
    word(before);
    word(spaces);
}
