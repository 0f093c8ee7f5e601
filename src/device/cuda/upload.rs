//! Weights on their way to the GPU, in pieces that fit its staging buffers.

use std::ops::Range;
use std::sync::Arc;

use nibmul_cuda::{Gpu, Link, Matrix, Region};

use crate::device::Pool;
use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk};
use crate::weights::readers::STACK_BYTES;
use crate::weights::{Catalog, Extent, Stream};

const PIECE_BYTES: usize = 2 << 20;
/// The pieces that are read ahead while a model loads.
const RING: usize = 8;
/// One core copies more slowly than the link does, so threads share a piece in parts of this size.
const COPY_BYTES: usize = 128 << 10;

/// The rows of one piece of a matrix.
pub fn piece_rows(extent: &Extent) -> usize {
    let tiles = PIECE_BYTES / extent.row_bytes() / Matrix::TILE_ROWS;
    extent.rows.min(tiles.max(1) * Matrix::TILE_ROWS)
}

fn pieces(extent: &Extent) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
    let (rows, step) = (extent.rows, piece_rows(extent).max(1));
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// The most bytes that travel together.
pub fn piece_bytes(catalog: &Catalog) -> usize {
    catalog.matrices().map(|extent| piece_rows(&extent) * extent.row_bytes()).max().unwrap_or(0)
}

fn ring(arena: &mut Arena, catalog: &Catalog, pieces: usize) -> Vec<Buffer<u8>> {
    let bytes = disk::buffer_bytes(piece_bytes(catalog));
    (0..RING.min(pieces)).map(|_| arena.take(bytes)).collect()
}

/// The host's memory that [`Uploader::load`] takes, and then gives back.
pub fn loading_bytes(catalog: &Catalog) -> u64 {
    Arena::measure(|arena| ring(arena, catalog, RING)) + (RING * STACK_BYTES) as u64
}

pub struct Uploader(Link);

impl Uploader {
    pub fn new(gpu: &mut Gpu, staging: &[Region]) -> Result<Self> {
        Ok(Self(Link::new(gpu, staging)?))
    }

    /// Fills some matrices from the disk.
    pub fn load(
        &mut self,
        gpu: &mut Gpu,
        (disks, catalog): (&Arc<[Disk]>, &Catalog),
        matrices: impl Iterator<Item = (Extent, Matrix)> + Clone,
    ) -> Result<()> {
        let all = matrices.flat_map(|(extent, target)| {
            pieces(&extent)
                .map(move |rows| (extent.slice(rows.start, rows.len()), target.slice(rows)))
        });
        let chunks: Vec<_> = all.clone().map(|(extent, _)| extent).collect();
        let ring = Arena::allocate(Pages::Huge, |arena| ring(arena, catalog, chunks.len()))?;
        let mut stream = Stream::new(disks, chunks, ring)?;
        for (index, (_, target)) in all.enumerate() {
            stream.wait_for(index)?;
            self.0.send(gpu, &target, |pinned| pinned.copy_from_slice(stream.current().1))?;
        }
        Ok(())
    }

    /// Starts to fill `target` from the `bytes` of `extent`, after the GPU's work so far.
    pub fn send(
        &mut self,
        (gpu, pool): (&mut Gpu, &mut Pool),
        target: &Matrix,
        extent: &Extent,
        bytes: &[u8],
    ) -> Result<()> {
        for rows in pieces(extent) {
            let parts = bytes[rows.start * extent.row_bytes()..rows.end * extent.row_bytes()]
                .chunks(COPY_BYTES);
            self.0.send(gpu, &target.slice(rows), |pinned| {
                pool.for_each(pinned.chunks_mut(COPY_BYTES).zip(parts), |(to, from)| {
                    to.copy_from_slice(from)
                });
            })?;
        }
        Ok(())
    }
}
