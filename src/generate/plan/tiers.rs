//! How much of a model's weights a plan puts on the GPU, in RAM and on the disk.

use std::fmt;

use super::Plan;
use crate::size::Size;
use crate::weights::Catalog;

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Tier {
    pub dense_bytes: u64,
    /// How many it has room for. Which ones those are changes as the model runs.
    pub experts: usize,
    pub expert_bytes: u64,
}

/// A weight that two of these have counts for the faster.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Tiers {
    pub gpu: Tier,
    pub ram: Tier,
    pub disk: Tier,
}

impl Tier {
    pub fn bytes(&self) -> u64 {
        self.dense_bytes + self.expert_bytes
    }
}

impl Plan {
    pub fn tiers(&self, catalog: &Catalog) -> Tiers {
        let dense: u64 = catalog.dense.iter().map(|matrix| matrix.bytes() as u64).sum();
        let experts: usize = catalog.experts.iter().map(|layer| layer.count).sum();
        let bytes: usize = catalog.experts.iter().map(|it| it.count * it.expert_bytes()).sum();
        // Each size of expert has the same share of slots, so the mean size is near enough.
        let tier = |dense_bytes, count: usize| Tier {
            dense_bytes,
            experts: count,
            expert_bytes: (bytes as u128 * count as u128 / experts.max(1) as u128) as u64,
        };
        let gpu = self
            .gpu
            .as_ref()
            .map(|gpu| tier(gpu.dense_bytes, gpu.slots.unwrap_or(experts).min(experts)));
        let gpu = gpu.unwrap_or_default();
        let left = experts - gpu.experts;
        let in_ram = self.placement.slots().unwrap_or(left).min(left);
        let disk = tier(self.placement.streamed_bytes(), left - in_ram);
        Tiers { gpu, ram: tier(dense - gpu.dense_bytes - disk.dense_bytes, in_ram), disk }
    }
}

/// As `5.9 GiB on the GPU, 11.2 GiB in RAM`.
impl fmt::Display for Tiers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(self.gpu, "on the GPU"), (self.ram, "in RAM"), (self.disk, "on the disk")];
        let used = all.iter().filter(|(tier, _)| tier.bytes() > 0);
        let parts: Vec<_> =
            used.map(|(tier, place)| format!("{} {place}", Size(tier.bytes()))).collect();
        formatter.write_str(&parts.join(", "))
    }
}
