//! Which keys a token sees. Those of sparse attention are gathered, so that one kernel serves all.

use std::ops::Range;

use half::f16;
use nibmul_kernels::{CacheType, KvHead, LatentHead};

use super::buffers::View;
use crate::program::{Attention, AttentionOp, Indexer};
use crate::sys::Buffer;

/// The 16-bit words in one KV head's cache.
pub(super) fn head_len(attention: &Attention, kind: CacheType, positions: usize) -> usize {
    match attention.latent {
        Some(_) => LatentHead::buffer_len(attention.head_size, positions),
        None => kind.buffer_len(attention.head_size, positions),
    }
}

/// A token's `end` is the number of its positions, up to and including its own.
#[derive(Clone, Copy)]
pub(super) struct Sight<'a> {
    pub op: &'a AttentionOp,
    pub kind: CacheType,
    pub blocks: Option<View<'a>>,
    /// For compressed attention, the entries of each sequence.
    pub entries: &'a [Buffer<f16>],
}

impl Sight<'_> {
    /// The most words that [`Self::gather`] needs.
    pub fn gathered_len(op: &AttentionOp, context: usize) -> usize {
        let keys = match (op.compressed, op.blocks) {
            (Some(_), _) => recent(op, context).len() + op.visible_entries(context),
            (None, blocks) => blocks.map_or(0, |blocks| context.min(blocks.width * Indexer::BLOCK)),
        };
        head_len(&op.attention, CacheType::F16, keys)
    }

    /// Whether a token's keys must be gathered. An indexer chooses all blocks while they are few.
    pub fn is_sparse(&self, end: usize) -> bool {
        self.op.compressed.is_some()
            || self.blocks.is_some_and(|blocks| end / Indexer::BLOCK >= blocks.width)
    }

    /// The keys that a token sees in what [`Self::gather`] returns.
    pub fn visible(&self, end: usize) -> Range<usize> {
        match (self.op.compressed, self.blocks) {
            (Some(_), _) => 0..recent(self.op, end).len() + self.op.visible_entries(end),
            (None, Some(blocks)) => 0..Indexer::visible_positions(blocks.width - 1, end),
            (None, None) => recent(self.op, end),
        }
    }

    /// Returns one head's `cache`, or if the token is sparse, a copy of its keys in `room`.
    pub fn gather<'a>(
        &self,
        cache: &'a [u16],
        (sequence, token, end): (usize, usize, usize),
        room: &'a mut [u16],
    ) -> &'a [u16] {
        if !self.is_sparse(end) {
            return cache;
        }
        let (op, size) = (self.op, self.op.attention.head_size);
        let blocks = self.blocks.map_or(&[][..], |blocks| blocks.part(token, 0, blocks.width));
        let blocks: &[u32] = bytemuck::cast_slice(blocks);
        if op.compressed.is_some() {
            let entries: &[u16] = bytemuck::cast_slice(&self.entries[sequence]);
            let entry = |index: usize| blocks.get(index).map_or(index, |&block| block as usize);
            let keys = recent(op, end).map(|position| &cache[position * size % cache.len()..]);
            let entries = (0..op.visible_entries(end)).map(|index| &entries[entry(index) * size..]);
            copy_rows(keys.chain(entries), size, room);
            return &room[..head_len(&op.attention, self.kind, self.visible(end).len())];
        }
        let room = &mut room[..head_len(&op.attention, self.kind, blocks.len() * Indexer::BLOCK)];
        if op.attention.latent.is_some() {
            let len = Indexer::BLOCK * size;
            copy_rows(blocks.iter().map(|&block| &cache[block as usize * len..]), len, room);
        } else {
            KvHead::of_type(self.kind, cache, size).gather(blocks, room);
        }
        room
    }
}

/// The positions within a token's window, if there is one.
fn recent(op: &AttentionOp, end: usize) -> Range<usize> {
    op.attention.window.map_or(0, |window| end.saturating_sub(window))..end
}

fn copy_rows<'a>(starts: impl Iterator<Item = &'a [u16]>, len: usize, room: &mut [u16]) {
    room.chunks_mut(len).zip(starts).for_each(|(row, start)| row.copy_from_slice(&start[..len]));
}
