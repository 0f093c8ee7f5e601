//! A program for a GPU, and what it needs there and on the host, worked out without either.

use nibmul_cuda::{GpuArena, Link, Region};

use super::feed::Feed;
use super::handover;
use super::host::SlotTables;
use super::layout::{State, Workspace};
use super::resident::{LayerSlots, Passage, Resident, slot_bytes};
use super::split::{Home, Movable, Split};
use super::steps::{Lowering, Step};
use super::support::check_support;
use super::upload;
use crate::device::ContextParams;
use crate::device::cpu::{Helper, HelperSizes};
use crate::device::lookup::TableLookup;
use crate::error::Result;
use crate::program::{Program, Schedule};
use crate::weights::{Catalog, Extent, SizeClass, Weights, disk};

/// Up to about this many tokens, the CPU multiplies by a weight in less time than its upload takes.
const HOST_TOKENS: usize = 32;
/// The most pieces that an upload runs ahead, and the share of the spare memory that they may take.
const MOST_DEPTH: usize = 32;
const DEPTH_SHARE: u64 = 16;

pub struct CudaProgram<'a> {
    pub(super) program: &'a Program,
    pub(super) catalog: &'a Catalog,
    pub(super) schedule: Schedule<Step>,
    movables: Vec<Movable>,
    pub(in crate::device) host_tokens: usize,
}

impl<'a> CudaProgram<'a> {
    /// Refuses the shapes that only the CPU's kernels take.
    pub fn new(program: &'a Program, catalog: &'a Catalog) -> Result<Self> {
        check_support(program, catalog)?;
        let mut lowering = Lowering::new(program, true);
        let schedule = Schedule::new(program, |ops, steps| lowering.lower(ops, steps));
        let movables = Movable::list(program, &schedule);
        Ok(Self { program, catalog, schedule, movables, host_tokens: HOST_TOKENS })
    }

    /// The same with nothing fused, and a buffer for each value.
    #[cfg(test)]
    pub fn plain(program: &'a Program, catalog: &'a Catalog) -> Self {
        let mut lowering = Lowering::new(program, false);
        let schedule = Schedule::without_sharing(program, |ops, steps| lowering.lower(ops, steps));
        Self { program, catalog, schedule, movables: vec![], host_tokens: 0 }
    }

    /// The GPU's memory for the KV caches and the recurrent states.
    pub fn state_bytes(&self, params: &ContextParams) -> u64 {
        GpuArena::measure(|arena| State::new(arena, self.program, params))
    }

    /// That for activations, which is more if the host `helps`.
    pub fn scratch_bytes(&self, params: &ContextParams, helps: bool) -> u64 {
        GpuArena::measure(|arena| {
            (self.workspace(arena, params), helps.then(|| self.host_regions(arena, params)))
        })
    }

    /// That for the dense weights, for the experts, and for uploads to pass through.
    pub fn weight_bytes(&self, split: &Split) -> [u64; 3] {
        [
            GpuArena::measure(|arena| Resident::new(arena, self.catalog, split)),
            GpuArena::measure(|arena| LayerSlots::all(arena, self.catalog, split)),
            GpuArena::measure(|arena| Passage::new(arena, self.catalog, split)),
        ]
    }

    /// What the dense weights take if all are resident.
    pub fn dense_bytes(&self) -> u64 {
        GpuArena::measure(|arena| {
            Resident::new(arena, self.catalog, &Split::all_resident(self.catalog))
        })
    }

    pub fn bytes_of(&self, split: &Split) -> u64 {
        self.weight_bytes(split).iter().sum()
    }

    /// The split that takes the least of the GPU.
    pub fn smallest_split(&self) -> Split {
        self.split(self.movables.len(), 1, 0)
    }

    /// The split that leaves the most on the GPU within `bytes`, or else the smallest.
    pub fn split_within(&self, bytes: u64) -> Split {
        let all = Split::all_resident(self.catalog);
        if self.bytes_of(&all) <= bytes {
            return all;
        }
        let spare = bytes.saturating_sub(self.bytes_of(&self.smallest_split()));
        // A piece takes room on its arrival, and again in transit.
        let ahead = spare / DEPTH_SHARE / (2 * upload::piece_bytes(self.catalog)) as u64;
        let depth = (1 + ahead as usize).min(MOST_DEPTH);
        let is_too_large = |&moved: &usize| self.bytes_of(&self.split(moved, depth, 0)) > bytes;
        let moved = match is_too_large(&0) {
            true => Vec::from_iter(0..self.movables.len()).partition_point(is_too_large),
            false => 0,
        };
        match bytes.checked_sub(self.bytes_of(&self.split(moved, depth, 0))) {
            Some(left) => self.split(moved, depth, left),
            None => self.smallest_split(),
        }
    }

