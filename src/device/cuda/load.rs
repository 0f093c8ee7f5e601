//! Setting the GPU's memory aside, and filling it.

use std::sync::Arc;

use nibmul_cuda::Gpu;

use super::feed::{Fed, Feed};
use super::layout::{self, Memories, Resident, Workspace};
use super::pager::Pager;
use super::upload::Uploader;
use super::{Cuda, Needs};
use crate::error::Result;
use crate::weights::SizeClass;
use crate::weights::disk::Disk;

impl Cuda {
    /// With no `classes`, every expert is resident.
    pub fn load(
        mut gpu: Gpu,
        needs: &Needs<'_>,
        classes: &[SizeClass],
        keep_table: bool,
    ) -> Result<Self> {
        let Needs { catalog, demands, capacity } = *needs;
        let (memories, work, resident, shelves) = gpu.allocate(|carver| {
            let (memories, work) = (Memories::new(carver, needs), Workspace::new(carver, needs));
            let resident = Resident::new(carver, catalog);
            (memories, work, resident, layout::shelves(carver, &catalog.banks, classes))
        })?;
        gpu.prepare(&work.scratch)?;
        memories.caches.iter().chain([&memories.states]).try_for_each(|&all| gpu.zero(all))?;

        let disks: Arc<[Disk]> =
            catalog.shards.iter().map(|path| Disk::open(path)).collect::<Result<_>>()?;
        catalog.forget_header(&disks[0]);
        let mut feed = Feed::new(&mut gpu, &disks, needs, keep_table)?;
        for (extent, &region) in catalog.vectors.iter().zip(&resident.vectors) {
            gpu.upload(region, bytemuck::cast_slice(&feed.read_vector(extent)?))?;
        }
        let mut uploader = Uploader::new(&mut gpu, &disks, catalog, work.staging)?;
        for (extent, &region) in catalog.dense.iter().zip(&resident.dense) {
            uploader.request(*extent, layout::matrix_in(region, extent));
        }
        for shelf in shelves.iter().filter(|_| classes.is_empty()) {
            for expert in 0..shelf.bank.count {
                let parts = shelf.bank.expert(expert).into_iter().zip(shelf.matrices(expert));
                parts.for_each(|(extent, target)| uploader.request(extent, target));
            }
        }
        uploader.finish(&mut gpu)?;
        gpu.finish()?;

        let (pager, idle_uploader) = match classes.is_empty() {
            true => (None, Some(uploader)),
            false => {
                let choices = capacity.batch * demands.experts_used;
                (Some(Pager::new(uploader, &shelves, classes, choices)), None)
            }
        };
        Ok(Self {
            gpu,
            feed,
            pager,
            _idle_uploader: idle_uploader,
            memories,
            work,
            resident,
            shelves,
            demands: demands.clone(),
            capacity,
            spans: Vec::with_capacity(capacity.sequences),
            fed: Fed::default(),
            projected: Default::default(),
            tokens: 0,
            norm: None,
            replays: false,
            resident_hits: 0,
        })
    }
}
