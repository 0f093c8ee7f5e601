//! Where the weights lie in the GPU's memory, and the buffers through which others pass.

use nibmul_cuda::{ExpertSlots, GpuArena, Matrix, Region};

use super::layout::{matrix_bytes, matrix_in};
use super::split::{Home, Split, transit_slots};
use super::upload;
use crate::weights::{Catalog, Dense, ExpertWeights, Extent, Vector};

/// The dense matrices and the vectors, in the catalog's order.
pub struct Resident {
    pub homes: Vec<Home>,
    /// A matrix that is on the host has no bytes here.
    pub dense: Vec<Region>,
    pub vectors: Vec<Region>,
}

impl Resident {
    pub fn new(arena: &mut GpuArena, catalog: &Catalog, split: &Split) -> Self {
        let bytes = |(extent, &home)| if home == Home::Gpu { matrix_bytes(extent) } else { 0 };
        let dense = catalog.dense.iter().zip(&split.homes).map(bytes);
        Self {
            homes: split.homes.clone(),
            dense: dense.map(|bytes| arena.take(bytes)).collect(),
            vectors: catalog.vectors.iter().map(|it| arena.take_words(it.floats())).collect(),
        }
    }

    pub fn vector(&self, vector: Vector) -> Region {
        self.vectors[vector.0]
    }

    pub fn has(&self, dense: &Dense) -> bool {
        self.homes[dense.id] == Home::Gpu
    }

    pub fn matrix(&self, dense: &Dense) -> Matrix {
        self.rows_of(dense, 0, (self.dense[dense.id], dense.extent.rows))
    }

    /// So many `rows` of a matrix from the `first` on, which lie in `region`.
    pub fn rows_of(&self, dense: &Dense, first: usize, (region, rows): (Region, usize)) -> Matrix {
        let [scale, bias] = [dense.scale, dense.bias].map(|it| Some(self.vector(it?)));
        let bias = bias.map(|bias| bias.rows(first..first + rows, 1));
        matrix_in(region, &dense.extent.slice(first, rows)).with(scale, bias).clamped(dense.limits)
    }
}

/// The bytes of the gate, up and down matrices that share one slot.
pub fn slot_bytes(weights: &ExpertWeights) -> [usize; 3] {
    weights.expert(0).map(|extent| matrix_bytes(&extent).next_multiple_of(GpuArena::ALIGNMENT))
}

/// The slots that one layer's experts lie in. Under paging, layers of a size share theirs.
#[derive(Clone, Copy)]
pub struct LayerSlots {
    region: Region,
    pub weights: ExpertWeights,
    /// Under paging, the number that the cache's tier has for the first of these.
    pub first: usize,
    /// The slots that the cache uses, and those after them that experts only pass through.
    pub cached: usize,
    pub transit: usize,
}

impl LayerSlots {
    /// One for each layer of experts.
    pub fn all(arena: &mut GpuArena, catalog: &Catalog, split: &Split) -> Vec<Self> {
        let mut take = |sizes: [usize; 3], slots| arena.take(sizes.iter().sum::<usize>() * slots);
        let (classes, cached) = (&split.classes, split.cached_classes());
        let pools: Vec<_> =
            classes.iter().map(|class| take(class.buffer_bytes, class.slots)).collect();
        let slots = |&weights: &ExpertWeights| {
            let sizes = slot_bytes(&weights);
            match classes.iter().position(|class| class.buffer_bytes == sizes) {
                Some(at) => Self {
                    region: pools[at],
                    weights,
                    first: cached[..at].iter().map(|class| class.slots).sum(),
                    cached: cached[at].slots,
                    transit: transit_slots(&classes[at]),
                },
                None => {
                    let (region, cached) = (take(sizes, weights.count), weights.count);
                    Self { region, weights, first: 0, cached, transit: 0 }
                }
            }
        };
        catalog.experts.iter().map(slots).collect()
    }

    /// What a kernel needs to find the experts. Without a `table`, each has the slot of its number.
    pub fn by_table(&self, table: Option<Region>) -> ExpertSlots {
        let slot_bytes = slot_bytes(&self.weights).iter().sum();
        ExpertSlots { all: self.region, slot_bytes, slot_of: table }
    }

    /// The gate, up and down matrices in one slot.
    pub fn matrices(&self, slot: usize) -> [Matrix; 3] {
        let sizes = slot_bytes(&self.weights);
        let mut end = slot * sizes.iter().sum::<usize>();
        std::array::from_fn(|part| {
            end += sizes[part];
            matrix_in(self.region.slice(end - sizes[part]..end), &self.weights.expert(0)[part])
        })
    }
}

/// What weights from the host pass through.
pub struct Passage {
    /// Pieces arrive here, as the file has them.
    pub staging: Vec<Region>,
    /// A dense matrix, or some of its rows, lies here while a batch is multiplied by it.
    pub transit: Region,
}

impl Passage {
    pub fn new(arena: &mut GpuArena, catalog: &Catalog, split: &Split) -> Self {
        let in_transit = |extent: &Extent| {
            matrix_bytes(
                &extent.slice(0, extent.rows.min(split.depth * upload::piece_rows(extent))),
            )
        };
        let on_host = catalog.dense.iter().zip(&split.homes).filter(|it| *it.1 != Home::Gpu);
        let piece_bytes = upload::piece_bytes(catalog);
        Self {
            staging: (0..split.depth).map(|_| arena.take(piece_bytes)).collect(),
            transit: arena.take(on_host.map(|(extent, _)| in_transit(extent)).max().unwrap_or(0)),
        }
    }
}
