//! The merges that a BPE model lists, and the rank of each.

use std::iter::successors;

use super::vocabulary::{Kind, MAX_TOKEN_BYTES, Unescape, Vocabulary};
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Strings};

pub const MERGES: &str = "tokenizer.ggml.merges";
const NO_MERGE: u32 = u32::MAX;

/// Merges are filed under the token that they make. A merge is then only the place where it
/// joins that token, and its rank is its index.
#[derive(Debug)]
pub struct MergeList {
    /// By token: one of the merges that make it.
    first_merge: Vec<u32>,
    /// By merge: another that makes the same token.
    next_merge: Vec<u32>,
    /// By merge: the length of its left part.
    left_len: Vec<u16>,
}

impl MergeList {
    pub fn new(
        metadata: &mut Metadata,
        vocabulary: &Vocabulary,
        unescape: Unescape,
    ) -> Result<Self> {
        let merges: &Strings = metadata.require(MERGES)?;
        let mut list = Self {
            first_merge: vec![NO_MERGE; vocabulary.len()],
            next_merge: vec![NO_MERGE; merges.len()],
            left_len: vec![0; merges.len()],
        };
        let mut buffer = vec![0; MAX_TOKEN_BYTES];
        for (rank, merge) in merges.iter().enumerate() {
            let Some((joined, left_len)) = join(merge, &mut buffer, unescape) else {
                fail!(InvalidModel, "entry {rank} of the model's {MERGES} is not two tokens");
            };
            // Of two equal merges, the first counts.
            if let Some(id) = vocabulary.id(joined)
                && list.rank(id, left_len).is_none()
            {
                list.next_merge[rank] = list.first_merge[id as usize];
                list.first_merge[id as usize] = rank as u32;
                list.left_len[rank] = left_len as u16;
            }
        }
        metadata.remove(MERGES);
        Ok(list)
    }

    pub fn table_bytes(tokens: usize, merges: usize) -> usize {
        (tokens + merges) * size_of::<u32>() + merges * size_of::<u16>()
    }

    /// The rank of the merge that makes the token `id` from its first `left_len` bytes and the
    /// rest.
    pub fn rank(&self, id: u32, left_len: usize) -> Option<u32> {
        let listed = |rank: u32| (rank != NO_MERGE).then_some(rank);
        let first = listed(self.first_merge[id as usize]);
        successors(first, |&rank| listed(self.next_merge[rank as usize]))
            .find(|&rank| usize::from(self.left_len[rank as usize]) == left_len)
    }
}

/// The bytes of both halves of `merge` together, and the length of the first.
fn join<'a>(merge: &[u8], buffer: &'a mut [u8], unescape: Unescape) -> Option<(&'a [u8], usize)> {
    let space = merge.iter().skip(1).position(|&byte| byte == b' ')? + 1;
    let buffer = buffer.get_mut(..merge.len())?;
    buffer.copy_from_slice(merge);
    let left_len = unescape(Kind::Normal, &mut buffer[..space]);
    let right_len = unescape(Kind::Normal, &mut buffer[space + 1..]);
    buffer.copy_within(space + 1..space + 1 + right_len, left_len);
    Some((&buffer[..left_len + right_len], left_len))
}
