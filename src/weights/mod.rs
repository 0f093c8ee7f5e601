//! Where the weights are, and getting them to the kernels in time.

pub mod cache;
mod catalog;
pub mod disk;
mod placement;
pub mod readers;
mod resident;
mod rows;
mod stream;
mod tensors;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use nibmul_kernels::Matrix;

use cache::{Buffers, Cache, Expert, ExpertMap, Ram};
pub use cache::{CacheStats, SizeClass, Wave};
pub use catalog::{Catalog, Found};
use disk::Disk;
pub use placement::Placement;
use resident::Kept;
pub use resident::Resident;
pub use rows::RowReader;
pub use stream::Stream;
pub use tensors::{Dense, ExpertMatrices, ExpertPart, ExpertWeights, Extent, Vector, VectorSource};

use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};

/// What has been asked of the disk since loading, and where that has left the experts.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub experts: CacheStats,
    /// The bytes of the experts that were missed. Reading ahead in vain adds nothing to it.
    pub missed_bytes: u64,
    /// The bytes of dense matrices that were streamed.
    pub streamed_bytes: u64,
    pub expert_map: ExpertMap,
}

pub struct Weights {
    disks: Arc<[Disk]>,
    resident: Resident,
    vectors: Vec<Vec<f32>>,
    /// For each dense matrix, its resident rows and the index of its first streamed chunk.
    dense: Vec<(Extent, usize)>,
    experts: Vec<ExpertWeights>,
    stream: Option<Stream>,
    pub cache: Cache,
    /// Takes the rows that are read singly.
    row_buffer: Buffer<u8>,
    /// Each layer that has a list here records its choices in it.
    pub trace: Vec<Vec<u32>>,
}

impl Weights {
    /// The memory that is needed whatever the placement.
    pub fn fixed_bytes(catalog: &Catalog) -> u64 {
        // The policy's and the cache's tables.
        const PER_EXPERT: usize = 32;
        let vectors: usize = catalog.vectors.iter().map(|vector| 4 * vector.floats()).sum();
        let experts: usize = catalog.experts.iter().map(|layer| layer.count).sum();
        (vectors + PER_EXPERT * experts + row_buffer_bytes(catalog)) as u64
    }

    /// Maps the whole model if there is no `placement`.
    pub fn load(catalog: &Catalog, placement: Option<&Placement>) -> Result<Self> {
        let disks = catalog.shards.iter().map(|path| Disk::open(path)).collect::<Result<_>>()?;
        Self::load_from(disks, catalog, placement)
    }

    fn load_from(
        disks: Arc<[Disk]>,
        catalog: &Catalog,
        placement: Option<&Placement>,
    ) -> Result<Self> {
        let mut weights = Self {
            resident: if placement.is_none() {
                Resident::map(catalog)?
            } else {
                Resident::Read(vec![])
            },
            vectors: Vec::new(),
            dense: catalog.dense.iter().map(|extent| (*extent, 0)).collect(),
            experts: catalog.experts.clone(),
            stream: None,
            cache: Cache::new(&catalog.experts),
            row_buffer: Arena::allocate(Pages::Small, |arena| {
                arena.take(row_buffer_bytes(catalog))
            })?,
            trace: Vec::new(),
            disks,
        };
        if let Some(placement) = placement {
            weights.place(catalog, placement)?;
        }
        for vector in &catalog.vectors {
            let values = vector.load(|extent, values| weights.read_singly(extent, values))?;
            weights.vectors.push(values);
        }
        Ok(weights)
    }

    fn place(&mut self, catalog: &Catalog, placement: &Placement) -> Result<()> {
        let (kept, ring, slots) = Arena::allocate(Pages::Huge, |arena| buffers(arena, placement))?;
        catalog.forget_header(&self.disks[0]);
        self.resident = Resident::read(&self.disks, kept)?;
        let mut chunk = 0;
        for (entry, resident) in self.dense.iter_mut().zip(&placement.resident) {
            let mut rows_left = entry.0.rows - resident.rows;
            *entry = (*resident, chunk);
            while rows_left > 0 {
                rows_left -= placement.streamed[chunk].rows;
                chunk += 1;
            }
        }
        if !placement.streamed.is_empty() {
            self.stream = Some(Stream::new(&self.disks, placement.streamed.clone(), ring)?);
        }
        if !placement.classes.is_empty() {
            self.cache.ram =
                Some(Ram::new(&self.disks, &catalog.experts, &placement.classes, slots)?);
        }
        Ok(())
    }

    fn read_singly(&mut self, extent: &Extent, values: &mut [f32]) -> Result<()> {
        if let Resident::Mapped(_) = self.resident {
            extent.format.dequantize(self.resident.bytes(0, extent), values);
            return Ok(());
        }
        self.disks[extent.shard].read_values(&mut self.row_buffer, extent, values)
    }

    pub fn vector(&self, vector: Vector) -> &[f32] {
        &self.vectors[vector.0]
    }

    /// The factor of a dense matrix (`index` 0) or of expert number `index`, which is usually 1.
    pub fn scale(&self, scales: Option<Vector>, index: usize) -> f32 {
        scales.map_or(1.0, |scales| self.vector(scales)[index])
    }

    pub fn disks(&self) -> &Arc<[Disk]> {
        &self.disks
    }

    /// Writes one row of the embeddings. A tied head is the same tensor, and may have it in memory.
    pub fn embedding(&mut self, table: &Extent, token: usize, values: &mut [f32]) -> Result<()> {
        let (row, head) = (table.slice(token, 1), self.dense.len() - 1);
        let resident = self.dense[head].0;
        if token < resident.rows && resident.slice(token, 1) == row {
            row.format.dequantize(self.resident.bytes(head, &row), values);
            return Ok(());
        }
        self.read_singly(&row, values)
    }

