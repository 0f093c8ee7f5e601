//! Fitting a plan into one memory, by giving up snapshots and batch size.

use super::{Options, Plan};
use crate::error::{Error, Result};

/// Under a budget, the default batch takes at most this share of what could hold weights.
const BATCH_SHARE: u64 = 6;
/// The same, for snapshots beyond the fewest.
const SNAPSHOT_SHARE: u64 = 8;

/// What one memory, the host's or a GPU's, is asked to hold.
pub(super) struct Weighing<'a> {
    /// All but the weights that can be paged, with batches of a given size.
    pub fixed: &'a dyn Fn(&Plan, usize) -> u64,
    /// The least that those weights take, and the most.
    pub least: u64,
    pub resident: u64,
}

impl Plan {
    /// Settles the host's budget. If there is one, returns what it leaves for weights.
    pub(super) fn fit_host(
        &mut self,
        options: &Options,
        available: Option<u64>,
        weighing: &Weighing<'_>,
        place: &str,
    ) -> Result<Option<u64>> {
        self.minimum = self.minimum_for(options, weighing);
        // A machine that is filled to the last byte swaps, or ends the process.
        let usable = available.map(|bytes| bytes - bytes / 10);
        let wanted = (weighing.fixed)(self, self.batch) + weighing.resident;
        self.budget = self.budget.or(usable.filter(|&usable| wanted > usable));
        let Some(budget) = self.budget else { return Ok(None) };
        if budget < self.minimum {
            let whence = if options.memory.is_none() {
                " (the budget is what this machine has free)"
            } else {
                ""
            };
            let task = format!("run this model {place}with --ctx {}{whence}", self.context);
            return Err(Error::BudgetTooSmall { task, budget, minimum: self.minimum });
        }
        self.shrink(options, weighing, budget);
        Ok(Some(budget - (weighing.fixed)(self, self.batch)))
    }

    fn least_batch(&self, options: &Options) -> usize {
        options.sharing.least_batch.clamp(self.sequences, self.batch)
    }

    pub(super) fn minimum_for(&self, options: &Options, weighing: &Weighing<'_>) -> u64 {
        let least = Self { snapshots: options.sharing.snapshots.0, ..self.clone() };
        (weighing.fixed)(&least, self.least_batch(options)) + weighing.least
    }

    /// Lowers the snapshots and the batch to suit a `budget` of at least the minimum.
    pub(super) fn shrink(&mut self, options: &Options, weighing: &Weighing<'_>, budget: u64) {
        let (fixed, least_batch) = (weighing.fixed, self.least_batch(options));
        let minimum = self.minimum_for(options, weighing);
        let (least_fixed, spare) = (minimum - weighing.least, budget - minimum);
        let beside_weights = budget.saturating_sub(weighing.resident);
        let allowed = (least_fixed + spare / SNAPSHOT_SHARE).max(beside_weights);
        while fixed(self, least_batch) > allowed {
            self.snapshots -= 1;
        }
        let with_snapshots = fixed(self, least_batch);
        let spare = spare - (with_snapshots - least_fixed);
        let for_batch = if options.batch.is_some() { spare } else { spare / BATCH_SHARE };
        let allowed = (with_snapshots + for_batch).max(beside_weights);
        let (mut fits, mut too_many) = (least_batch, self.batch + 1);
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            *if fixed(self, middle) <= allowed { &mut fits } else { &mut too_many } = middle;
        }
        self.batch = fits;
    }
}
