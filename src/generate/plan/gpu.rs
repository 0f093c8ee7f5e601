//! Placement with a GPU: where every byte of it will go, and what the host holds beside it.

use nibmul_cuda::Info;

use super::account::{Account, Part};
use super::fit::{Footprint, PagedBatch};
use super::host::Planner;
use super::workload::Workload;
use super::{Card, GpuPlan, Plan};
use crate::device::cuda::{CudaProgram, Home, Split, unusable};
use crate::error::{Result, fail};
use crate::generate::draft::Mtp;
use crate::model::MtpBlock;
use crate::setting::Setting;
use crate::size::{MIB, Size};
use crate::weights::{Placement, SizeClass};

/// On the GPU, NVIDIA's driver is allowed this much for its context, and for the kernels and graphs.
const CONTEXT_BYTES: u64 = 448 * MIB;
const CODE_BYTES: u64 = 64 * MIB;
/// On the host, it is allowed this much for its libraries and for compiling the PTX.
pub(super) const HOST_DRIVER_BYTES: u64 = 512 * MIB;
/// A model that would fill the GPU leaves this much to the desktop, unless it has a budget.
const DESKTOP_BYTES: u64 = 1024 * MIB;
/// Holding every weight is worth a shorter batch, down to this many tokens.
const SHORT_BATCH: usize = 128;
/// The link is slow beside the GPU's arithmetic, so long batches get a share of the spare memory. A
/// dense model has more arithmetic for each byte, and loses more by each byte that leaves the GPU.
const MOE_BATCH_SHARE: u64 = 6;
const DENSE_BATCH_SHARE: u64 = 24;
/// An integrated GPU leaves the host this share of the spare memory, to read into.
const HOST_SHARE: u64 = 16;

/// What runs on the GPU: the model, and any MTP block, which is all resident.
struct Programs<'a> {
    model: CudaProgram<'a>,
    mtp: Option<(&'a MtpBlock, CudaProgram<'a>)>,
}

impl Programs<'_> {
    /// The GPU's memory but for the model's weights. It takes more if the host `helps`.
    fn on_gpu(&self, workload: &Workload, helps: bool) -> Account {
        let mtp_bytes = self.mtp.as_ref().map(|(block, program)| {
            let (params, weights) =
                (&workload.mtp_params(), program.bytes_of(&Split::all_resident(&block.catalog)));
            CODE_BYTES
                + program.state_bytes(params)
                + program.scratch_bytes(params, false)
                + weights
        });
        Account::default()
            .with(Part::Driver, CONTEXT_BYTES + CODE_BYTES)
            .with(Part::KvCache, self.model.state_bytes(&workload.params()))
            .with(Part::Scratch, self.model.scratch_bytes(&workload.params(), helps))
            .with_any(Part::MtpBlock, mtp_bytes)
    }
}

