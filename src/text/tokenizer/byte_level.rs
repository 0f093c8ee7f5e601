//! Byte-level BPE: words start as single bytes, and a list of merges gives the order.

use std::borrow::Cow;

use super::merge::Merger;
use super::merge_list::MergeList;
use super::split::Splitter;
use super::table::{NEMOTRON_EMBED, PreTokenizer};
use super::vocabulary::{Kind, Vocabulary};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

#[derive(Debug)]
pub struct ByteLevel {
    splitter: Splitter,
    merges: MergeList,
    /// By byte: whether it has a token.
    has_token: Vec<bool>,
    ignores_merges: bool,
    /// A zero-width non-joiner after a bracket only hides a special token, and is dropped.
    unhides_brackets: bool,
}

impl ByteLevel {
    pub fn new(
        metadata: &mut Metadata,
        vocabulary: &Vocabulary,
        pre: &PreTokenizer,
    ) -> Result<Self> {
        Ok(Self {
            merges: MergeList::new(metadata, vocabulary, unescape)?,
            splitter: Splitter::new(pre.steps),
            has_token: (0..=255).map(|byte| vocabulary.id(&[byte]).is_some()).collect(),
            ignores_merges: pre.ignores_merges,
            unhides_brackets: pre.is(NEMOTRON_EMBED),
        })
    }

    /// Passes on each word of `text`. Bytes that are not UTF-8 are words of their own.
    pub fn split(&self, text: &[u8], word: &mut dyn FnMut(&[u8])) -> Result<()> {
        for chunk in text.utf8_chunks() {
            if let Some(byte) = chunk.invalid().iter().find(|&&byte| !self.has_token(byte)) {
                fail!(
                    InvalidInput,
                    "the text is not UTF-8, and the model has no token for its byte {byte:#04X}: \
                     save it as UTF-8"
                );
            }
            let valid = match self.unhides_brackets {
                true => chunk.valid().replace("[\u{200C}", "[").replace("<\u{200C}", "<").into(),
                false => Cow::from(chunk.valid()),
            };
            self.splitter.split(&valid, &mut |text| word(text.as_bytes()));
            if !chunk.invalid().is_empty() {
                word(chunk.invalid());
            }
        }
        Ok(())
    }

    pub fn encode_word(
        &self,
        vocabulary: &Vocabulary,
        word: &[u8],
        merger: &mut Merger,
        tokens: &mut Vec<u32>,
    ) {
        if self.ignores_merges
            && let Some(id) = vocabulary.text_id(word)
        {
            return tokens.push(id);
        }
        // A byte that has no token is dropped, as it was when the model was trained.
        let bytes = word.chunks(1).filter(|byte| self.has_token(byte[0]));
        let rank = |pair: &[u8], left_len| self.merges.rank(vocabulary.text_id(pair)?, left_len);
        tokens.extend(merger.merge(bytes, rank).filter_map(|part| vocabulary.id(part)));
    }

    fn has_token(&self, byte: u8) -> bool {
        self.has_token[usize::from(byte)]
    }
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
