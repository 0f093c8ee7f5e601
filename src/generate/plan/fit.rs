//! Fitting a workload into one memory, by giving up what only makes it faster.

use super::account::Account;
use super::workload::Workload;
use crate::generate::Options;

/// Under a budget, the default batch takes at most one part in this many of what could hold weights.
const BATCH_SHARE: u64 = 6;
/// The same goes for snapshots beyond the fewest, and for splitting attention by position.
const SNAPSHOT_SHARE: u64 = 8;

/// A paged prompt reads or uploads the weights once for each batch, so it wants longer batches.
#[derive(Clone, Copy)]
pub(super) struct PagedBatch {
    pub most: usize,
    /// It takes at most one part in this many of what could hold weights, but for the `reserved` bytes.
    pub share: u64,
    pub reserved: u64,
}

/// What one memory, the host's or a GPU's, is asked to hold.
pub(super) struct Footprint<'a> {
    /// All but the weights that can be paged.
    pub fixed: &'a dyn Fn(&Workload) -> Account,
    /// The least that those weights can take, and what they take when all are resident.
    pub least_weights: u64,
    pub all_weights: u64,
    pub paged_batch: Option<PagedBatch>,
}

impl Footprint<'_> {
    pub fn fixed_bytes(&self, workload: &Workload) -> u64 {
        (self.fixed)(workload).total()
    }

    /// The smallest budget that works. Every command and the library get their minimum from here.
    pub fn minimum(&self, wanted: &Workload, options: &Options) -> u64 {
        self.fixed_bytes(&least(wanted, options)) + self.least_weights
    }

    /// Sets the drafts, the snapshots and the batch to suit a `budget` of at least the minimum.
    pub fn shrink(&self, wanted: &Workload, options: &Options, budget: u64) -> Workload {
        let mut least = least(wanted, options);
        let drafting = Workload { draft_rows: wanted.draft_rows, ..least };
        if self.fixed_bytes(&drafting) + self.least_weights <= budget {
            least = drafting;
        }
        let least_fixed = self.fixed_bytes(&least);
        let spare = budget - least_fixed - self.least_weights;
        let beside_weights = budget.saturating_sub(self.all_weights);

        let allowed = (least_fixed + spare / SNAPSHOT_SHARE).max(beside_weights);
        let mut fits = Workload { snapshots: wanted.snapshots, ..least };
        while self.fixed_bytes(&fits) > allowed {
            fits.snapshots -= 1;
        }
        let splitting = Workload { splits_positions: wanted.splits_positions, ..fits };
        if self.fixed_bytes(&splitting) <= allowed {
            fits = splitting;
        }

        let with_snapshots = self.fixed_bytes(&fits);
        let spare = spare - (with_snapshots - least_fixed);
        let for_batch = if options.batch.is_some() { spare } else { spare / BATCH_SHARE };
        let allowed = (with_snapshots + for_batch).max(beside_weights);
        let usual = self.grow_batch(fits, wanted.batch, allowed);
        match self.paged_batch {
            Some(PagedBatch { most, share, reserved })
                if self.fixed_bytes(&usual) > beside_weights =>
            {
                self.grow_batch(
                    usual,
                    most,
                    with_snapshots + spare.saturating_sub(reserved) / share,
                )
            }
            _ => usual,
        }
    }

    /// Raises the batch towards `most`, while the fixed bytes stay within what is `allowed`.
    fn grow_batch(&self, mut fits: Workload, most: usize, allowed: u64) -> Workload {
        let mut too_many = most + 1;
        while too_many > fits.batch + 1 {
            let middle = Workload { batch: fits.batch.midpoint(too_many), ..fits };
            if self.fixed_bytes(&middle) <= allowed {
                fits = middle
            } else {
                too_many = middle.batch
            }
        }
        fits
    }
}

/// The workload with all given up that can be.
fn least(wanted: &Workload, options: &Options) -> Workload {
    let batch = options.sharing.min_batch.clamp(wanted.sequences, wanted.batch);
    let snapshots = if wanted.recurrent { options.sharing.min_snapshots } else { 0 };
    // With a single row, n-grams make no drafts.
    let drafts_ngrams = options.draft && options.mtp != Some(true);
    let draft_rows = if drafts_ngrams { wanted.draft_rows.min(1) } else { wanted.draft_rows };
    Workload { batch, snapshots, draft_rows, splits_positions: false, ..*wanted }
}

#[cfg(test)]
mod tests {
    use super::super::account::Part;
    use super::*;

    #[test]
    fn ngram_drafts_are_no_part_of_the_minimum_and_come_back_once_they_fit() {
        let fixed = |workload: &Workload| {
            Account::default().with(Part::Scratch, 100 * workload.params().draft_rows as u64)
        };
        let footprint =
            Footprint { fixed: &fixed, least_weights: 0, all_weights: 9999, paged_batch: None };
        let mut options = Options { draft: true, ..Options::default() };
        options.sharing.min_batch = 32;
        let wanted = Workload {
            context: 64,
            batch: 32,
            draft_rows: 16,
            cache_type: nibmul_kernels::CacheType::F16,
            splits_positions: true,
            sequences: 1,
            snapshots: 0,
            recurrent: false,
        };
        assert_eq!(footprint.minimum(&wanted, &options), 100);
        let drafts = |budget| footprint.shrink(&wanted, &options, budget).most_drafts(1);
        assert_eq!([100, 1599, 1600].map(drafts), [0, 0, 15]);
    }
}
