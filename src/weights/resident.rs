//! Weights that stay in memory: mapped when there is no budget, and read when there is one.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;

use memmap2::Mmap;

use super::disk::{self, BLOCK, Disk};
use super::{Catalog, Extent};
use crate::error::{Error, Result};
use crate::sys::{self, Buffer};

pub type Kept = (Extent, Buffer<u8>);

pub enum Resident {
    /// One mapping for each shard.
    Mapped(Vec<Mmap>),
    /// One buffer for each extent of [`Placement::kept`](super::Placement::kept).
    Read(Vec<Kept>),
}

impl Resident {
    pub fn map(catalog: &Catalog) -> Result<Self> {
        let map = |(path, &end): (&PathBuf, &u64)| {
            let mapping = File::open(path)
                .and_then(|file| sys::map_file(&file))
                .map_err(Error::io("map", path))?;
            if (mapping.len() as u64) < end { Err(disk::truncated(path, end)) } else { Ok(mapping) }
        };
        catalog.shards.iter().zip(&catalog.ends).map(map).collect::<Result<_>>().map(Self::Mapped)
    }

    pub fn read(disks: &[Disk], mut buffers: Vec<Kept>) -> Result<Self> {
        fill(disks, &mut buffers)?;
        Ok(Self::Read(buffers))
    }

    /// The bytes of `extent`, which lies within kept extent number `kept`.
    pub fn bytes(&self, kept: usize, extent: &Extent) -> &[u8] {
        match self {
            _ if extent.rows == 0 => &[],
            Self::Mapped(shards) => {
                &shards[extent.shard][extent.offset as usize..][..extent.bytes()]
            }
            Self::Read(buffers) => {
                let (whole, buffer) = &buffers[kept];
                &disk::contents(buffer, whole)[(extent.offset - whole.offset) as usize..]
                    [..extent.bytes()]
            }
        }
    }
}

/// Fills each buffer with its extent.
pub(super) fn fill(disks: &[Disk], buffers: &mut [Kept]) -> Result<()> {
    const PIECE: usize = 4 << 20;
    const THREADS: usize = 4;
    let pieces = buffers.iter_mut().flat_map(|(extent, buffer)| {
        let (shard, end) = (extent.shard, extent.offset + extent.bytes() as u64);
        let starts = (extent.offset - extent.offset % BLOCK as u64..end).step_by(PIECE);
        starts.zip(buffer.chunks_mut(PIECE)).map(move |(start, piece)| (shard, start..end, piece))
    });
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().ok()?.next();
    let work = || -> Result<()> {
        while let Some((shard, range, piece)) = next() {
            disks[shard].read(piece, range.start, PIECE.min((range.end - range.start) as usize))?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        // If a helper cannot start, the others do its share.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..THREADS).filter_map(spawn).collect();
        let results =
            helpers.into_iter().map(|helper| helper.join().expect("reading does not panic"));
        std::iter::once(work()).chain(results).collect::<Result<()>>()
    })
}
