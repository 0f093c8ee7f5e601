//! Byte-level BPE: words start as single bytes, and a list of merges gives the order.

use std::iter::successors;

use super::merge::Merger;
use super::split::Pattern;
use super::vocabulary::{Kind, MAX_TOKEN_BYTES, Vocabulary};
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Strings};

pub const MERGES: &str = "tokenizer.ggml.merges";
const NO_MERGE: u32 = u32::MAX;

/// Merges are filed under the token that they make. A merge is then only the place where it
/// joins that token, and its rank is its index.
#[derive(Debug)]
pub struct ByteLevel {
    pattern: Pattern,
    /// By byte: whether it has a token.
    has_token: Vec<bool>,
    /// By token: one of the merges that make it.
    first_merge: Vec<u32>,
    /// By merge: another that makes the same token.
    next_merge: Vec<u32>,
    /// By merge: the length of its left part.
    left_len: Vec<u16>,
}

impl ByteLevel {
    pub fn new(metadata: &mut Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let pattern = Pattern::from_metadata(metadata)?;
        let merges: &Strings = metadata.require(MERGES)?;
        let mut model = Self {
            pattern,
            has_token: (0..=255).map(|byte| vocabulary.id(&[byte]).is_some()).collect(),
            first_merge: vec![NO_MERGE; vocabulary.len()],
            next_merge: vec![NO_MERGE; merges.len()],
            left_len: vec![0; merges.len()],
        };
        let mut buffer = vec![0; MAX_TOKEN_BYTES];
        for (rank, merge) in merges.iter().enumerate() {
            let Some((joined, left_len)) = join(merge, &mut buffer) else {
                fail!(InvalidModel, "entry {rank} of the model's {MERGES} is not two tokens");
            };
            // Of two equal merges, the first counts.
            if let Some(id) = vocabulary.id(joined)
                && model.rank(id, left_len).is_none()
            {
                model.next_merge[rank] = model.first_merge[id as usize];
                model.first_merge[id as usize] = rank as u32;
                model.left_len[rank] = left_len as u16;
            }
        }
        metadata.remove(MERGES);
        Ok(model)
    }

    pub fn table_bytes(tokens: usize, merges: usize) -> usize {
        (tokens + merges) * size_of::<u32>() + merges * size_of::<u16>()
    }

    pub fn adds_bos_by_default(&self) -> bool {
        self.pattern == Pattern::Llama3
    }

    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &[u8],
        merger: &mut Merger,
        tokens: &mut Vec<u32>,
    ) -> Result<()> {
        for chunk in text.utf8_chunks() {
            if let Some(byte) = chunk.invalid().iter().find(|&&byte| !self.has_token(byte)) {
                fail!(
                    InvalidInput,
                    "the text is not UTF-8, and the model has no token for its byte {byte:#04X}: \
                     save it as UTF-8"
                );
            }
            for word in self.pattern.words(chunk.valid()) {
                self.encode_word(vocabulary, word.as_bytes(), merger, tokens);
            }
            self.encode_word(vocabulary, chunk.invalid(), merger, tokens);
        }
        Ok(())
    }

    fn encode_word(
        &self,
        vocabulary: &Vocabulary,
        word: &[u8],
        merger: &mut Merger,
        tokens: &mut Vec<u32>,
    ) {
        // Llama 3 has tokens that no sequence of merges reaches.
        if self.pattern == Pattern::Llama3
            && !word.is_empty()
            && let Some(id) = vocabulary.id(word)
        {
            return tokens.push(id);
        }
        // A byte that has no token is dropped, as it was when the model was trained.
        let bytes = word.chunks(1).filter(|byte| self.has_token(byte[0]));
        let parts = merger.merge(bytes, |pair, left_len| self.rank(vocabulary.id(pair)?, left_len));
        tokens.extend(parts.filter_map(|part| vocabulary.id(part)));
    }

    fn has_token(&self, byte: u8) -> bool {
        self.has_token[usize::from(byte)]
    }

    /// The rank of the merge that makes the token `id` from its first `left_len` bytes and the
    /// rest.
    fn rank(&self, id: u32, left_len: usize) -> Option<u32> {
        let listed = |rank: u32| (rank != NO_MERGE).then_some(rank);
        let first = listed(self.first_merge[id as usize]);
        successors(first, |&rank| listed(self.next_merge[rank as usize]))
            .find(|&rank| usize::from(self.left_len[rank as usize]) == left_len)
    }
}

/// The bytes of both halves of `merge` together, and the length of the first.
fn join<'a>(merge: &[u8], buffer: &'a mut [u8]) -> Option<(&'a [u8], usize)> {
    let space = merge.iter().skip(1).position(|&byte| byte == b' ')? + 1;
    let buffer = buffer.get_mut(..merge.len())?;
    buffer.copy_from_slice(merge);
    let left_len = unescape(Kind::Normal, &mut buffer[..space]);
    let right_len = unescape(Kind::Normal, &mut buffer[space + 1..]);
    buffer.copy_within(space + 1..space + 1 + right_len, left_len);
    Some((&buffer[..left_len + right_len], left_len))
}

/// Undoes GPT-2's spelling, in which each byte is a printable character. Added tokens are
/// spelled plainly.
pub fn unescape(kind: Kind, spelling: &mut [u8]) -> usize {
    if kind.is_special() {
        return spelling.len();
    }
    let (mut read, mut written) = (0, 0);
    while read < spelling.len() {
        let (byte, width) = match spelling[read..] {
            [lead @ 0xC2..=0xC5, trail @ 0x80..=0xBF, ..] => {
                let code = u16::from(lead & 0x1F) << 6 | u16::from(trail & 0x3F);
                byte_spelled(code).map_or((lead, 1), |byte| (byte, 2))
            }
            _ => (spelling[read], 1),
        };
        spelling[written] = byte;
        (read, written) = (read + width, written + 1);
    }
    written
}

/// Printable Latin-1 stands for itself. The 68 other bytes are numbered in order from U+0100.
fn byte_spelled(code: u16) -> Option<u8> {
    match code {
        ..=0xFF => Some(code as u8),
        0x100..=0x120 => Some((code - 0x100) as u8),
        0x121..=0x142 => Some((code - 0x121) as u8 + 0x7F),
        0x143 => Some(0xAD),
        _ => None,
    }
}
