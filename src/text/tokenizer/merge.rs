//! Merging a word's parts, best pair first, in O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Positions are `u32`, with room for SentencePiece's leading space.
pub const MAX_WORD_BYTES: usize = 1 << 31;

/// Marks a position where no part starts.
const NO_PART: u32 = u32::MAX;

/// Two neighbouring parts. The lowest rank merges first, and the leftmost among equals.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    start: u32,
    end: u32,
}

/// Buffers that are reused from word to word.
#[derive(Debug, Default)]
pub struct Merger {
    word: Vec<u8>,
    /// By position: where the part that starts there ends.
    ends: Vec<u32>,
    /// By position: where the part before it starts.
    previous: Vec<u32>,
    pairs: BinaryHeap<Reverse<Pair>>,
}

impl Merger {
    /// Merges `parts` until no two neighbours have a rank, and returns what is left.
    ///
    /// `rank` is given the bytes of a pair and the length of its left part.
    pub fn merge<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]>,
        rank: impl Fn(&[u8], usize) -> Option<u32>,
    ) -> impl Iterator<Item = &[u8]> {
        self.word.clear();
        self.ends.clear();
        self.previous.clear();
        let mut last = NO_PART;
        for part in parts {
            let start = self.word.len();
            self.word.extend_from_slice(part);
            self.ends.resize(self.word.len(), NO_PART);
            self.previous.resize(self.word.len(), last);
            self.ends[start] = self.word.len() as u32;
            self.offer(last, &rank);
            last = start as u32;
        }
        while let Some(Reverse(Pair { start, end, .. })) = self.pairs.pop() {
            // A pair is stale if either of its parts has merged since it was offered.
            let Some((middle, _)) = self.pair_at(start).filter(|pair| pair.1 == end) else {
                continue;
            };
            self.ends[start as usize] = end;
            self.ends[middle as usize] = NO_PART;
            if let Some(previous) = self.previous.get_mut(end as usize) {
                *previous = start;
            }
            self.offer(self.previous[start as usize], &rank);
            self.offer(start, &rank);
        }
        let parts = self.ends.iter().enumerate().filter(|&(_, &end)| end != NO_PART);
        parts.map(|(start, &end)| &self.word[start..end as usize])
    }

    /// The ends of the part at `start` and of the next one, if both exist.
    fn pair_at(&self, start: u32) -> Option<(u32, u32)> {
        let middle = *self.ends.get(start as usize)?;
        Some((middle, *self.ends.get(middle as usize)?))
    }

    fn offer(&mut self, start: u32, rank: impl Fn(&[u8], usize) -> Option<u32>) {
        if let Some((middle, end)) = self.pair_at(start)
            && let bytes = &self.word[start as usize..end as usize]
            && let Some(rank) = rank(bytes, (middle - start) as usize)
        {
            self.pairs.push(Reverse(Pair { rank, start, end }));
        }
    }
}
