//! Placement on the host: settling its budget, and which weights stay in its memory.

use nibmul_kernels::Kernels;

use super::account::{Account, Part};
use super::fit::{Footprint, PagedBatch};
use super::workload::Workload;
use super::{PROGRAM_BYTES, Plan, TEXT_ROOM_PER_POSITION};
use crate::device::cpu::CpuProgram;
use crate::error::{Error, Result};
use crate::generate::draft::Mtp;
use crate::generate::options::Choice;
use crate::generate::{ModelSpec, Options, sample};
use crate::model::MtpBlock;
use crate::setting::Setting;
use crate::weights::{Placement, Weights};

/// A sequence's history and answer, as tokens and as text.
const BYTES_PER_POSITION: u64 = 64;

/// The share of the spare memory for a batch beyond the usual, since decode wants it for experts.
const PAGED_BATCH_SHARE: u64 = 12;

/// What every way of placing a model starts from.
#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub spec: &'a ModelSpec,
    pub options: &'a Options,
    /// The memory that the machine has free, if that is known.
    pub available: Option<u64>,
    pub kernels: Kernels,
    pub threads: usize,
    pub wanted: Workload,
    /// The longest batch for a model that is paged.
    pub paged_batch: usize,
    /// The block that drafts, if one does.
    pub mtp: Option<&'a MtpBlock>,
}

impl Planner<'_> {
    pub fn on_chosen_device(&self) -> Result<Plan> {
        match self.options.device_choice()? {
            #[cfg(feature = "cuda")]
            Choice::Cuda(index) => self.on_gpu(index),
            #[cfg(feature = "cuda")]
            Choice::Auto => self.on_best_device(),
            Choice::Cpu => self.on_cpu(0),
        }
    }

    /// A machine that is filled to the last byte swaps, or ends the process.
    pub fn usable(&self) -> Option<u64> {
        self.available.map(|bytes| bytes - bytes / 10)
    }

    /// What the host holds whichever device computes. `driver_bytes` are for NVIDIA's driver.
    pub fn common_parts(&self, driver_bytes: u64) -> Account {
        let (Workload { context, sequences, .. }, options) = (self.wanted, self.options);
        let sequence = BYTES_PER_POSITION * context as u64
            + (sample::BYTES_PER_TOKEN * self.spec.model.vocabulary_len()) as u64;
        let text = TEXT_ROOM_PER_POSITION * context as u64 + sequences as u64 * sequence;
        let program = PROGRAM_BYTES + options.sharing.server_bytes + options.reserved.min(1 << 60);
        let parts = Account::default()
            .with(Part::Program, program)
            .with(Part::Text, self.spec.header_bytes + text);
        parts.with_any(Part::GpuDriver, (driver_bytes > 0).then_some(driver_bytes))
    }

    /// A plan whose workload fits the host's budget, and whose account still lacks the weights.
    /// `place` is empty, or says where else the model runs.
    pub fn fit_host(
        &self,
        wanted: &Workload,
        footprint: &Footprint<'_>,
        place: &str,
    ) -> Result<Plan> {
        let minimum = footprint.minimum(wanted, self.options);
        let unlimited = footprint.fixed_bytes(wanted) + footprint.all_weights;
        let budget = self.options.memory.or(self.usable().filter(|&usable| unlimited > usable));
        if let Some(budget) = budget.filter(|&budget| budget < minimum) {
            let whence = match self.options.memory {
                None => " (the budget is what this machine has free)",
                Some(_) => "",
            };
            let context = Setting::ContextOf(wanted.context);
            let task = format!("run this model {place}with {context}{whence}");
            return Err(Error::BudgetTooSmall { task, budget, minimum });
        }
        let workload =
            budget.map_or(*wanted, |budget| footprint.shrink(wanted, self.options, budget));
        Ok(Plan {
            kernels: self.kernels,
            threads: self.threads,
            workload,
            budget,
            minimum,
            host: (footprint.fixed)(&workload),
            placement: Placement::all_resident(&self.spec.catalog),
            gpu: None,
            mtp: None,
            note: None,
            reserved: self.options.reserved,
        })
    }

    pub fn on_cpu(&self, driver_bytes: u64) -> Result<Plan> {
        let (catalog, program) = (&self.spec.catalog, CpuProgram::new(&self.spec.model.program));
        let all_weights = Placement::all_resident(catalog).bytes();
        let mtp = self.mtp.map(|block| (block, CpuProgram::new(&block.program)));
        let fixed = |workload: &Workload| {
            let mtp_bytes = mtp.as_ref().map(|(block, program)| {
                let params = &workload.mtp_params();
                program.state_bytes(params)
                    + program.scratch_bytes(params, self.threads)
                    + Weights::fixed_bytes(&block.catalog)
                    + Placement::all_resident(&block.catalog).bytes()
                    + Mtp::bytes(block, params)
            });
            let params = workload.params();
            let scratch =
                program.scratch_bytes(&params, self.threads) + Weights::fixed_bytes(catalog);
            self.common_parts(driver_bytes)
                .with(Part::KvCache, program.state_bytes(&params))
                .with(Part::Scratch, scratch)
                .with_any(Part::MtpBlock, mtp_bytes)
        };
        let least_weights = Placement::smallest(catalog).bytes().min(all_weights);
        // A dense model has so much arithmetic for each byte that the usual batch hides its reads.
        let paged_batch =
            Some(PagedBatch { most: self.paged_batch, share: PAGED_BATCH_SHARE, reserved: 0 })
                .filter(|_| !catalog.experts.is_empty());
        let footprint = Footprint { fixed: &fixed, least_weights, all_weights, paged_batch };

        let mut plan = self.fit_host(&self.wanted, &footprint, "")?;
        if let Some(bytes) = plan.unassigned_bytes() {
            plan.placement = Placement::within(catalog, bytes);
        }
        plan.host = plan
            .host
            .with(Part::ResidentWeights, plan.placement.resident_bytes())
            .with(Part::StreamBuffers, plan.placement.ring_bytes())
            .with(Part::ExpertCache, plan.placement.cache_bytes());
        Ok(plan)
    }
}
