//! Finding special tokens in text.

use super::vocabulary::{Kind, Vocabulary};
use crate::error::{Result, fail};

/// The comparisons that searching a text may take. Real vocabularies need about one for a byte,
/// but special tokens that nearly match everywhere would need their whole length for each.
pub fn steps_for(text: &[u8]) -> usize {
    (1 << 20) + 16 * text.len()
}

/// The special tokens in the order of their bytes, which makes the list a trie: those that share
/// a prefix are neighbours.
#[derive(Debug)]
pub struct SpecialTokens {
    sorted: Vec<u32>,
    is_first_byte: [bool; 256],
}

impl SpecialTokens {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let ids = || vocabulary.ids_where(Kind::is_special);
        let mut sorted = Vec::with_capacity(ids().count());
        sorted.extend(ids().filter(|&id| !vocabulary.piece(id).is_empty()));
        sorted.sort_unstable_by_key(|&id| (vocabulary.piece(id), id));
        let mut is_first_byte = [false; 256];
        for &id in &sorted {
            is_first_byte[usize::from(vocabulary.piece(id)[0])] = true;
        }
        Self { sorted, is_first_byte }
    }

    /// What [`Self::new`] allocates if every token is special.
    pub fn table_bytes(tokens: usize) -> usize {
        tokens * size_of::<u32>()
    }

    /// The text before the first special token, the longest one that starts there, and the rest.
    /// Only a token whose offset `may_start` one counts.
    pub fn split_once<'a>(
        &self,
        vocabulary: &Vocabulary,
        text: &'a [u8],
        may_start: impl Fn(usize) -> bool,
        steps: &mut usize,
    ) -> Result<(&'a [u8], Option<u32>, &'a [u8])> {
        for start in self.possible_starts(text).filter(|&start| may_start(start)) {
            if let (Some(id), _) = self.starting(vocabulary, &text[start..], steps)? {
                return Ok((&text[..start], Some(id), &text[start + vocabulary.piece(id).len()..]));
            }
        }
        Ok((text, None, &[]))
    }

    pub fn possible_starts(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        (0..text.len()).filter(|&at| self.is_first_byte[usize::from(text[at])])
    }

    /// The longest token that `text` begins with, and the tokens that begin with all of `text`.
    pub fn starting(
        &self,
        vocabulary: &Vocabulary,
        text: &[u8],
        steps: &mut usize,
    ) -> Result<(Option<u32>, &[u32])> {
        let (mut candidates, mut longest) = (&self.sorted[..], None);
        for (depth, byte) in text.iter().enumerate() {
            if *steps == 0 {
                fail!(
                    InvalidModel,
                    "the model's special tokens take too long to find in this text"
                );
            }
            *steps -= 1;
            let byte_of = |&id: &u32| vocabulary.piece(id).get(depth);
            candidates = &candidates[candidates.partition_point(|id| byte_of(id) < Some(byte))..];
            candidates = &candidates[..candidates.partition_point(|id| byte_of(id) == Some(byte))];
            match candidates.first() {
                Some(&id) if vocabulary.piece(id).len() == depth + 1 => longest = Some(id),
                Some(_) => {}
                None => break,
            }
        }
        Ok((longest, candidates))
    }
}
