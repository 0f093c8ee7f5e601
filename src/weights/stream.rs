//! Dense weights that do not fit. Every token reads them in the same order, so a ring of buffers
//! runs ahead of it, around the end of one pass and into the next.

use std::sync::Arc;

use super::Extent;
use super::disk::{self, Disk};
use super::readers::{Read, Readers};
use crate::error::Result;
use crate::sys::Buffer;

pub const THREADS: usize = 4;

pub struct Stream {
    chunks: Vec<Extent>,
    /// `None` while its read is in flight.
    ring: Vec<Option<Buffer<u8>>>,
    /// The chunk that is expected next, and its place in the ring. `None` before the first pass
    /// and after an error.
    next: Option<(usize, usize)>,
    pub readers: Readers,
}

impl Stream {
    pub fn new(disks: &Arc<[Disk]>, chunks: Vec<Extent>, ring: Vec<Buffer<u8>>) -> Result<Self> {
        let readers = Readers::new(disks, THREADS.min(ring.len()), ring.len())?;
        Ok(Self { chunks, ring: ring.into_iter().map(Some).collect(), next: None, readers })
    }

    /// Waits for chunk `index`, and reuses the buffer of the one before.
    pub fn chunk(&mut self, index: usize) -> Result<(Extent, &[u8])> {
        let len = self.ring.len();
        let place = match self.next.take() {
            Some((expected, place)) if expected == index => {
                self.start((place + len - 1) % len, index + len - 1);
                place
            }
            // A pass ended early, so what was read ahead is of no use.
            _ => {
                while let Some((read, _)) = self.readers.collect(true) {
                    self.ring[read.tag] = Some(read.buffer);
                }
                (0..len).for_each(|place| self.start(place, index + place));
                0
            }
        };
        while let Some((read, outcome)) = self.readers.collect(self.ring[place].is_none()) {
            self.ring[read.tag] = Some(read.buffer);
            outcome?;
        }
        self.next = Some(((index + 1) % self.chunks.len(), (place + 1) % len));
        let buffer = self.ring[place].as_ref().expect("its read was collected");
        Ok((self.chunks[index], disk::contents(buffer, &self.chunks[index])))
    }

    /// Makes the next call read afresh.
    pub fn restart(&mut self) {
        self.next = None;
    }

    fn start(&mut self, place: usize, chunk: usize) {
        let buffer = self.ring[place].take().expect("only a buffer that came back is reused");
        self.readers.submit(Read {
            tag: place,
            extent: self.chunks[chunk % self.chunks.len()],
            buffer,
        });
    }
}
