//! The spans of a batch. Kernels index by them, so the `Gpu` keeps them where no caller can write.

use bytemuck::{Pod, Zeroable};

use crate::{Gpu, Region, Result};

/// Consecutive tokens of one sequence. Kernels read positions from here, so one graph serves all.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Its first token's place in the batch.
    pub first: u32,
    pub tokens: u32,
    pub position: u32,
    pub sequence: u32,
}

/// Kernels count positions and tokens in 32 bits, with room to spare.
const MOST: u32 = 1 << 29;

#[derive(Default)]
pub(crate) struct Spans {
    /// The first list, and then the second.
    both: Vec<Span>,
    second_start: usize,
    uses_second: bool,
    on_gpu: Region,
}

/// The spans that operations are now recorded for.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub address: u64,
    pub spans: usize,
    pub tokens: usize,
    /// One more than the last sequence and the last position that they name.
    pub sequences: usize,
    pub end: usize,
}

impl Spans {
    fn first_in_use(&self) -> usize {
        if self.uses_second { self.second_start } else { 0 }
    }

    pub fn list(&self) -> &[Span] {
        let (first, second) = self.both.split_at(self.second_start);
        if self.uses_second { second } else { first }
    }

    pub fn batch(&self) -> Batch {
        let most = |end: fn(&Span) -> u32| self.list().iter().map(end).max().unwrap_or(0) as usize;
        Batch {
            address: self.on_gpu.address + (self.first_in_use() * size_of::<Span>()) as u64,
            spans: self.list().len(),
            tokens: most(|span| span.first + span.tokens),
            sequences: most(|span| span.sequence + 1),
            end: most(|span| span.position + span.tokens),
        }
    }
}

impl Gpu {
    /// Sets the spans for the operations that follow, and a second list for [`Self::use_second_spans`].
    ///
    /// # Panics
    /// Panics unless each span of a list starts where the last one ended, and has tokens.
    pub fn set_spans(&mut self, lists: [&[Span]; 2]) -> Result<()> {
        for list in lists {
            let mut next = 0;
            for &Span { first, tokens, position, sequence } in list {
                assert!(
                    first == next
                        && tokens > 0
                        && first.max(tokens).max(position).max(sequence) < MOST
                );
                next += tokens;
            }
        }
        // Until the new ones are on the GPU there are none, in case that fails.
        let Spans { mut both, mut on_gpu, .. } = std::mem::take(&mut self.spans);
        both.clear();
        both.extend(lists.into_iter().flatten());
        let bytes: &[u8] = bytemuck::cast_slice(&both);
        if on_gpu.bytes() < bytes.len() {
            on_gpu =
                self.allocate(|arena| arena.take(bytes.len().next_power_of_two().max(4096)))?;
        }
        self.upload(on_gpu, bytes)?;
        self.spans = Spans { both, second_start: lists[0].len(), uses_second: false, on_gpu };
        Ok(())
    }

    /// Turns to the second list. Unlike setting spans, this can happen in the middle of a graph.
    pub fn use_second_spans(&mut self) {
        self.spans.uses_second = true;
    }
}
