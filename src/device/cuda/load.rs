//! Setting the GPU's memory aside, and filling it.

use std::sync::Arc;

use nibmul_cuda::Gpu;
use nibmul_kernels::Kernels;

use super::executor::Executor;
use super::feed::Feed;
use super::handover::Handover;
use super::host::Host;
use super::layout::{State, matrix_in};
use super::resident::{LayerSlots, Passage, Resident};
use super::split::{Home, Split};
use super::upload::Uploader;
use super::{Cuda, CudaProgram};
use crate::device::cpu::Helper;
use crate::device::journal::Journal;
use crate::device::{ContextParams, Pool};
use crate::error::Result;
use crate::weights::disk::Disk;
use crate::weights::{Placement, Wave, Weights};

/// What the host brings to a GPU.
pub struct HostShare<'a> {
    /// Whether it holds the embeddings.
    pub keeps_table: bool,
    /// Where the weights that the GPU lacks are. Without this, they are mapped.
    pub placement: Option<&'a Placement>,
    pub kernels: Kernels,
    pub threads: usize,
}

impl CudaProgram<'_> {
    pub fn load(
        self,
        mut gpu: Gpu,
        params: &ContextParams,
        split: &Split,
        share: &HostShare<'_>,
    ) -> Result<Cuda> {
        let (program, catalog) = (self.program, self.catalog);
        let (state, work, host_regions, resident, slots, passage) = gpu.allocate(|arena| {
            (
                State::new(arena, program, params),
                self.workspace(arena, params),
                (!split.is_all_resident()).then(|| self.host_regions(arena, params)),
                Resident::new(arena, catalog, split),
                LayerSlots::all(arena, catalog, split),
                Passage::new(arena, catalog, split),
            )
        })?;
        gpu.prepare(&work.scratch)?;
        for &(groups, table) in &work.group_tables {
            let choices = Vec::from_iter((0..groups as u32).cycle().take(params.batch * groups));
            gpu.upload(table, bytemuck::cast_slice(&choices))?;
        }
        state.kv_caches.iter().chain([&state.recurrent]).try_for_each(|&all| gpu.zero(all))?;

        let disks: Arc<[Disk]> =
            catalog.shards.iter().map(|path| Disk::open(path)).collect::<Result<_>>()?;
        catalog.forget_header(&disks[0]);
        let mut feed = Feed::new(&mut gpu, &disks, program, catalog, params, share)?;
        for (vector, &region) in catalog.vectors.iter().zip(&resident.vectors) {
            gpu.upload(region, bytemuck::cast_slice(&feed.read_vector(vector)?))?;
        }
        let on_gpu = (0..catalog.dense.len()).filter(|&id| split.homes[id] == Home::Gpu);
        let dense =
            on_gpu.map(|id| (catalog.dense[id], matrix_in(resident.dense[id], &catalog.dense[id])));
        let experts = slots.iter().filter(|_| split.classes.is_empty()).flat_map(|layer| {
            let parts = |index| layer.weights.expert(index).into_iter().zip(layer.matrices(index));
            (0..layer.weights.count).flat_map(parts)
        });
        let mut uploader = Uploader::new(&mut gpu, &passage.staging)?;
        uploader.load(&mut gpu, (&disks, catalog), dense.chain(experts))?;
        gpu.finish()?;

        let host = host_regions.map(|(regions, tables)| -> Result<_> {
            let weights = Weights::load(&split.host_catalog(catalog), share.placement)?;
            let (sizes, pool) = (self.helper_sizes(params), Pool::new(share.threads)?);
            Ok(Host {
                helper: Helper::new(program, sizes, share.kernels, pool, weights)?,
                handover: Handover::new(&mut gpu, regions)?,
                uploader,
                transit: passage.transit,
                tables,
                most_tokens: sizes.tokens,
                has_hidden: false,
                candidates: Vec::new(),
                wave: Wave::new(program.largest_moe(|moe| moe.weights.count)),
                classes: split.cached_classes(),
                is_sure: false,
            })
        });
        let executor = Executor {
            host: host.transpose()?,
            gpu,
            feed,
            state,
            work,
            resident,
            slots,
            params: *params,
            journal: Journal::new(program, params),
            repeats: false,
            host_outputs: None,
            resident_hits: 0,
        };
        Ok(Cuda { schedule: self.schedule, executor })
    }
}