    /// So many movables are on the host, and the experts have `extra` bytes beyond the fewest slots.
    fn split(&self, moved: usize, depth: usize, extra: u64) -> Split {
        let mut homes = vec![Home::Gpu; self.catalog.dense.len()];
        for Movable { ids, home } in &self.movables[..moved] {
            ids.iter().for_each(|&id| homes[id] = *home);
        }
        Split {
            homes,
            classes: SizeClass::sized_by(slot_bytes, &self.catalog.experts, extra),
            depth,
        }
    }

    /// The host's buffers, without any weights. If it helps, it does so on so many `threads`.
    pub fn host_bytes(&self, params: &ContextParams, threads: Option<usize>) -> u64 {
        // Each matrix's place in the queue for loading, or the tables of the GPU's tier.
        const PER_EXPERT: usize = 256;
        let experts: usize = self.catalog.experts.iter().map(|layer| layer.count).sum();
        let helping = threads.map_or(0, |threads| {
            Helper::bytes(self.program, self.helper_sizes(params), threads)
                + self.handover_sizes(params).host_bytes()
                + Weights::fixed_bytes(self.catalog)
        });
        (Link::host_bytes(upload::piece_bytes(self.catalog)) + PER_EXPERT * experts) as u64
            + Feed::host_bytes(self.program, self.catalog, params)
            + TableLookup::bytes(self.program, params)
            + helping
    }

    /// What the host needs while the GPU is filled. Its own weights are loaded only afterwards.
    pub fn loading_bytes(&self) -> u64 {
        upload::loading_bytes(self.catalog)
    }

    /// What it takes to keep the embeddings on the host, rather than read a row for each token.
    pub fn table_bytes(&self) -> u64 {
        disk::buffer_bytes(self.program.embed().table.bytes()) as u64
    }

    pub(super) fn workspace(&self, arena: &mut GpuArena, params: &ContextParams) -> Workspace {
        let header_words = Feed::header_words(self.program, params);
        Workspace::new(
            arena,
            self.program,
            self.catalog,
            &self.schedule.layout,
            params,
            header_words,
        )
    }

    pub(super) fn host_regions(
        &self,
        arena: &mut GpuArena,
        params: &ContextParams,
    ) -> ([Region; 2], SlotTables) {
        (self.handover_sizes(params).regions(arena), SlotTables::new(arena, self.catalog))
    }

    /// The matrices of each feed-forward block, or else of the head, that the CPU could compute.
    fn for_cpu(&self) -> impl Iterator<Item = Vec<&Extent>> {
        let movables = self.movables.iter().filter(|movable| movable.home == Home::Cpu);
        movables.map(|movable| movable.ids.iter().map(|&id| &self.catalog.dense[id]).collect())
    }

    pub(super) fn helper_sizes(&self, params: &ContextParams) -> HelperSizes {
        let gate_rows =
            |matrices: Vec<&Extent>| if let [gate, _, _] = matrices[..] { gate.rows } else { 0 };
        let hidden = self.for_cpu().map(gate_rows).max().unwrap_or(0);
        HelperSizes { batch: params.batch, tokens: params.batch.min(self.host_tokens), hidden }
    }

    fn handover_sizes(&self, params: &ContextParams) -> handover::Sizes {
        let tokens = self.helper_sizes(params).tokens;
        let dense = self.for_cpu().map(|matrices| match matrices[..] {
            [gate, _, down] => [gate.columns, down.rows].map(|width| tokens * width),
            _ => [matrices[0].columns, matrices[0].rows]
                .map(|width| tokens.min(params.logit_rows) * width),
        });
        let experts = self.program.moes().map(|moe| {
            let (choices, weights) = (tokens * moe.used, &moe.weights);
            let to_host =
                (tokens * weights.up.first.columns + choices).max(params.batch * moe.used);
            [to_host, handover::first_output(choices) + choices * weights.down.first.rows]
        });
        handover::Sizes::largest(dense.chain(experts))
    }
}
