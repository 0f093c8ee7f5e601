//! Weight streaming, for dense weights that do not fit. Every token reads them in the same order, so
//! a ring of buffers runs ahead of it, around the end of one pass and into the next.

use std::sync::Arc;

use super::disk::{self, Disk};
use super::readers::{Read, Readers};
use super::{Extent, resident};
use crate::error::Result;
use crate::size::MIB;
use crate::sys::{Arena, Buffer, Pages};

pub const THREADS: usize = 4;

pub struct Stream {
    chunks: Vec<Extent>,
    /// `None` while its read is in flight.
    ring: Vec<Option<Buffer<u8>>>,
    /// This is `None` before the first pass and after an error.
    turn: Option<Turn>,
    /// The chunk that was last waited for.
    current: usize,
    /// For each chunk, any borrowed memory that holds it, so that it need not be read.
    held: Vec<Option<Buffer<u8>>>,
    /// The chunks of each loan, and the bytes of all loans up to its end. A loan is a mapping of its
    /// own, so dropping its buffers gives the memory back.
    loans: Vec<(Vec<usize>, u64)>,
    pub readers: Readers,
}

/// The last chunk that came through the ring, its place there, and the last that is being read.
#[derive(Clone, Copy)]
struct Turn {
    chunk: usize,
    place: usize,
    ahead: usize,
}

impl Stream {
    /// What each chunk takes besides any buffer.
    pub const CHUNK_BYTES: usize = size_of::<(Extent, Option<Buffer<u8>>)>();

    pub fn new(disks: &Arc<[Disk]>, chunks: Vec<Extent>, ring: Vec<Buffer<u8>>) -> Result<Self> {
        Ok(Self {
            readers: Readers::new(disks, THREADS.min(ring.len()), ring.len())?,
            ring: ring.into_iter().map(Some).collect(),
            turn: None,
            current: 0,
            held: chunks.iter().map(|_| None).collect(),
            loans: Vec::new(),
            chunks,
        })
    }

    /// Waits for chunk `index`, and reuses the buffer of the one before.
    pub fn wait_for(&mut self, index: usize) -> Result<()> {
        self.current = index;
        if self.held[index].is_some() {
            return Ok(());
        }
        let (place, ahead) = match self.turn.take() {
            Some(Turn { chunk, place, ahead }) if self.after(chunk) == index => {
                ((place + 1) % self.ring.len(), self.start(place, self.after(ahead)))
            }
            // A pass ended early, so what was read ahead is of no use.
            _ => {
                while let Some((read, _)) = self.readers.collect(true) {
                    self.ring[read.tag] = Some(read.buffer);
                }
                let first = self.start(0, index);
                (
                    0,
                    (1..self.ring.len())
                        .fold(first, |last, place| self.start(place, self.after(last))),
                )
            }
        };
        while let Some((read, outcome)) = self.readers.collect(self.ring[place].is_none()) {
            self.ring[read.tag] = Some(read.buffer);
            outcome?;
        }
        self.turn = Some(Turn { chunk: index, place, ahead });
        Ok(())
    }

    /// The chunk that was last waited for.
    pub fn current(&self) -> (Extent, &[u8]) {
        let in_ring = || self.ring[self.turn?.place].as_ref();
        let buffer = self.held[self.current].as_ref().or_else(in_ring).expect("the wait succeeded");
        (self.chunks[self.current], disk::contents(buffer, &self.chunks[self.current]))
    }

    /// Makes the next call read afresh.
    pub fn restart(&mut self) {
        self.turn = None;
    }

    /// The next chunk that has to be read. There is one whenever the ring is in use.
    fn after(&self, chunk: usize) -> usize {
        let mut later = (1..=self.chunks.len()).map(|step| (chunk + step) % self.chunks.len());
        later.find(|&next| self.held[next].is_none()).unwrap_or(chunk)
    }

    /// Starts to read a chunk, and returns its number.
    fn start(&mut self, place: usize, chunk: usize) -> usize {
        let buffer = self.ring[place].take().expect("only a buffer that came back is reused");
        self.readers.submit(Read { tag: place, extent: self.chunks[chunk], buffer });
        chunk
    }

    pub fn borrowed(&self) -> u64 {
        self.loans.last().map_or(0, |loan| loan.1)
    }

    /// Holds chunks in up to `bytes` of memory that will be asked back, piece by piece.
    pub fn borrow(&mut self, disks: &[Disk], bytes: u64) -> Result<()> {
        // In this order, the first chunks are spread evenly however many they are.
        let mut order = Vec::from_iter(0..self.chunks.len());
        order.sort_unstable_by_key(|&chunk| (chunk as u32).wrapping_mul(0x9e37_79b9));
        let size = |chunk: usize| disk::buffer_bytes(self.chunks[chunk].bytes());
        let totals = order.into_iter().scan(0, |total, chunk| {
            *total += (size(chunk) + size_of::<usize>()) as u64;
            (*total <= bytes).then_some((chunk, *total))
        });
        let piece = (bytes / 64).max(8 * MIB);
        for loan in Vec::from_iter(totals).chunk_by(|a, b| a.1 / piece == b.1 / piece) {
            let chunks = Vec::from_iter(loan.iter().map(|&(chunk, _)| chunk));
            let mut buffers: Vec<_> = Arena::allocate(Pages::Huge, |arena| {
                chunks.iter().map(|&chunk| (self.chunks[chunk], arena.take(size(chunk)))).collect()
            })?;
            resident::fill(disks, &mut buffers)?;
            chunks
                .iter()
                .zip(buffers)
                .for_each(|(&chunk, (_, buffer))| self.held[chunk] = Some(buffer));
            self.loans.push((chunks, loan[loan.len() - 1].1));
        }
        self.restart();
        Ok(())
    }

    /// Between passes, gives back what is on loan beyond `bytes`.
    pub fn repay(&mut self, bytes: u64) {
        while let Some((chunks, _)) = self.loans.pop_if(|loan| loan.1 > bytes) {
            chunks.into_iter().for_each(|chunk| self.held[chunk] = None);
            self.restart();
        }
    }
}
