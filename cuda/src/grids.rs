//! The grids of the IQ formats, in the form that `kernels/formats/grids.cuh` reads.

use nibmul_kernels::Format;

use crate::raw;
use crate::{Gpu, Region, Result};

/// The kernels copy and place grids in pieces of this many bytes.
pub(crate) const PIECE_BYTES: usize = 16;

impl raw::GridCopy {
    /// Puts `grid` at byte `at` of a block's dynamic shared memory.
    pub fn new(grid: Region, at: usize) -> Self {
        let [at, pieces] = [at, grid.bytes].map(|bytes| (bytes / PIECE_BYTES) as i32);
        Self { from: grid.address, at, pieces }
    }
}

/// The kernels' `Grid`: a piece with the levels, and then a word for each entry.
fn words(format: Format) -> Option<Vec<u32>> {
    let (levels, entries) = format.grid()?;
    let level = |field: u16| levels.get(usize::from(field)).map_or(0, |&level| level as u8);
    // Fields of four bits become the bytes that they stand for, and those of two become nibbles.
    let word = |&entry: &u16| match levels.len() > 4 {
        true => u32::from_le_bytes([0, 4, 8, 12].map(|at| level(entry >> at & 15))),
        false => (0..8).map(|i| u32::from(entry >> (2 * i) & 3) << (4 * i)).sum(),
    };
    let head = [u32::from_le_bytes([0, 1, 2, 3].map(level)), 0, 0, 0];
    Some(head.into_iter().chain(entries.iter().map(word)).collect())
}

impl Gpu {
    /// All grids together take under 32 KiB, so they go up whether or not a model needs them.
    pub(crate) fn upload_grids(&mut self) -> Result<()> {
        let grids: Vec<_> =
            Format::ALL.iter().filter_map(|&format| Some((format, words(format)?))).collect();
        let regions: Vec<_> = self.allocate(|arena| {
            grids.iter().map(|(_, words)| arena.take_words(words.len())).collect()
        })?;
        for ((format, words), region) in grids.iter().zip(regions) {
            self.upload(region, bytemuck::cast_slice(words))?;
            self.grids.push((*format, region));
        }
        Ok(())
    }

    pub(crate) fn grid(&self, format: Format) -> Option<Region> {
        self.grids.iter().find(|grid| grid.0 == format).map(|grid| grid.1)
    }
}
