//! The commonest pre-tokenizers' expressions, written out so that they need no memory.

use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

use super::table::{DIGIT, GPT2, LLAMA3, QWEN2, QWEN35, Step};

/// Each is named after its expression in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Gpt2,
    /// `DIGIT` and then `GPT2`.
    StarCoder,
    Qwen2,
    Qwen35,
    Llama3,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Letter,
    Number,
    Space,
    Other,
}

const LINE_BREAKS: [char; 2] = ['\r', '\n'];

impl Pattern {
    /// The pattern that does the work of `step`.
    pub fn of_step(step: &Step) -> Option<Self> {
        match *step {
            GPT2 => Some(Self::Gpt2),
            QWEN2 => Some(Self::Qwen2),
            QWEN35 => Some(Self::Qwen35),
            LLAMA3 => Some(Self::Llama3),
            _ => None,
        }
    }

    /// Takes the last two of `steps` away, if one pattern does the work of both.
    pub fn split_off<'a>(steps: &'a [Step<'a>]) -> (&'a [Step<'a>], Option<Self>) {
        match steps {
            [earlier @ .., DIGIT, GPT2] => (earlier, Some(Self::StarCoder)),
            _ => (steps, None),
        }
    }

    pub fn words(self, mut text: &str) -> impl Iterator<Item = &str> {
        std::iter::from_fn(move || {
            let first = text.chars().next()?;
            let len = match self {
                Self::Gpt2 | Self::StarCoder => self.gpt2_word(first, text),
                Self::Qwen2 | Self::Qwen35 | Self::Llama3 => self.qwen_word(first, text),
            };
            let (word, rest) = text.split_at(len);
            text = rest;
            Some(word)
        })
    }

    /// The length of the word that `text`, whose first character is `first`, starts with.
    fn gpt2_word(self, first: char, text: &str) -> usize {
        if let Some(len) = contraction(text, |letter| letter) {
            return len;
        }
        let isolated = |class| self == Self::StarCoder && class == Class::Number;
        match (self.class(first), self.first_class(&text[first.len_utf8()..])) {
            (class, _) if isolated(class) => first.len_utf8(),
            (_, Some(next)) if first == ' ' && next != Class::Space && !isolated(next) => {
                self.run_end(text, 1, next)
            }
            (Class::Space, _) => {
                let (spaces, rest) = text.split_at(self.run_end(text, 0, Class::Space));
                // An isolated digit ends the text as far as the pattern can see.
                spaces_len(spaces, self.first_class(rest).is_some_and(|next| !isolated(next)))
            }
            (class, _) => self.run_end(text, 0, class),
        }
    }

    fn qwen_word(self, first: char, text: &str) -> usize {
        // Unicode folds the long s to s.
        let fold = |letter: char| if letter == 'ſ' { 's' } else { letter.to_ascii_lowercase() };
        if let Some(len) = contraction(text, fold) {
            return len;
        }
        let after_first = first.len_utf8();
        match (self.class(first), self.first_class(&text[after_first..])) {
            (Class::Number, _) => {
                let digits = text.chars().take(if self == Self::Llama3 { 3 } else { 1 });
                digits.take_while(|&c| self.class(c) == Class::Number).map(char::len_utf8).sum()
            }
            (Class::Letter, _) | (_, Some(Class::Letter)) if !LINE_BREAKS.contains(&first) => {
                self.run_end(text, after_first, Class::Letter)
            }
            (class, next)
                if class == Class::Other || (first, next) == (' ', Some(Class::Other)) =>
            {
                let rest = &text[self.run_end(text, after_first, Class::Other)..];
                text.len() - rest.trim_start_matches(LINE_BREAKS).len()
            }
            _ => {
                let (spaces, rest) = text.split_at(self.run_end(text, 0, Class::Space));
                match spaces.rfind(LINE_BREAKS) {
                    Some(last_break) => last_break + 1,
                    None => spaces_len(spaces, !rest.is_empty()),
                }
            }
        }
    }

    /// Where the characters of `class` that begin at `start` end.
    fn run_end(self, text: &str, start: usize, class: Class) -> usize {
        text[start..].find(|c| self.class(c) != class).map_or(text.len(), |len| start + len)
    }

    fn first_class(self, text: &str) -> Option<Class> {
        text.chars().next().map(|character| self.class(character))
    }

    fn class(self, character: char) -> Class {
        match character {
            'a'..='z' | 'A'..='Z' => Class::Letter,
            '0'..='9' => Class::Number,
            _ if character.is_whitespace() => Class::Space,
            _ if character.is_ascii() => Class::Other,
            _ => match character.general_category_group() {
                GeneralCategoryGroup::Letter => Class::Letter,
                GeneralCategoryGroup::Mark if self == Self::Qwen35 => Class::Letter,
                GeneralCategoryGroup::Number => Class::Number,
                _ => Class::Other,
            },
        }
    }
}

/// The length of the English contraction that `text` starts with, after `fold`ing its letters.
fn contraction(text: &str, fold: impl Fn(char) -> char) -> Option<usize> {
    let mut letters = text.strip_prefix('\'')?.chars();
    let first = letters.next()?;
    match (fold(first), letters.next().map(&fold)) {
        ('s' | 't' | 'm' | 'd', _) => Some(1 + first.len_utf8()),
        ('r' | 'v', Some('e')) | ('l', Some('l')) => Some(3),
        _ => None,
    }
}

/// `\s+(?!\S)|\s+`: a run of spaces leaves its last one, unless it is the only one, to what follows.
fn spaces_len(spaces: &str, is_followed: bool) -> usize {
    match spaces.char_indices().next_back() {
        Some((last, _)) if is_followed && last > 0 => last,
        _ => spaces.len(),
    }
}
