//! Reading scattered rows of a table that is too large to keep. A row is far smaller than what a
//! disk delivers in the time that it takes to answer, so many are read at once.

use std::sync::Arc;

use super::Extent;
use super::disk::{self, Disk};
use super::readers::{Read, Readers, STACK_BYTES};
use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};

const THREADS: usize = 16;
/// With more buffers than threads, a thread that finishes a read finds the next one waiting.
const BUFFERS: usize = 4 * THREADS;

pub struct RowReader {
    readers: Readers,
    idle: Vec<Buffer<u8>>,
}

impl RowReader {
    fn buffers(arena: &mut Arena, row_bytes: usize) -> Vec<Buffer<u8>> {
        (0..BUFFERS).map(|_| arena.take(disk::buffer_bytes(row_bytes))).collect()
    }

    /// The memory that it takes for rows of up to `row_bytes`.
    pub fn bytes(row_bytes: usize) -> u64 {
        Arena::measure(|arena| Self::buffers(arena, row_bytes)) + (THREADS * STACK_BYTES) as u64
    }

    pub fn new(disks: &Arc<[Disk]>, row_bytes: usize) -> Result<Self> {
        let idle = Arena::allocate(Pages::Small, |arena| Self::buffers(arena, row_bytes))?;
        Ok(Self { readers: Readers::new(disks, THREADS, BUFFERS)?, idle })
    }

    /// Writes these `rows` of the `table` one after another. No read is in flight afterwards.
    pub fn read(
        &mut self,
        table: &Extent,
        rows: impl Iterator<Item = usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let (mut rows, mut outcome) = (rows.enumerate().fuse(), Ok(()));
        loop {
            while outcome.is_ok()
                && !self.idle.is_empty()
                && let Some((tag, row)) = rows.next()
            {
                let buffer = self.idle.pop().expect("one is idle");
                self.readers.queue(Read { tag, extent: table.slice(row, 1), buffer });
            }
            let mut wait = true;
            while let Some((Read { tag, extent, buffer }, read)) = self.readers.collect(wait) {
                let values = &mut out[tag * table.columns..][..table.columns];
                table.format.dequantize(disk::contents(&buffer, &extent), values);
                self.idle.push(buffer);
                (outcome, wait) = (outcome.and(read), false);
            }
            if wait {
                return outcome;
            }
        }
    }
}
