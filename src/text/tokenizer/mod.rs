//! The tokenizer that a GGUF file describes.
//!
//! Special tokens are cut out first. What lies between them is split into words, and each word's
//! smallest parts are merged, best pair first, into tokens.

mod byte_level;
mod expression;
mod fast_path;
mod keys;
mod merge;
mod merge_list;
#[cfg(feature = "convert")]
mod recognize;
mod roles;
mod sentencepiece;
mod special;
mod split;
mod table;
#[cfg(test)]
mod tests;
mod vocabulary;

use self::byte_level::ByteLevel;
use self::merge::Merger;
use self::merge_list::MergeList;
pub use self::roles::Fim;
use self::roles::{Roles, Spellings};
use self::sentencepiece::SentencePiece;
use self::special::SpecialTokens;
use self::split::Splitter;
use self::table::PreTokenizer;
use self::vocabulary::Vocabulary;
pub use self::vocabulary::{Kind, MAX_TOKENS};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

/// The special tokens of Phi-3 that leave the white space after them.
const KEEP_SPACES: [&[u8]; 3] = [b"<unk>", b"<s>", b"<|endoftext|>"];

#[derive(Debug)]
enum Model {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
}

/// Which of the special tokens that a text spells become those tokens.
#[derive(Clone, Copy)]
pub enum Specials<'a> {
    None,
    /// All but those that start at these offsets, which are in order.
    Except(&'a [usize]),
}

impl Specials<'_> {
    pub const ALL: Self = Self::Except(&[]);
}

/// What a text is cut into.
enum Part<'a> {
    Special(u32),
    /// `is_first` is whether it starts the text or follows a special token.
    Word {
        bytes: &'a [u8],
        is_first: bool,
    },
}

#[derive(Debug)]
pub struct Tokenizer {
    vocabulary: Vocabulary,
    special: SpecialTokens,
    model: Model,
    roles: Roles,
    adds_bos: bool,
    /// Whether white space after a special token is dropped.
    strips_spaces: bool,
    warnings: Vec<String>,
}

/// The model's pre-tokenizer. SentencePiece with scores has none.
fn pre_tokenizer(metadata: &Metadata) -> Result<Option<&'static PreTokenizer>> {
    match metadata.require("tokenizer.ggml.model")? {
        "gpt2" | table::GEMMA4 => PreTokenizer::of_model(metadata).map(Some),
        "llama" => Ok(None),
        other => fail!(
            Unsupported,
            "the tokenizer {other:?} (tokenizer.ggml.model) is not supported: only gpt2 \
             (byte-level BPE), llama (SentencePiece) and gemma4 are"
        ),
    }
}

impl Tokenizer {
    /// Takes the tokens, their types and their merges or scores out of `metadata`.
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let pre = pre_tokenizer(metadata)?;
        let is = |name| pre.is_some_and(|pre| pre.is(name));
        let mut warnings = keys::warnings(metadata);
        if is("default") && metadata.get::<&str>(table::KEY)?.is_none_or(str::is_empty) {
            warnings.push(format!(
                "the model's metadata lacks {}, so its text is split by llama.cpp's default \
                 rules, which can make answers worse: get a newer conversion of it",
                table::KEY
            ));
        }
        let spellings = Spellings::new(metadata, is(table::FLINT));
        let is_byte_level = pre.is_some_and(|pre| !pre.is_character_level);
        let unescape = if is_byte_level { byte_level::unescape } else { sentencepiece::unescape };
        let mut vocabulary = Vocabulary::new(metadata, unescape, &spellings)?;
        let model = match pre {
            Some(pre) if is_byte_level => {
                Model::ByteLevel(ByteLevel::new(metadata, &vocabulary, pre)?)
            }
            Some(pre) => {
                Model::SentencePiece(SentencePiece::from_merges(metadata, &vocabulary, pre)?)
            }
            None => Model::SentencePiece(SentencePiece::from_scores(metadata, &vocabulary)?),
        };
        // Some files with a list of merges have scores too, which nothing reads.
        metadata.remove(sentencepiece::SCORES);

