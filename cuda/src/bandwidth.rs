//! Launching `kernels/bandwidth.cu`.

use crate::launch::Shape;
use crate::{Gpu, Region, raw};

const THREADS: usize = 512;
const BLOCK_PIECES: usize = 8 * THREADS;

impl Gpu {
    /// Only reads all the whole 16 bytes of `from`, to measure the memory's bandwidth. It may write one word of `sink`.
    pub fn read_all(&mut self, from: Region, sink: Region) {
        let (owner, pieces) = (self.owner, from.bytes / 16);
        let (from, sink) = (owner.bytes(from, from.bytes), owner.words(sink, 1));
        let shape = Shape::new(c"read_all", [pieces.div_ceil(BLOCK_PIECES), 1, 1], THREADS);
        self.pending.push(shape, &raw::ReadAll { from, sink, pieces: pieces as u64 });
    }
}
