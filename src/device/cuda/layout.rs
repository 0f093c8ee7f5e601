//! Where everything lies in the GPU's memory.

use nibmul_cuda::{Carver, DeltaShape, KvShape, Matrix, Region, Scratch, ScratchSizes};

use super::Needs;
use super::feed::Feed;
use super::upload::Uploader;
use crate::device::{Capacity, Heads, Memory, Recurrence};
use crate::weights::{Bank, Catalog, Dense, Extent, SizeClass};

pub fn kv_shape(heads: &Heads, capacity: &Capacity) -> KvShape {
    let positions = heads.cached_positions(capacity.context, capacity.batch);
    KvShape { query_heads: heads.queries, key_heads: heads.keys, size: heads.size, positions }
}

pub fn delta_shape(net: &Recurrence) -> DeltaShape {
    DeltaShape { key_heads: net.key_heads, value_heads: net.value_heads, size: net.size }
}

/// The widths of a mixer's projections, and of its result.
fn mixer_widths(layer: &Memory) -> ([usize; 4], usize) {
    match layer {
        Memory::Cache(heads) => {
            let (queries, keys) = (heads.queries * heads.size, heads.keys * heads.size);
            ([if heads.gated { 2 * queries } else { queries }, keys, keys, 0], queries)
        }
        Memory::State(net) => {
            let values = net.value_heads * net.size;
            ([net.channels(), values, net.value_heads, net.value_heads], values)
        }
    }
}

fn aligned_words(words: usize) -> usize {
    words.next_multiple_of(Carver::ALIGNMENT / 4)
}

/// Every dense matrix, and those of each layer's first expert.
pub fn matrices(catalog: &Catalog) -> impl Iterator<Item = &Extent> {
    catalog.dense.iter().chain(catalog.banks.iter().flat_map(|bank| &bank.first))
}

fn matrix_bytes(extent: &Extent) -> usize {
    Matrix::bytes(extent.format, extent.rows, extent.columns)
}

/// The dense matrices and the vectors, in the catalog's order.
pub struct Resident {
    pub dense: Vec<Region>,
    pub vectors: Vec<Region>,
}

impl Resident {
    pub fn new(carver: &mut Carver, catalog: &Catalog) -> Self {
        let lens = catalog.vectors.iter().map(|vector| vector.rows * vector.columns);
        Self {
            dense: catalog.dense.iter().map(|extent| carver.take(matrix_bytes(extent))).collect(),
            vectors: lens.map(|len| carver.take_words(len)).collect(),
        }
    }
}

pub fn matrix_in(region: Region, extent: &Extent) -> Matrix {
    Matrix::new(extent.format, extent.rows, extent.columns, region)
}

/// The gate, up and down matrices that share one slot.
pub fn slot_bytes(bank: &Bank) -> [usize; 3] {
    bank.first.map(|extent| matrix_bytes(&extent).next_multiple_of(Carver::ALIGNMENT))
}

/// The slots that one layer's experts lie in. Under paging, layers of a size share theirs.
#[derive(Clone, Copy)]
pub struct Shelf {
    region: Region,
    pub bank: Bank,
    /// The same for layers that share their slots.
    pub number: usize,
}

impl Shelf {
    pub fn slot_bytes(&self) -> usize {
        slot_bytes(&self.bank).iter().sum()
    }

    pub fn matrices(&self, slot: usize) -> [Matrix; 3] {
        let (sizes, mut start) = (slot_bytes(&self.bank), slot * self.slot_bytes());
        std::array::from_fn(|part| {
            start += sizes[part];
            matrix_in(self.region.slice(start - sizes[part]..start), &self.bank.first[part])
        })
    }
}

/// One for each bank. With no `classes`, each has a slot for every expert.
pub fn shelves(carver: &mut Carver, banks: &[Bank], classes: &[SizeClass]) -> Vec<Shelf> {
    let mut take = |sizes: [usize; 3], slots| carver.take(sizes.iter().sum::<usize>() * slots);
    let shared: Vec<_> =
        classes.iter().map(|class| take(class.buffer_bytes, class.slots)).collect();
    let shelf = |&bank: &Bank| {
        let sizes = slot_bytes(&bank);
        match classes.iter().position(|class| class.buffer_bytes == sizes) {
            Some(number) => Shelf { region: shared[number], bank, number },
            None => Shelf { region: take(sizes, bank.count), bank, number: bank.layer },
        }
    };
    banks.iter().map(shelf).collect()
}