    /// The leading rows of a matrix that are in memory: usually all.
    pub fn resident_rows(&self, matrix: &Dense) -> Matrix<'_> {
        let kept = self.dense[matrix.id].0;
        let extent = &kept.slice(0, kept.rows.min(matrix.extent.rows));
        Matrix::new(extent.format, extent.columns, self.resident.bytes(matrix.id, extent))
    }

    pub fn is_resident(&self, matrix: &Dense) -> bool {
        self.dense[matrix.id].0.rows >= matrix.extent.rows
    }

    /// Waits for the `chunk`th run of the rows after the resident ones.
    pub fn wait_for_chunk(&mut self, matrix: &Dense, chunk: usize) -> Result<()> {
        let stream = self.stream.as_mut().expect("rows that are not resident are streamed");
        stream.wait_for(self.dense[matrix.id].1 + chunk)
    }

    /// The rows that were last waited for.
    pub fn streamed_rows(&self) -> Matrix<'_> {
        let (extent, bytes) = self.stream.as_ref().expect("a chunk was waited for").current();
        Matrix::new(extent.format, extent.columns, bytes)
    }

    /// The bytes of one `run` of a matrix's rows: first the resident ones, and then each chunk.
    #[cfg(feature = "cuda")]
    pub fn dense_bytes(&mut self, matrix: &Dense, run: usize) -> Result<&[u8]> {
        let Some(chunk) = run.checked_sub(1) else {
            return Ok(self.resident.bytes(matrix.id, &self.dense[matrix.id].0));
        };
        self.wait_for_chunk(matrix, chunk)?;
        Ok(self.stream.as_ref().expect("a chunk was waited for").current().1)
    }

    /// Announces a layer's `distinct` experts, and the `used` that each token has `chosen`.
    pub fn request(
        &mut self,
        layer: &ExpertWeights,
        distinct: &[usize],
        chosen: &[u32],
        used: usize,
    ) {
        if let Some(trace) = self.trace.get_mut(layer.layer) {
            trace.extend_from_slice(chosen);
        }
        self.cache.request(layer.layer, distinct, chosen, used);
    }

    /// Every whole tensor, or leading part of one, that stays in memory.
    pub fn resident_tensors(&self) -> impl Iterator<Item = (Extent, &[u8])> {
        let experts = self
            .experts
            .iter()
            .filter(|_| self.cache.ram.is_none())
            .flat_map(ExpertWeights::tensors);
        let kept = self.dense.iter().map(|(extent, _)| *extent).chain(experts);
        kept.enumerate().map(|(index, extent)| (extent, self.resident.bytes(index, &extent)))
    }

    /// Lets weights that would be read stay in `bytes` that the plan set aside for something else.
    /// As in the plan, dense rows come first.
    pub fn lend(&mut self, bytes: u64) -> Result<()> {
        self.stream.iter_mut().try_for_each(|stream| stream.borrow(&self.disks, bytes))?;
        self.cache.lend(bytes - self.stream.as_ref().map_or(0, Stream::borrowed))
    }

    /// Takes back all of that but `bytes`.
    pub fn reclaim(&mut self, bytes: u64) {
        self.stream.iter_mut().for_each(|stream| stream.repay(bytes));
        self.cache.reclaim(bytes - self.stream.as_ref().map_or(0, Stream::borrowed));
    }

    /// Whether it is worth running `router` early. One that streams cannot be run out of its turn.
    pub fn wants_prefetch(&self, router: &Dense) -> bool {
        self.cache.ram.is_some() && self.is_resident(router)
    }

    /// One matrix of an expert in the current wave.
    pub fn expert(&self, layer: &ExpertWeights, index: usize, part: ExpertPart) -> Matrix<'_> {
        let extent = layer.part(part).first;
        Matrix::new(extent.format, extent.columns, self.expert_bytes(layer, index, part))
    }

    pub fn expert_bytes(&self, layer: &ExpertWeights, index: usize, part: ExpertPart) -> &[u8] {
        let extent = &layer.expert(index)[part as usize];
        let kept = self.dense.len() + 3 * layer.layer + layer.tensor_of(part);
        match &self.cache.ram {
            Some(ram) => {
                disk::contents(ram.buffer(Expert { layer: layer.layer, index }, part), extent)
            }
            None => self.resident.bytes(kept, extent),
        }
    }

    /// Drops what a pass left unfinished, so that a failed read cannot also fail a later pass.
    pub fn cancel(&mut self) {
        self.stream.iter_mut().for_each(Stream::restart);
        self.cache.cancel();
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            experts: self.cache.stats(),
            missed_bytes: self.cache.ram.as_ref().map_or(0, |ram| ram.missed_bytes),
            streamed_bytes: self.stream.as_ref().map_or(0, |stream| stream.readers.bytes_read),
            expert_map: self.cache.map(),
        }
    }
}

fn row_buffer_bytes(catalog: &Catalog) -> usize {
    disk::buffer_bytes(catalog.largest_single_read())
}

/// The buffers for what is kept, for the stream's ring and for the cache.
fn buffers(arena: &mut Arena, placement: &Placement) -> (Vec<Kept>, Vec<Buffer<u8>>, Vec<Buffers>) {
    let kept = placement
        .kept()
        .map(|extent| (extent, arena.take(placement::kept_buffer_bytes(&extent))))
        .collect();
    let ring =
        (0..placement.ring_chunks).map(|_| arena.take(placement.ring_buffer_bytes())).collect();
    (kept, ring, Buffers::allocate(arena, &placement.classes))
}
