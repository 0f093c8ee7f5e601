//! Deciding which weights stay in memory.
//!
//! A byte of a dense matrix saves a read on every token, and a byte of the expert cache only on
//! some, so the dense matrices come first.

use super::disk::buffer_bytes;
use super::{Catalog, ExpertWeights, Extent, SizeClass, cache, readers, stream};

/// Streamed rows are read in chunks of about this size.
const CHUNK_BYTES: usize = 1 << 20;
/// The fewest and the most chunks in the ring.
const RING: (usize, usize) = (2, 16);

/// Where every weight goes under a budget.
#[derive(Clone, Debug)]
pub struct Placement {
    /// For each dense matrix, the leading rows that stay in memory.
    pub(super) resident: Vec<Extent>,
    /// Their other rows, in the order of use.
    pub(super) streamed: Vec<Extent>,
    pub(super) ring_chunks: usize,
    /// Empty if every expert is resident, or if there are none.
    pub classes: Vec<SizeClass>,
    pub(super) resident_experts: Vec<ExpertWeights>,
}

impl Placement {
    /// The placement that takes the least memory.
    pub fn smallest(catalog: &Catalog) -> Self {
        Self::streaming(catalog, 1.0, RING.0, SizeClass::all(&catalog.experts, 0))
    }

    pub fn all_resident(catalog: &Catalog) -> Self {
        Self {
            resident_experts: catalog.experts.clone(),
            ..Self::streaming(catalog, 0.0, 0, vec![])
        }
    }

    /// Every dense matrix is resident, and the experts have the fewest slots.
    #[cfg(test)]
    pub fn paging_experts(catalog: &Catalog) -> Self {
        Self::streaming(catalog, 0.0, 0, SizeClass::all(&catalog.experts, 0))
    }

    /// The placement that reads least within `bytes`, or else the smallest.
    pub fn within(catalog: &Catalog, bytes: u64) -> Self {
        let fits = |placement: &Self| placement.bytes() <= bytes;
        let all = Self::all_resident(catalog);
        if fits(&all) {
            return all;
        }
        let spare = bytes.saturating_sub(Self::smallest(catalog).bytes());
        // Reads overlap only if they have somewhere to land, so a little goes to that first.
        let landing = (spare / 16).min((RING.1 * CHUNK_BYTES) as u64);
        let ring =
            (RING.0 + (landing / buffer_bytes(largest_chunk(catalog)) as u64) as usize).min(RING.1);
        let with_share = |share| {
            Self::streaming(catalog, share, ring, SizeClass::all(&catalog.experts, landing))
        };
        let (mut too_little, mut enough) = (0.0, if fits(&with_share(0.0)) { 0.0 } else { 1.0 });
        while enough - too_little > 1e-5 {
            let middle = (too_little + enough) / 2.0;
            *if fits(&with_share(middle)) { &mut enough } else { &mut too_little } = middle;
        }
        let placement = with_share(enough);
        let left = bytes.saturating_sub(placement.bytes());
        let extra = placement.cache_bytes() - Self::smallest(catalog).cache_bytes() + left;
        Self { classes: SizeClass::all(&catalog.experts, extra), ..placement }
    }

    /// Streams `share` of the dense bytes, spread evenly so that the disk works all through a pass.
    /// Routers are the last to stream, because prefetching runs them out of their turn.
    fn streaming(
        catalog: &Catalog,
        share: f64,
        ring_chunks: usize,
        classes: Vec<SizeClass>,
    ) -> Self {
        let (mut resident, mut streamed, mut owed) = (Vec::new(), Vec::new(), [0.0; 2]);
        let shares = others_then_routers(catalog, share);
        for (id, matrix) in catalog.dense.iter().enumerate() {
            let kind = usize::from(catalog.routers.binary_search(&id).is_ok());
            let (share, owed) = (shares[kind], &mut owed[kind]);
            let (mut kept, step) = (matrix.rows, chunk_rows(matrix));
            *owed += share * matrix.bytes() as f64;
            while kept > 0 && (*owed > 0.0 || share == 1.0) {
                let rows = (kept - 1) % step + 1;
                kept -= rows;
                *owed -= (rows * matrix.row_bytes()) as f64;
            }
            resident.push(matrix.slice(0, kept));
            let firsts = (kept..matrix.rows).step_by(step);
            streamed.extend(firsts.map(|first| matrix.slice(first, step.min(matrix.rows - first))));
        }
        Self {
            ring_chunks: ring_chunks.min(streamed.len()),
            resident,
            streamed,
            classes,
            resident_experts: vec![],
        }
    }

    /// Every extent that is read once and kept: the dense ones, then three for each layer of experts.
    pub(super) fn kept(&self) -> impl Iterator<Item = Extent> {
        self.resident
            .iter()
            .copied()
            .chain(self.resident_experts.iter().flat_map(ExpertWeights::tensors))
    }

    pub(super) fn ring_buffer_bytes(&self) -> usize {
        buffer_bytes(self.streamed.iter().map(Extent::bytes).max().unwrap_or(0))
    }

    pub fn resident_bytes(&self) -> u64 {
        self.kept().map(|extent| kept_buffer_bytes(&extent) as u64).sum()
    }

    pub fn ring_bytes(&self) -> u64 {
        let stacks = stream::THREADS.min(self.ring_chunks) * readers::STACK_BYTES;
        (self.ring_chunks * self.ring_buffer_bytes()
            + stacks
            + self.streamed.len() * stream::Stream::CHUNK_BYTES) as u64
    }

    pub fn cache_bytes(&self) -> u64 {
        let stacks =
            if self.classes.is_empty() { 0 } else { cache::THREADS * readers::STACK_BYTES };
        self.classes.iter().map(|class| class.slots as u64 * class.slot_bytes()).sum::<u64>()
            + stacks as u64
    }

    pub fn bytes(&self) -> u64 {
        self.resident_bytes() + self.ring_bytes() + self.cache_bytes()
    }

    /// The experts that the cache holds, or `None` if none is paged.
    pub fn slots(&self) -> Option<usize> {
        SizeClass::total_slots(&self.classes)
    }

    /// The dense bytes that every token reads from the disk.
    pub fn streamed_bytes(&self) -> u64 {
        self.streamed.iter().map(|chunk| chunk.bytes() as u64).sum()
    }
}

pub(super) fn kept_buffer_bytes(extent: &Extent) -> usize {
    if extent.rows == 0 { 0 } else { buffer_bytes(extent.bytes()) }
}

/// Turns a share of all dense bytes into a share of each kind, taking no router while others are left.
fn others_then_routers(catalog: &Catalog, share: f64) -> [f64; 2] {
    let all: f64 = catalog.dense.iter().map(|matrix| matrix.bytes() as f64).sum();
    let routers: f64 = catalog.routers.iter().map(|&id| catalog.dense[id].bytes() as f64).sum();
    let kept = (1.0 - share) * all;
    if kept < routers { [1.0, 1.0 - kept / routers] } else { [share * all / (all - routers), 0.0] }
}

fn chunk_rows(matrix: &Extent) -> usize {
    let tile = nibmul_kernels::Kernels::ROW_TILE;
    (CHUNK_BYTES / matrix.row_bytes() / tile).max(1) * tile
}

fn largest_chunk(catalog: &Catalog) -> usize {
    let bytes = |matrix: &Extent| chunk_rows(matrix).min(matrix.rows) * matrix.row_bytes();
    catalog.dense.iter().map(bytes).max().unwrap_or(0)
}
