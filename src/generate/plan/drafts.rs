//! Whether a plan has room to draft with the model's MTP block, and with how much of its head.

use super::Plan;
use super::account::Part;
use super::host::Planner;
use super::workload::Workload;
use crate::error::{Error, Result, fail};
use crate::generate::draft::{MAX_BATCH, MOST_DRAFTS};
use crate::generate::{Options, Sharing};

/// If a model does not fit whole, the block takes at most one part in this many of the spare memory.
const MTP_SHARE: u64 = 4;

impl Planner<'_> {
    /// Adds the block to the `plain` plan, if it is asked for or if there is room for it.
    pub fn with_drafts(&self, plain: Result<Plan>) -> Result<Plan> {
        let is_required = self.options.mtp == Some(true);
        let blocks = match &self.spec.mtp {
            Err(why) if is_required => return Err(Error::Unsupported(why.clone())),
            Ok(blocks) if self.options.mtp.unwrap_or(!self.options.draft) => blocks,
            _ => return plain,
        };
        let Sharing { sequences, min_batch, scores_drafts, .. } = self.options.sharing;
        let draft_rows = ((1 + MOST_DRAFTS) * sequences).min(MAX_BATCH);
        let sharing = Sharing { min_batch: min_batch.max(draft_rows), ..self.options.sharing };
        let options = &Options { sharing, ..self.options.clone() };
        let same_device = plain.as_ref().ok().filter(|_| is_required).map(|it| it.gpu.is_some());
        let with = |block: usize| {
            let wanted = Workload { draft_rows, ..self.wanted };
            let planner = Planner { options, wanted, mtp: Some(&blocks[block]), ..*self };
            let plan = planner.on_chosen_device()?;
            // Another device has other bits, and drafts must not change the answer.
            if same_device.is_some_and(|on_gpu| on_gpu != plan.gpu.is_some()) {
                fail!(
                    Unsupported,
                    "the MTP block would move the model to {}: name that device, or do not require drafts",
                    plan.device_name()
                );
            }
            Ok(Plan { mtp: Some((blocks[block].clone(), !is_required)), ..plan })
        };
        let plain = match plain {
            // The refusal must name the minimum of the plan that was asked for.
            Err(_) if is_required || scores_drafts => return with(usize::from(!scores_drafts)),
            plain => plain?,
        };
        let roomy = |block| with(block).ok().filter(|plan: &Plan| plan.has_room_beside(&plain));
        match (scores_drafts, is_required) {
            (true, _) => with(0),
            (false, true) => roomy(0).map_or_else(|| with(1), Ok),
            // The smallest budget does without the block.
            (false, false) => Ok(match roomy(0).or_else(|| roomy(1)) {
                Some(mut plan) => {
                    plan.minimum = plain.minimum;
                    for (gpu, plain) in plan.gpu.iter_mut().zip(&plain.gpu) {
                        (gpu.minimum, gpu.host_minimum) = (plain.minimum, plain.host_minimum);
                    }
                    plan
                }
                None => plain,
            }),
        }
    }
}

impl Plan {
    /// Whether the block costs this plan's weights little, compared with the `plain` one's.
    fn has_room_beside(&self, plain: &Self) -> bool {
        let (Workload { batch, snapshots, .. }, before) = (self.workload, plain.workload);
        let is_affordable = match (&self.gpu, &plain.gpu) {
            (Some(gpu), Some(before)) => {
                let (bytes, spare) =
                    (gpu.account.bytes_of(Part::MtpBlock), before.budget - before.minimum);
                let is_small = !before.is_whole && bytes <= spare / MTP_SHARE;
                (gpu.is_whole || is_small) && gpu.takes_margin == before.takes_margin
            }
            (None, None) if plain.is_short_of_memory() => {
                let spare = plain.budget.map_or(0, |budget| budget - plain.minimum);
                self.host.bytes_of(Part::MtpBlock) <= spare / MTP_SHARE
            }
            (None, None) => !self.is_short_of_memory(),
            _ => false,
        };
        let keeps_workload = 2 * batch >= before.batch && snapshots >= before.snapshots;
        is_affordable
            && keeps_workload
            && self.workload.most_drafts(1) > 0
            && self.budget.is_some() == plain.budget.is_some()
    }
}
