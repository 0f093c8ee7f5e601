//! Weight streaming, for dense weights that do not fit. Every token reads them in the same order, so a ring of buffers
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
    /// The chunk that was last waited for, and its place in the ring. It is `None` before the
    /// first pass and after an error.
    current: Option<(usize, usize)>,
    pub readers: Readers,
}

impl Stream {
    pub fn new(disks: &Arc<[Disk]>, chunks: Vec<Extent>, ring: Vec<Buffer<u8>>) -> Result<Self> {
        let readers = Readers::new(disks, THREADS.min(ring.len()), ring.len())?;
        Ok(Self { chunks, ring: ring.into_iter().map(Some).collect(), current: None, readers })
    }

    /// Waits for chunk `index`, and reuses the buffer of the one before.
    pub fn wait_for(&mut self, index: usize) -> Result<()> {
        let len = self.ring.len();
        let place = match self.current.take() {
            Some((last, place)) if (last + 1) % self.chunks.len() == index => {
                self.start(place, index + len - 1);
                (place + 1) % len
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
        self.current = Some((index, place));
        Ok(())
    }

    /// The chunk that was last waited for.
    pub fn current(&self) -> (Extent, &[u8]) {
        let (index, place) = self.current.expect("the wait succeeded");
        let buffer = self.ring[place].as_ref().expect("its read was collected");
        (self.chunks[index], disk::contents(buffer, &self.chunks[index]))
    }

    /// Makes the next call read afresh.
    pub fn restart(&mut self) {
        self.current = None;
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
