//! Ranges of the GPU's memory.

use std::ops::Range;

/// Bytes on the GPU. It is valid for as long as the [`Gpu`](crate::Gpu) that it came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl Region {
    pub fn bytes(self) -> usize {
        self.bytes
    }

    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes, "{bytes:?} of {self:?}");
        Self { address: self.address + bytes.start as u64, bytes: bytes.len() }
    }

    /// Some of its rows, each of `width` 32-bit values.
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        self.slice(4 * rows.start * width..4 * rows.end * width)
    }

    /// The address, for a kernel that touches this many bytes.
    #[track_caller]
    pub(crate) fn holding(self, bytes: usize) -> u64 {
        assert!(bytes <= self.bytes, "a kernel needs {bytes} bytes of {self:?}");
        self.address
    }

    #[track_caller]
    pub(crate) fn holding_words(self, words: usize) -> u64 {
        self.holding(4 * words)
    }
}

/// Hands out the pieces of one allocation, or only counts them.
///
/// The plan and the allocation run the same code, so they cannot drift apart.
#[derive(Default)]
pub struct GpuArena {
    /// Each piece so far, as bytes of one allocation.
    pub(crate) pieces: Vec<Range<usize>>,
    /// Where each piece is, once there is memory.
    pub(crate) addresses: Vec<u64>,
}

impl GpuArena {
    /// Every piece starts on a multiple of this.
    pub const ALIGNMENT: usize = 256;

    /// The bytes that `build` takes, and those up to the next piece. Its regions must not be used.
    pub fn measure<R>(build: impl FnOnce(&mut Self) -> R) -> u64 {
        let mut arena = Self::default();
        build(&mut arena);
        arena.end().next_multiple_of(Self::ALIGNMENT) as u64
    }

    pub(crate) fn end(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.end)
    }

    pub fn take(&mut self, bytes: usize) -> Region {
        // Far beyond any GPU, and far from overflowing the sums that a plan makes.
        const ABSURD: usize = usize::MAX >> 8;
        let start = self.end().next_multiple_of(Self::ALIGNMENT);
        let address = self.addresses.get(self.pieces.len()).copied().unwrap_or(0);
        self.pieces.push(start..start.saturating_add(bytes).min(ABSURD));
        Region { address, bytes }
    }

    /// Room for this many 32-bit values.
    pub fn take_words(&mut self, words: usize) -> Region {
        self.take(words.saturating_mul(4))
    }
}