impl Planner<'_> {
    /// Plans for the GPU in `info`. Without that, only `Options::gpu_memory` limits it.
    pub fn within_gpu(&self, index: usize, info: Option<Info>) -> Result<Plan> {
        let (catalog, wanted, options) = (&self.spec.catalog, &self.wanted, self.options);
        let programs = &Programs {
            model: CudaProgram::new(&self.spec.model.program, catalog)?,
            mtp: self
                .mtp
                .map(|it| CudaProgram::new(&it.program, &it.catalog).map(|program| (it, program)))
                .transpose()?,
        };
        let program = &programs.model;
        let (whole, smallest) = (Split::all_resident(catalog), program.smallest_split());
        let [all_weights, least_weights] = [&whole, &smallest].map(|split| program.bytes_of(split));
        let alone = Footprint {
            fixed: &|it| programs.on_gpu(it, false),
            least_weights: all_weights,
            all_weights,
            paged_batch: None,
        };
        let (share, reserved) = match catalog.experts.is_empty() {
            true => (DENSE_BATCH_SHARE, 0),
            false => (MOE_BATCH_SHARE, program.dense_bytes()),
        };
        let paged_batch = Some(PagedBatch { most: self.paged_batch, share, reserved });
        let helped = Footprint {
            fixed: &|it| programs.on_gpu(it, true),
            least_weights,
            all_weights,
            paged_batch,
        };
        let [least_alone, least_helped] = [&alone, &helped].map(|it| it.minimum(wanted, options));
        let minimum = least_alone.min(least_helped);
        let most = self.gpu_budget(programs, info.as_ref(), minimum)?;

        // The desktop's margin is taken only to run at all, or to hold every weight.
        let is_integrated = info.as_ref().is_some_and(|info| info.is_integrated);
        let has_desktop = options.gpu_memory.is_none() && info.is_some() && !is_integrated;
        let usual = most.saturating_sub(if has_desktop { DESKTOP_BYTES } else { 0 });
        let short = Workload {
            batch: wanted.batch.min(SHORT_BATCH),
            ..alone.shrink(wanted, options, least_alone)
        };
        let for_whole = least_alone.max(alone.fixed_bytes(&short) + all_weights);
        let is_whole = for_whole <= most || most < least_helped;
        let budget = usual.max(if is_whole { for_whole.min(most) } else { least_helped });
        let split_for = |workload: &Workload| match is_whole {
            true => whole.clone(),
            false => program.split_within(budget - helped.fixed_bytes(workload)),
        };
        let account = |split: &Split, workload: &Workload| {
            let [dense, experts, passage] = program.weight_bytes(split);
            programs
                .on_gpu(workload, !split.is_all_resident())
                .with(Part::DenseWeights, dense)
                .with(Part::Experts, experts)
                .with(Part::StreamBuffers, passage)
        };
        let beside = |split: &Split, workload: &Workload| {
            self.beside_gpu(programs, split, workload, &|it| {
                is_integrated.then(|| account(split, it).total())
            })
        };

        // The host may shorten the batch, which leaves the GPU room for more weights.
        let workload = if is_whole { &alone } else { &helped }.shrink(wanted, options, budget);
        let workload = beside(&split_for(&workload), &workload)?.0.workload;
        let split = split_for(&workload);
        let (plan, keeps_table) = beside(&split, &workload)?;
        let on_gpu = catalog.dense.iter().zip(&split.homes).filter(|it| *it.1 == Home::Gpu);
        let gpu = GpuPlan {
            index,
            card: info.map(card),
            budget,
            minimum,
            host_minimum: self.host_minimum(
                programs,
                if least_alone <= least_helped { &whole } else { &smallest },
            ),
            takes_margin: budget > usual,
            is_whole: split.is_all_resident(),
            slots: SizeClass::total_slots(&split.cached_classes()),
            dense_bytes: on_gpu.map(|(matrix, _)| matrix.bytes() as u64).sum(),
            keeps_table,
            account: account(&split, &plan.workload),
            split,
        };
        Ok(Plan { gpu: Some(gpu), ..plan })
    }

    /// The host's memory but for its weights.
    fn host_parts(&self, programs: &Programs<'_>, split: &Split, workload: &Workload) -> Account {
        let (threads, params) =
            ((!split.is_all_resident()).then_some(self.threads), &workload.mtp_params());
        let mtp_bytes = programs.mtp.as_ref().map(|(block, program)| {
            program.host_bytes(params, None) + program.loading_bytes() + Mtp::bytes(block, params)
        });
        self.common_parts(HOST_DRIVER_BYTES)
            .with(Part::Scratch, programs.model.host_bytes(&workload.params(), threads))
            .with_any(Part::MtpBlock, mtp_bytes)
    }

    fn host_minimum(&self, programs: &Programs<'_>, split: &Split) -> u64 {
        let [least_weights, all_weights] = self.host_weights(&programs.model, split);
        let fixed = &|workload: &Workload| self.host_parts(programs, split, workload);
        Footprint { fixed, least_weights, all_weights, paged_batch: None }
            .minimum(&self.wanted, self.options)
    }

    /// The least that those weights take, and what they take when all are resident.
    fn host_weights(&self, program: &CudaProgram<'_>, split: &Split) -> [u64; 2] {
        let catalog = split.host_catalog(&self.spec.catalog);
        let all = Placement::all_resident(&catalog).bytes();
        [Placement::smallest(&catalog).bytes().min(all), all]
            .map(|it| it.max(program.loading_bytes()))
    }

    /// The host's part of the plan, and whether it holds the embeddings.
    fn beside_gpu(
        &self,
        programs: &Programs<'_>,
        split: &Split,
        workload: &Workload,
        integrated: &dyn Fn(&Workload) -> Option<u64>,
    ) -> Result<(Plan, bool)> {
        let program = &programs.model;
        let [least_weights, all] = self.host_weights(program, split);
        let fixed = |workload: &Workload| {
            self.host_parts(programs, split, workload)
                .with_any(Part::IntegratedGpu, integrated(workload))
        };
        let all_weights = all + program.table_bytes();
        let footprint = Footprint { fixed: &fixed, least_weights, all_weights, paged_batch: None };
        let plan = self.fit_host(workload, &footprint, "on the GPU ")?;

        let catalog = split.host_catalog(&self.spec.catalog);
        let room = plan.unassigned_bytes().unwrap_or(u64::MAX);
        let (placement, keeps_table) = (Placement::within(&catalog, room), room >= all_weights);
        let table_bytes = if keeps_table { program.table_bytes() } else { 0 };
        let loading = program.loading_bytes().saturating_sub(placement.bytes());
        let host = plan
            .host
            .with(Part::ResidentWeights, placement.resident_bytes() + table_bytes)
            .with(Part::StreamBuffers, placement.ring_bytes() + loading)
            .with(Part::ExpertCache, placement.cache_bytes());
        Ok((Plan { host, placement, ..plan }, keeps_table))
    }

    /// What the model could take of a GPU.
    fn free_on_gpu(&self, programs: &Programs<'_>, info: &Info, minimum: u64) -> Option<u64> {
        if !info.is_integrated {
            // What is free was measured with a context already in place.
            return Some(info.free_bytes + CONTEXT_BYTES);
        }
        // Such a driver counts the page cache as used. If the host's budget is too small, the
        // host's plan refuses it.
        let host = self.host_minimum(programs, &programs.model.smallest_split());
        let spare = self.options.memory.or(self.usable())?.saturating_sub(host + minimum);
        Some(minimum + spare - spare / HOST_SHARE)
    }

    /// What was asked for or what is free, whichever is less. It must reach the `minimum`.
    fn gpu_budget(
        &self,
        programs: &Programs<'_>,
        info: Option<&Info>,
        minimum: u64,
    ) -> Result<u64> {
        let free = info.and_then(|info| self.free_on_gpu(programs, info, minimum));
        let budget = self.options.gpu_memory.into_iter().chain(free).min().unwrap_or(u64::MAX);
        if budget < minimum {
            let limit = match free == Some(budget) {
                true => format!("are free: lower {}, or use {}", Setting::Context, Setting::Cpu),
                false => format!("are allowed: the minimum is {}", Setting::GpuMemoryOf(minimum)),
            };
            fail!(
                Gpu,
                "with {} this model needs {minimum} bytes ({}) on the GPU, but only {budget} ({}) {limit}",
                Setting::ContextOf(self.wanted.context),
                Size(minimum),
                Size(budget)
            );
        }
        Ok(budget)
    }

    /// With `Options::gpu_memory`, a plan needs no usable GPU, so a model can be inspected on any
    /// machine. Loading then says what is missing.
    pub fn on_gpu(&self, index: usize) -> Result<Plan> {
        // What can be refused is refused before the driver takes any memory.
        let unprobed = self.within_gpu(index, None)?;
        match nibmul_cuda::probe(index) {
            Ok(info) => self.within_gpu(index, Some(info)),
            Err(_) if self.options.gpu_memory.is_some() => Ok(unprobed),
            Err(error) => Err(unusable(error)),
        }
    }
}

fn card(Info { name, driver, capability, total_bytes, bytes_per_second, .. }: Info) -> Card {
    let capability = format!("{}.{}", capability.0, capability.1);
    Card { name, driver, capability, memory_bytes: total_bytes, bytes_per_second }
}