        let defaults = match pre {
            Some(_) => [None, None],
            None => [vocabulary.id(b"<s>"), vocabulary.id(b"</s>")],
        };
        let roles = Roles::new(metadata, &vocabulary, &spellings, defaults, &mut warnings)?;
        roles::show_channels(&mut vocabulary);
        let declared = metadata.get("tokenizer.ggml.add_bos_token")?;
        // Gemma 4 needs its BOS, though early conversions say that it has none.
        let adds_bos = is(table::GEMMA4) || declared.unwrap_or(pre.is_none_or(|pre| pre.adds_bos));
        let special = SpecialTokens::new(&vocabulary);
        // A GGUF does not record Phi-3's `rstrip`, so llama.cpp goes by the model's name.
        let name = metadata.get::<&str>("general.name").ok().flatten().unwrap_or_default();
        let strips_spaces = ["phi-3", "phi3"].iter().any(|phi| {
            name.as_bytes().windows(phi.len()).any(|part| part.eq_ignore_ascii_case(phi.as_bytes()))
        });
        Ok(Self { vocabulary, special, model, roles, adds_bos, strips_spaces, warnings })
    }

    /// The most memory that [`Self::new`] and its result ever take beyond `metadata`'s own.
    pub fn peak_bytes(metadata: &Metadata) -> usize {
        const SMALL_TABLES: usize = 128 << 10;
        let tokens = vocabulary::array_len(metadata, vocabulary::TOKENS);
        let merges = vocabulary::array_len(metadata, merge_list::MERGES);
        // `new` reports a pre-tokenizer that is not known, before it allocates anything.
        let steps = pre_tokenizer(metadata).ok().flatten().map_or(&[][..], |pre| pre.steps);
        Vocabulary::table_bytes(tokens)
            + SpecialTokens::table_bytes(tokens)
            + MergeList::table_bytes(tokens, merges).max(SentencePiece::table_bytes(tokens))
            + Splitter::peak_bytes(steps)
            + SMALL_TABLES
    }

    /// What the user should know about the file's tokenizer. Each is one line, safe to print.
    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn vocabulary_len(&self) -> usize {
        self.vocabulary.len()
    }

    /// The tokens of `text`, with special tokens parsed and no BOS added.
    ///
    /// Besides the result, this takes at most 64 bytes for each byte of the longest word.
    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        self.encode_with(text, Specials::ALL)
    }

    /// The same, but only some `specials` are parsed.
    pub fn encode_with(&self, text: &[u8], specials: Specials<'_>) -> Result<Vec<u32>> {
        let (vocabulary, mut tokens, mut merger) =
            (&self.vocabulary, Vec::new(), Merger::default());
        self.cut(text, specials, |part| match (part, &self.model) {
            (Part::Special(id), _) => tokens.push(id),
            (Part::Word { bytes, .. }, Model::ByteLevel(model)) => {
                model.encode_word(vocabulary, bytes, &mut merger, &mut tokens);
            }
            (Part::Word { bytes, is_first }, Model::SentencePiece(model)) => {
                model.encode_word(vocabulary, bytes, is_first, &mut merger, &mut tokens);
            }
        })?;
        Ok(tokens)
    }

    /// The bytes of the longest word that [`Self::encode_with`] would merge. With some
    /// pre-tokenizers a word runs on past spaces.
    pub(crate) fn longest_word(&self, text: &[u8], specials: Specials<'_>) -> Result<usize> {
        let mut longest = 0;
        self.cut(text, specials, |part| {
            if let Part::Word { bytes, .. } = part {
                longest = longest.max(bytes.len());
            }
        })?;
        Ok(longest)
    }

    /// Passes on the special tokens and the words of `text`, in order.
    fn cut(&self, text: &[u8], specials: Specials<'_>, mut part: impl FnMut(Part)) -> Result<()> {
        if text.len() > merge::MAX_WORD_BYTES {
            fail!(InvalidInput, "the text is over {} GiB: split it", merge::MAX_WORD_BYTES >> 30);
        }
        let (mut rest, mut steps) = (text, special::steps_for(text));
        while !rest.is_empty() {
            let offset = text.len() - rest.len();
            let (plain, special, after) = match specials {
                Specials::None => (rest, None, &[][..]),
                Specials::Except(starts) => {
                    let may_start = |at| starts.binary_search(&(offset + at)).is_err();
                    self.special.split_once(&self.vocabulary, rest, may_start, &mut steps)?
                }
            };
            let mut is_first = true;
            let word = &mut |bytes: &[u8]| {
                part(Part::Word { bytes, is_first: std::mem::take(&mut is_first) });
            };
            match &self.model {
                Model::ByteLevel(model) => model.split(plain, word)?,
                Model::SentencePiece(model) => model.split(plain, word),
            }
            rest = after;
            if let Some(id) = special {
                part(Part::Special(id));
                if self.strips_spaces && !KEEP_SPACES.contains(&self.piece(id)) {
                    let spaces =
                        rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r'));
                    rest = &rest[spaces.count()..];
                }
            }
        }
        Ok(())
    }

    /// The offsets at which `text` spells a special token that `is_wanted`, or ends in a part of one.
    pub fn find_specials(
        &self,
        text: &str,
        mut is_wanted: impl FnMut(u32) -> bool,
    ) -> Result<Vec<usize>> {
        let (text, mut starts) = (text.as_bytes(), Vec::new());
        let mut steps = special::steps_for(text);
        for start in self.special.possible_starts(text) {
            let (whole, cut) =
                self.special.starting(&self.vocabulary, &text[start..], &mut steps)?;
            if whole.iter().chain(cut).any(|&id| is_wanted(id)) {
                starts.push(start);
            }
        }
        Ok(starts)
    }

    /// The text of `tokens`, with the special ones spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&id| self.piece(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The one token that stands for `text`.
    pub fn id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text.as_bytes())
    }

    /// The token that the model expects before a prompt, if any.
    pub fn bos_to_add(&self) -> Option<u32> {
        self.roles.bos.filter(|_| self.adds_bos)
    }

    /// The bytes that `id` stands for. An id past the vocabulary, which a padded output head can
    /// give, has none.
    pub fn piece(&self, id: u32) -> &[u8] {
        if (id as usize) < self.vocabulary.len() { self.vocabulary.piece(id) } else { &[] }
    }

    /// Whether `id` is markup or padding that users are not shown.
    pub fn is_control(&self, id: u32) -> bool {
        id as usize >= self.vocabulary.len()
            || matches!(self.vocabulary.kind(id), Kind::Control | Kind::Unknown | Kind::Unused)
    }

    /// The control tokens that are spelled within any of `texts`.
    pub fn controls_within(&self, texts: &[&str]) -> Vec<u32> {
        let is_within = |&id: &u32| {
            let piece = str::from_utf8(self.piece(id)).unwrap_or_default();
            !piece.is_empty()
                && texts.iter().any(|text| text.contains(piece))
                && self.id(piece) == Some(id)
        };
        self.vocabulary.ids_where(|kind| kind == Kind::Control).filter(is_within).collect()
    }

    /// Whether `id` ends the model's turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.roles.ends.contains(&id)
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.roles.ends
    }

    pub fn eos(&self) -> Option<u32> {
        self.roles.eos
    }

    /// `None` if the model was not trained to fill in the middle of a text.
    pub fn fim(&self) -> Option<Fim> {
        self.roles.fim
    }

    /// The spellings of BOS and EOS, which chat templates use.
    pub fn bos_and_eos_text(&self) -> [String; 2] {
        [self.roles.bos, self.roles.eos].map(|id| self.decode(id.as_slice()))
    }
}
