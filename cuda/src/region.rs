//! Ranges of the GPU's memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Bytes on the GPU. Only the [`Gpu`](crate::Gpu) that they came from accepts them, so they cannot
/// be used after it has freed them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) owner: Owner,
}

/// A number that no other `Gpu` of this process has had. The default is nobody's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner(u64);

impl Owner {
    pub fn fresh() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }

    /// The address of a region of which the GPU will touch so many bytes, or null for `None`.
    #[track_caller]
    pub fn bytes(self, region: impl Into<Option<Region>>, bytes: usize) -> u64 {
        let Some(region) = region.into() else { return 0 };
        assert!(bytes <= region.bytes, "a kernel needs {bytes} bytes of {region:?}");
        assert!(region.owner == self || region.bytes == 0, "{region:?} is not this GPU's");
        region.address
    }

    #[track_caller]
    pub fn words(self, region: impl Into<Option<Region>>, words: usize) -> u64 {
        self.bytes(region, words.saturating_mul(4))
    }
}

impl Region {
    pub fn bytes(self) -> usize {
        self.bytes
    }

    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes, "{bytes:?} of {self:?}");
        Self { address: self.address + bytes.start as u64, bytes: bytes.len(), ..self }
    }

    pub(crate) fn contains(self, part: Self) -> bool {
        let end = |it: Self| it.address + it.bytes as u64;
        self.owner == part.owner && self.address <= part.address && end(part) <= end(self)
    }

    /// Some of its rows, each of `width` 32-bit values.
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        self.slice(4 * rows.start * width..4 * rows.end * width)
    }
}

/// Hands out the pieces of one allocation, or only counts them.
///
/// The plan and the allocation run the same code, so they cannot drift apart.
#[derive(Default)]
pub struct GpuArena {
    /// Each piece so far, as bytes of one allocation.
    pub(crate) pieces: Vec<Range<usize>>,
    /// All the pieces, once there is memory.
    pub(crate) regions: Option<Vec<Region>>,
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
        let region = match &self.regions {
            Some(regions) => regions[self.pieces.len()],
            None => Region { bytes, ..Region::default() },
        };
        assert_eq!(region.bytes, bytes, "the arena was measured differently");
        self.pieces.push(start..start.saturating_add(bytes).min(ABSURD));
        region
    }

    /// Room for this many 32-bit values.
    pub fn take_words(&mut self, words: usize) -> Region {
        self.take(words.saturating_mul(4))
    }
}
