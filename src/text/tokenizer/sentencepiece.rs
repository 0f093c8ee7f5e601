//! SentencePiece BPE: words start as characters, the pair that makes the best-scored token merges
//! first, and a character with no token falls back to its bytes.

use super::merge::Merger;
use super::vocabulary::{self, Kind, Vocabulary};
use crate::error::Result;
use crate::gguf::Metadata;

/// How the vocabulary spells a space: U+2581.
const SPACE_MARK: &[u8] = "▁".as_bytes();

#[derive(Debug)]
pub struct SentencePiece {
    /// By token. A higher score is a lower rank.
    ranks: Vec<u32>,
    /// By byte: its fallback, or else the unknown token.
    byte_tokens: Vec<Option<u32>>,
    adds_space: bool,
    /// No token joins a word to the space after it, so each word can be merged on its own.
    splits_at_spaces: bool,
}

impl SentencePiece {
    pub fn new(metadata: &mut Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let mut ranks = vec![0; vocabulary.len()];
        vocabulary::take_per_token(metadata, "tokenizer.ggml.scores", &mut ranks, |score| {
            score.float().map(rank_of)
        })?;
        let unknown = vocabulary.ids_where(|kind| kind == Kind::Unknown).next();
        let mut byte_tokens = vec![unknown; 256];
        for id in vocabulary.ids_where(|kind| kind == Kind::Byte) {
            if let &[byte] = vocabulary.piece(id) {
                byte_tokens[usize::from(byte)] = Some(id);
            }
        }
        let splits_at_spaces = vocabulary
            .ids_where(|kind| kind == Kind::Normal)
            .all(|id| vocabulary.piece(id).windows(2).all(|pair| same_word(&pair[0], &pair[1])));
        let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { ranks, byte_tokens, adds_space, splits_at_spaces })
    }

    pub fn table_bytes(tokens: usize) -> usize {
        tokens * size_of::<u32>()
    }

    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &[u8],
        merger: &mut Merger,
        tokens: &mut Vec<u32>,
    ) {
        let words = text.chunk_by(|left, right| {
            let after_mark = Some(left) == SPACE_MARK.last();
            !self.splits_at_spaces || after_mark || same_word(left, right)
        });
        for (index, word) in words.enumerate() {
            let space = (index == 0 && self.adds_space).then_some(&b" "[..]);
            let rank = |pair: &[u8], _| Some(self.ranks[vocabulary.id(pair)? as usize]);
            for part in merger.merge(space.into_iter().chain(characters(word)), rank) {
                match vocabulary.id(part) {
                    Some(id) => tokens.push(id),
                    None => tokens.extend(part.iter().filter_map(|&byte| self.fallback(byte))),
                }
            }
        }
    }

    fn fallback(&self, byte: u8) -> Option<u32> {
        self.byte_tokens[usize::from(byte)]
    }
}

fn same_word(left: &u8, right: &u8) -> bool {
    *left == b' ' || *right != b' '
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
