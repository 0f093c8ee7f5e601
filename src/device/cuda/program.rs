//! A program for a GPU: what it needs there and on the host, worked out without either, and loading it.

use std::sync::Arc;

use nibmul_cuda::{Gpu, GpuArena, KvShape, Matrix, Routing};

use super::executor::Executor;
use super::feed::Feed;
use super::layout::{self, Resident, State, Workspace};
use super::pager::Pager;
use super::steps::{Lowering, Step};
use super::upload::Uploader;
use crate::device::ContextParams;
use crate::device::lookup::TableLookup;
use crate::error::{Result, fail};
use crate::program::{Op, Program, Schedule};
use crate::weights::disk::{self, Disk};
use crate::weights::{Catalog, SizeClass};

pub struct CudaProgram<'a> {
    program: &'a Program,
    catalog: &'a Catalog,
    schedule: Schedule<Step>,
}

impl<'a> CudaProgram<'a> {
    /// Refuses the shapes that only the CPU's kernels take.
    pub fn new(program: &'a Program, catalog: &'a Catalog) -> Result<Self> {
        check_support(program, catalog)?;
        let mut lowering = Lowering::new(program, true);
        let schedule = Schedule::new(program, |ops, steps| lowering.lower(ops, steps));
        Ok(Self { program, catalog, schedule })
    }

    /// The same with nothing fused, and a buffer for each value.
    #[cfg(test)]
    pub fn plain(program: &'a Program, catalog: &'a Catalog) -> Self {
        let mut lowering = Lowering::new(program, false);
        let schedule = Schedule::without_sharing(program, |ops, steps| lowering.lower(ops, steps));
        Self { program, catalog, schedule }
    }

    /// The GPU's memory for the KV caches and the recurrent states.
    pub fn state_bytes(&self, params: &ContextParams) -> u64 {
        GpuArena::measure(|arena| State::new(arena, self.program, params))
    }

    pub fn scratch_bytes(&self, params: &ContextParams) -> u64 {
        GpuArena::measure(|arena| self.workspace(arena, params))
    }

    pub fn dense_bytes(&self) -> u64 {
        GpuArena::measure(|arena| Resident::new(arena, self.catalog))
    }

    /// With no `classes`, every expert is resident.
    pub fn expert_bytes(&self, classes: &[SizeClass]) -> u64 {
        GpuArena::measure(|arena| layout::layer_slots(arena, &self.catalog.experts, classes))
    }

    /// The fewest slots for paging, and as many more as `extra` bytes hold.
    pub fn slots_within(&self, extra: u64) -> Vec<SizeClass> {
        SizeClass::sized_by(layout::slot_bytes, &self.catalog.experts, extra)
    }

    /// The host's buffers, without the embeddings.
    pub fn host_bytes(&self, params: &ContextParams) -> u64 {
        // The policy's and the pager's tables, and each matrix's place in the queue.
        const PER_EXPERT: usize = 256;
        let experts: usize = self.catalog.experts.iter().map(|layer| layer.count).sum();
        Uploader::host_bytes(self.catalog)
            + Feed::host_bytes(self.program, self.catalog, params)
            + TableLookup::bytes(self.program, params)
            + (PER_EXPERT * experts) as u64
    }

    /// What it takes to keep the embeddings on the host, rather than read a row for each token.
    pub fn table_bytes(&self) -> u64 {
        disk::buffer_bytes(self.program.embed().table.bytes()) as u64
    }

    fn workspace(&self, arena: &mut GpuArena, params: &ContextParams) -> Workspace {
        let header_words = Feed::header_words(self.program, params);
        let room = (header_words, Uploader::piece_bytes(self.catalog));
        Workspace::new(arena, self.program, self.catalog, &self.schedule.layout, params, room)
    }