/// What the sequences remember.
pub struct Memories {
    /// For each layer, that of every sequence. A delta net's is empty.
    pub caches: Vec<Region>,
    /// Each sequence's or snapshot's recurrent state in turn, all layers together.
    pub states: Region,
    pub state_words: usize,
    /// Where each layer's part of a state starts.
    pub state_starts: Vec<usize>,
}

impl Memories {
    pub fn new(carver: &mut Carver, Needs { demands, capacity, .. }: &Needs<'_>) -> Self {
        let (mut caches, mut state_starts, mut state_words) = (Vec::new(), Vec::new(), 0);
        for layer in &demands.layers {
            let (cache_bytes, words) = match layer {
                Memory::Cache(heads) => (kv_shape(heads, capacity).cache_bytes(), 0),
                Memory::State(net) => (0, delta_shape(net).state_words()),
            };
            caches.push(carver.take(cache_bytes.saturating_mul(capacity.sequences)));
            state_starts.push(state_words);
            state_words += words;
        }
        let states = carver.take_words((capacity.sequences + capacity.snapshots) * state_words);
        Self { caches, states, state_words, state_starts }
    }

    pub fn state(&self, number: usize) -> Region {
        self.states.rows(number..number + 1, self.state_words)
    }
}

/// The activations that `Device` names, each as wide as its widest use, and their helpers.
pub struct Workspace {
    /// What the host sends for each batch. The stream starts out in it.
    pub fed: Region,
    /// Whatever leads away from the stream, one thing at a time: `mixed` at its start with any
    /// `projected` at its end, or the logits, or the outputs on their way to the stream's start.
    pub branch: Region,
    pub likeliest: Region,
    /// For each token.
    pub router_logits: Region,
    pub shared_outputs: Region,
    pub shared_gates: Region,
    /// For each choice.
    pub chosen: Region,
    pub weights: Region,
    pub hidden: Region,
    pub expert_outputs: Region,
    /// For each expert of a layer, under paging.
    pub slots: Region,
    pub staging: Region,
    pub scratch: Scratch,
}

impl Workspace {
    pub fn new(carver: &mut Carver, needs: &Needs<'_>) -> Self {
        let Needs { catalog, demands, capacity } = needs;
        let (batch, choices) = (capacity.batch, capacity.batch * demands.experts_used);
        let shape = |layer: &Memory| match layer {
            Memory::Cache(heads) => Some(kv_shape(heads, capacity)),
            Memory::State(_) => None,
        };
        let for_mixers = demands.layers.iter().map(|layer| {
            let (projected, mixed) = mixer_widths(layer);
            batch * mixed
                + projected.iter().map(|width| aligned_words(batch * width)).sum::<usize>()
        });
        let for_batch = for_mixers.fold(batch * demands.width.max(demands.mixed), usize::max);
        let sizes = ScratchSizes {
            formats: Some(&matrices(catalog).map(|extent| extent.format).collect::<Vec<_>>()),
            tokens: batch,
            columns: demands.width.max(demands.mixed),
            normed_columns: demands.width,
            experts: demands.experts,
            experts_used: demands.experts_used,
            expert_hidden: demands.expert_hidden,
            attention: &demands.layers.iter().filter_map(shape).collect::<Vec<_>>(),
        };
        Self {
            fed: carver.take_words(Feed::words(needs)),
            branch: carver
                .take_words(aligned_words(for_batch.max(capacity.logit_rows * demands.vocabulary))),
            likeliest: carver.take_words(capacity.logit_rows),
            router_logits: carver.take_words(batch * demands.experts),
            shared_outputs: carver.take_words(batch.min(choices) * demands.width),
            shared_gates: carver.take_words(batch),
            chosen: carver.take_words(choices),
            weights: carver.take_words(choices),
            hidden: carver.take_words(choices * demands.expert_hidden),
            expert_outputs: carver.take_words(choices * demands.width),
            slots: carver.take_words(demands.experts),
            staging: carver.take(Uploader::piece_bytes(catalog)),
            scratch: Scratch::new(carver, &sizes),
        }
    }

    /// Where the products of some tokens with up to four matrices go.
    pub fn projected(&self, tokens: usize, matrices: &[&Dense]) -> [Region; 4] {
        let mut end = self.branch.bytes() / 4;
        std::array::from_fn(|index| {
            let words = matrices.get(index).map_or(0, |matrix| tokens * matrix.extent.rows);
            end -= aligned_words(words);
            self.branch.rows(end..end + words, 1)
        })
    }
}
