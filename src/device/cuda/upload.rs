//! Weights on their way from the disk to the GPU, through a few pinned buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use nibmul_cuda::{Gpu, Matrix, Region};

use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk};
use crate::weights::readers::{Read, Readers, STACK_BYTES};
use crate::weights::{Catalog, Extent};

const THREADS: usize = 8;
/// Half can be read into while the others wait for their copy.
const BUFFERS: usize = 2 * THREADS;
const PIECE_BYTES: usize = 2 << 20;

/// Rounds up to whole pages of any system, so that no two pinned buffers share one.
pub fn whole_pages(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(64 << 10)
}

fn piece_rows(extent: &Extent) -> usize {
    let tiles = PIECE_BYTES / extent.row_bytes() / Matrix::TILE_ROWS;
    extent.rows.min(tiles.max(1) * Matrix::TILE_ROWS)
}

pub struct Uploader {
    readers: Readers,
    /// Each buffer that is not being read into, and its number.
    idle: Vec<(usize, Buffer<u8>)>,
    /// By buffer, where its bytes are to go.
    targets: [Option<Matrix>; BUFFERS],
    waiting: VecDeque<(Extent, Matrix)>,
    staging: Region,
}

impl Uploader {
    /// The most bytes that travel together.
    pub fn piece_bytes(catalog: &Catalog) -> usize {
        catalog.matrices().map(|extent| piece_rows(&extent) * extent.row_bytes()).max().unwrap_or(0)
    }

    fn buffers(arena: &mut Arena, catalog: &Catalog) -> Vec<(usize, Buffer<u8>)> {
        let bytes = whole_pages(disk::buffer_bytes(Self::piece_bytes(catalog)));
        (0..BUFFERS).map(|number| (number, arena.take(bytes))).collect()
    }

    pub fn host_bytes(catalog: &Catalog) -> u64 {
        Arena::measure(|arena| Self::buffers(arena, catalog)) + (THREADS * STACK_BYTES) as u64
    }

    pub fn new(
        gpu: &mut Gpu,
        disks: &Arc<[Disk]>,
        catalog: &Catalog,
        staging: Region,
    ) -> Result<Self> {
        let mut idle = Arena::allocate(Pages::Huge, |arena| Self::buffers(arena, catalog))?;
        idle.iter_mut().try_for_each(|(_, buffer)| gpu.pin(buffer))?;
        let readers = Readers::new(disks, THREADS, BUFFERS)?;
        Ok(Self { readers, idle, targets: [None; BUFFERS], waiting: VecDeque::new(), staging })
    }

    pub fn bytes_read(&self) -> u64 {
        self.readers.bytes_read
    }

    /// Starts to read. Nothing on the GPU changes before [`Self::finish`].
    pub fn request(&mut self, extent: Extent, target: Matrix) {
        self.waiting.extend((extent.rows > 0).then_some((extent, target)));
        self.start_reads();
    }

    fn start_reads(&mut self) {
        while let Some((extent, target)) = self.waiting.front_mut()
            && let Some((tag, buffer)) = self.idle.pop()
        {
            let (rows, all) = (piece_rows(extent), extent.rows);
            self.targets[tag] = Some(target.slice(0..rows));
            self.readers.submit(Read { tag, extent: extent.slice(0, rows), buffer });
            if rows < all {
                (*extent, *target) = (extent.slice(rows, all - rows), target.slice(rows..all));
            } else {
                self.waiting.pop_front();
            }
        }
    }

    /// Puts all that was requested in its place, after the GPU's work so far.
    pub fn finish(&mut self, gpu: &mut Gpu) -> Result<()> {
        while let Some((Read { tag, extent, buffer }, read)) = self.readers.collect(true) {
            let target = self.targets[tag].expect("a read has a target");
            let uploaded = read.and_then(|()| {
                Ok(gpu.upload_matrix(&target, disk::contents(&buffer, &extent), self.staging)?)
            });
            self.idle.push((tag, buffer));
            uploaded?;
            self.start_reads();
        }
        Ok(())
    }

    /// Gives up what was requested, and waits for every read.
    pub fn cancel(&mut self) {
        self.waiting.clear();
        while let Some((read, _)) = self.readers.collect(true) {
            self.idle.push((read.tag, read.buffer));
        }
    }
}
