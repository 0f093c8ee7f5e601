//! What a model needs of a GPU and of its host, worked out without either.

use nibmul_cuda::{Carver, Matrix, Routing};

use super::feed::Feed;
use super::layout::{self, Memories, Resident, Workspace};
use super::upload::Uploader;
use crate::device::{Capacity, Demands, Memory};
use crate::error::{Result, fail};
use crate::weights::{Catalog, SizeClass};

#[derive(Clone, Copy)]
pub struct Needs<'a> {
    pub catalog: &'a Catalog,
    pub demands: &'a Demands,
    pub capacity: Capacity,
}

impl Needs<'_> {
    /// Refuses the shapes that only the CPU's kernels take.
    pub fn check(&self) -> Result<()> {
        let Self { catalog, demands, .. } = self;
        if catalog.has_scales {
            fail!(
                Unsupported,
                "the GPU's kernels cannot apply the `.scale` tensors beside this model's matrices"
            );
        }
        for extent in layout::matrices(catalog) {
            let (format, rows, columns) = (extent.format, extent.rows, extent.columns);
            if !Matrix::is_supported(format, rows, columns) {
                fail!(
                    Unsupported,
                    "the GPU's kernels cannot take {rows} rows of {columns} {format}"
                );
            }
        }
        if demands.experts > Routing::MOST_EXPERTS || demands.experts_used > Routing::MOST_USED {
            let (used, experts) = (Routing::MOST_USED, Routing::MOST_EXPERTS);
            fail!(Unsupported, "the GPU's kernels choose at most {used} of {experts} experts");
        }
        for layer in &demands.layers {
            if let Memory::State(net) = layer
                && !layout::delta_shape(net).is_supported()
            {
                fail!(Unsupported, "the GPU's kernels have no delta net of size {}", net.size);
            }
        }
        Ok(())
    }

    /// All that is on the GPU but the experts.
    pub fn fixed_parts(&self) -> [(&'static str, u64); 3] {
        [
            ("kv_cache", Carver::measure(|carver| Memories::new(carver, self))),
            ("scratch", Carver::measure(|carver| Workspace::new(carver, self))),
            ("dense_weights", Carver::measure(|carver| Resident::new(carver, self.catalog))),
        ]
    }

    /// With no `classes`, every expert is resident.
    pub fn expert_bytes(&self, classes: &[SizeClass]) -> u64 {
        Carver::measure(|carver| layout::shelves(carver, &self.catalog.banks, classes))
    }

    /// The fewest slots for paging, and as many more as `extra` bytes hold.
    pub fn slots_within(&self, extra: u64) -> Vec<SizeClass> {
        SizeClass::sized_by(layout::slot_bytes, &self.catalog.banks, extra)
    }

    /// The host's buffers, without the embeddings.
    pub fn host_bytes(&self) -> u64 {
        // The policy's and the pager's tables, and each matrix's place in the queue.
        const PER_EXPERT: usize = 256;
        let experts: usize = self.catalog.banks.iter().map(|bank| bank.count).sum();
        Uploader::host_bytes(self.catalog) + Feed::host_bytes(self) + (PER_EXPERT * experts) as u64
    }

    /// What it takes to keep the embeddings on the host, rather than read a row for each token.
    pub fn table_bytes(&self) -> u64 {
        crate::weights::disk::buffer_bytes(self.demands.embeddings.bytes()) as u64
    }
}
