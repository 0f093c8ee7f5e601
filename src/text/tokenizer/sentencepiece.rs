//! SentencePiece BPE: words start as characters, and a character with no token falls back to its
//! bytes. The order of the merges comes from the tokens' scores, or in Gemma 4 from a list.

use super::merge::Merger;
use super::merge_list::MergeList;
use super::table::{GEMMA4, PreTokenizer};
use super::vocabulary::{self, Kind, Vocabulary};
use crate::error::Result;
use crate::gguf::Metadata;

pub const SCORES: &str = "tokenizer.ggml.scores";

/// How the vocabulary spells a space: U+2581.
const SPACE_MARK: &[u8] = "▁".as_bytes();

#[derive(Debug)]
enum Order {
    /// By token, its rank. A higher score is a lower rank.
    Scores(Vec<u32>),
    /// No listed merge joins a line break to anything else.
    Listed(MergeList),
}

#[derive(Debug)]
pub struct SentencePiece {
    order: Order,
    /// By byte: its fallback, or else the unknown token.
    byte_tokens: Vec<Option<u32>>,
    /// By byte: whether a token has a space after it. At any other space a word can end, since no
    /// merge crosses there.
    joins_space: Vec<bool>,
    adds_space: bool,
    /// A run of line breaks that is a token is taken whole.
    takes_breaks_whole: bool,
}

impl SentencePiece {
    pub fn from_scores(metadata: &mut Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let mut ranks = vec![0; vocabulary.len()];
        vocabulary::take_per_token(metadata, SCORES, &mut ranks, |x| x.float().map(rank_of))?;
        let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { adds_space, ..Self::new(vocabulary, Order::Scores(ranks)) })
    }

    pub fn from_merges(
        metadata: &mut Metadata,
        vocabulary: &Vocabulary,
        pre: &PreTokenizer,
    ) -> Result<Self> {
        let order = Order::Listed(MergeList::new(metadata, vocabulary, unescape)?);
        Ok(Self { takes_breaks_whole: pre.is(GEMMA4), ..Self::new(vocabulary, order) })
    }

    fn new(vocabulary: &Vocabulary, order: Order) -> Self {
        let unknown = vocabulary.ids_where(|kind| kind == Kind::Unknown).next();
        let mut byte_tokens = vec![unknown; 256];
        for id in vocabulary.ids_where(|kind| kind == Kind::Byte) {
            if let &[byte] = vocabulary.piece(id) {
                byte_tokens[usize::from(byte)] = Some(id);
            }
        }
        let mut joins_space = vec![false; 256];
        for id in vocabulary.ids_where(|kind| kind == Kind::Normal) {
            for pair in vocabulary.piece(id).windows(2).filter(|pair| pair[1] == b' ') {
                joins_space[usize::from(pair[0])] = true;
            }
        }
        // In the text, a space may also be written as its mark.
        for space in [b' ', SPACE_MARK[2]] {
            joins_space[usize::from(space)] = true;
        }
        Self { order, byte_tokens, joins_space, adds_space: false, takes_breaks_whole: false }
    }

    pub fn table_bytes(tokens: usize) -> usize {
        tokens * size_of::<u32>()
    }

    /// Passes on each word of `text`.
    pub fn split(&self, text: &[u8], word: &mut dyn FnMut(&[u8])) {
        let splits_lines = matches!(self.order, Order::Listed(_));
        let same_word = |&left: &u8, &right: &u8| {
            let changes_line = splits_lines && (left == b'\n') != (right == b'\n');
            !changes_line && (right != b' ' || self.joins_space[usize::from(left)])
        };
        text.chunk_by(same_word).for_each(word);
    }

    /// `is_first` is whether the word starts the text or follows a special token.
    pub fn encode_word(
        &self,
        vocabulary: &Vocabulary,
        word: &[u8],
        is_first: bool,
        merger: &mut Merger,
        tokens: &mut Vec<u32>,
    ) {
        if self.takes_breaks_whole
            && word.starts_with(b"\n")
            && let Some(id) = vocabulary.id(word)
        {
            return tokens.push(id);
        }
        let space = (is_first && self.adds_space).then_some(&b" "[..]);
        let rank = |pair: &[u8], left_len| match (&self.order, vocabulary.text_id(pair)?) {
            (Order::Scores(ranks), id) => Some(ranks[id as usize]),
            (Order::Listed(merges), id) => merges.rank(id, left_len),
        };
        for part in merger.merge(space.into_iter().chain(characters(word)), rank) {
            match vocabulary.id(part) {
                Some(id) => tokens.push(id),
                None => tokens.extend(part.iter().filter_map(|&byte| self.fallback(byte))),
            }
        }
    }

    fn fallback(&self, byte: u8) -> Option<u32> {
        self.byte_tokens[usize::from(byte)]
    }
}

/// Each character's bytes. The model cannot tell a written space mark from a space.
fn characters(word: &[u8]) -> impl Iterator<Item = &[u8]> {
    let characters = word.utf8_chunks().flat_map(|chunk| {
        let valid = chunk.valid().split_inclusive(|_| true).map(str::as_bytes);
        valid.chain(chunk.invalid().chunks(1))
    });
    characters.map(|character| if character == SPACE_MARK { b" " } else { character })
}

/// An integer that falls as `score` rises.
fn rank_of(score: f32) -> u32 {
    // Adding zero makes -0 equal to 0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { i32::MAX as u32 - bits }
}

/// Turns space marks into spaces, and a fallback such as `<0x0A>` into its byte.
pub fn unescape(kind: Kind, spelling: &mut [u8]) -> usize {
    if kind.is_special() {
        return spelling.len();
    }
    if kind == Kind::Byte
        && let Some(byte) = fallback_byte(spelling)
    {
        spelling[0] = byte;
        return 1;
    }
    let (mut read, mut written) = (0, 0);
    while read < spelling.len() {
        let is_mark = spelling[read..].starts_with(SPACE_MARK);
        let (byte, width) = if is_mark { (b' ', SPACE_MARK.len()) } else { (spelling[read], 1) };
        spelling[written] = byte;
        (read, written) = (read + width, written + 1);
    }
    written
}

fn fallback_byte(spelling: &[u8]) -> Option<u8> {
    let digits = str::from_utf8(spelling).ok()?.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