    /// Sets the GPU's memory aside and fills it. With no `classes`, every expert is resident.
    pub(super) fn upload(
        self,
        mut gpu: Gpu,
        params: &ContextParams,
        classes: &[SizeClass],
        keep_table: bool,
    ) -> Result<(Schedule<Step>, Executor)> {
        let Self { program, catalog, .. } = self;
        let (state, work, resident, slots) = gpu.allocate(|arena| {
            let (state, work) = (State::new(arena, program, params), self.workspace(arena, params));
            let resident = Resident::new(arena, catalog);
            (state, work, resident, layout::layer_slots(arena, &catalog.experts, classes))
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
        let mut feed = Feed::new(&mut gpu, &disks, program, catalog, params, keep_table)?;
        for (vector, &region) in catalog.vectors.iter().zip(&resident.vectors) {
            gpu.upload(region, bytemuck::cast_slice(&feed.read_vector(vector)?))?;
        }
        let mut uploader = Uploader::new(&mut gpu, &disks, catalog, work.staging)?;
        for (extent, &region) in catalog.dense.iter().zip(&resident.dense) {
            uploader.request(*extent, layout::matrix_in(region, extent));
        }
        for layer in slots.iter().filter(|_| classes.is_empty()) {
            for expert in 0..layer.weights.count {
                let parts = layer.weights.expert(expert).into_iter().zip(layer.matrices(expert));
                parts.for_each(|(extent, target)| uploader.request(extent, target));
            }
        }
        uploader.finish(&mut gpu)?;
        gpu.finish()?;

        let choices = params.batch * program.largest_moe(|moe| moe.used);
        let (pager, _idle_uploader) = match classes.is_empty() {
            true => (None, Some(uploader)),
            false => (Some(Pager::new(uploader, &slots, classes, choices)), None),
        };
        let executor = Executor {
            gpu,
            feed,
            pager,
            _idle_uploader,
            state,
            work,
            resident,
            slots,
            params: *params,
            resident_hits: 0,
        };
        Ok((self.schedule, executor))
    }
}

fn check_support(program: &Program, catalog: &Catalog) -> Result<()> {
    for extent in catalog.matrices() {
        let (format, rows, columns) = (extent.format, extent.rows, extent.columns);
        if !Matrix::is_supported(format, rows, columns) {
            fail!(Unsupported, "the GPU's kernels cannot take {rows} rows of {columns} {format}");
        }
    }
    let (most_used, most_experts) = (Routing::MOST_USED, Routing::MOST_EXPERTS);
    for op in program.ops() {
        match op {
            Op::Route(route)
                if route.logits.width > most_experts || route.out.ids.width > most_used =>
            {
                fail!(
                    Unsupported,
                    "the GPU's kernels choose at most {most_used} of {most_experts} experts"
                )
            }
            Op::Route(route)
                if route.router.balance.is_some_and(|it| it.groups > Routing::MOST_GROUPS) =>
            {
                fail!(
                    Unsupported,
                    "the GPU's kernels take at most {} groups of experts",
                    Routing::MOST_GROUPS
                )
            }
            Op::Linear(linear) if linear.groups() > 1 => {
                let (groups, rows) = (linear.groups(), linear.out.width / linear.groups());
                if groups > most_experts || !rows.is_multiple_of(Matrix::TILE_ROWS) {
                    fail!(
                        Unsupported,
                        "the GPU's kernels cannot take {groups} heads of {rows} rows"
                    );
                }
                if linear.matrix.scale.is_some() {
                    fail!(
                        Unsupported,
                        "the GPU's kernels cannot apply a `.scale` to a matrix for each head"
                    );
                }
            }
            Op::Attention(op)
                if op.blocks.is_some()
                    && op.attention.latent.is_none()
                    && op.attention.head_size > KvShape::MOST_SPARSE_SIZE =>
            {
                let size = op.attention.head_size;
                fail!(Unsupported, "the GPU's kernels have no sparse attention for heads of {size}")
            }
            Op::Attention(op)
                if op.compressed.is_some() && !op.attention.head_size.is_multiple_of(32) =>
            {
                let size = op.attention.head_size;
                fail!(
                    Unsupported,
                    "the GPU's kernels have no compressed attention for heads of {size}"
                )
            }
            Op::Scan(op) if !nibmul_cuda::Scan::KEY_SIZES.contains(&op.scan.key_size) => {
                fail!(
                    Unsupported,
                    "the GPU's kernels have no recurrent state of size {}",
                    op.scan.key_size
                )
            }
            Op::Indexer(op) if !layout::index_shape(&op.indexer, 0).is_supported() => {
                fail!(Unsupported, "the GPU's kernels have no indexer {} wide", op.queries.width)
            }
            Op::DeltaNet(op) if !layout::delta_shape(&op.net).is_supported() => {
                fail!(
                    Unsupported,
                    "the GPU's kernels have no delta net of size {}",
                    op.net.head_size
                )
            }
            Op::RmsNorm { x, groups, .. }
                if !(x.width / groups).is_multiple_of(Matrix::COLUMN_STEP) =>
            {
                fail!(Unsupported, "the GPU's kernels have no norm of width {}", x.width / groups)
            }
            _ => {}
        }
    }
    Ok(())
}
