//! Placement with a GPU: where every byte of it will go, and what the host holds beside it.

use nibmul_cuda::Info;

use super::account::{Account, Part};
use super::fit::{Footprint, PagedBatch};
use super::host::Planner;
use super::workload::Workload;
use super::{Card, GpuPlan, Plan};
use crate::device::cuda::{CudaProgram, Home, Split, unusable};
use crate::error::{Result, fail};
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
/// The link is slow beside the GPU's arithmetic, so long batches get this share of the spare memory.
const PAGED_BATCH_SHARE: u64 = 6;
/// An integrated GPU leaves the host this share of the spare memory, to read into.
const HOST_SHARE: u64 = 16;

impl Planner<'_> {
    /// Plans for the GPU in `info`. Without that, only `Options::gpu_memory` limits it.
    pub fn within_gpu(&self, index: usize, info: Option<Info>) -> Result<Plan> {
        let (catalog, wanted, options) = (&self.spec.catalog, &self.wanted, self.options);
        let program = CudaProgram::new(&self.spec.model.program, catalog)?;
        let fixed = |workload: &Workload, helps| {
            Account::default()
                .with(Part::Driver, CONTEXT_BYTES + CODE_BYTES)
                .with(Part::KvCache, program.state_bytes(&workload.params()))
                .with(Part::Scratch, program.scratch_bytes(&workload.params(), helps))
        };
        let all_weights = program.bytes_of(&Split::all_resident(catalog));
        let alone = Footprint {
            fixed: &|it| fixed(it, false),
            least_weights: all_weights,
            all_weights,
            paged_batch: None,
        };
        let helped = Footprint {
            fixed: &|it| fixed(it, true),
            least_weights: program.bytes_of(&program.smallest_split()),
            all_weights,
            paged_batch: Some(PagedBatch { most: self.paged_batch, share: PAGED_BATCH_SHARE }),
        };
        let [least_alone, least_helped] = [&alone, &helped].map(|it| it.minimum(wanted, options));
        let minimum = least_alone.min(least_helped);
        let mut budget = self.gpu_budget(&program, info.as_ref(), minimum)?;

        let resident = (budget >= least_alone).then(|| alone.shrink(wanted, options, budget));
        let is_enough =
            |it: &Workload| it.batch >= wanted.batch.min(SHORT_BATCH) || budget < least_helped;
        let (mut workload, mut split) = (resident.unwrap_or(*wanted), Split::all_resident(catalog));
        if !resident.as_ref().is_some_and(is_enough) {
            if options.gpu_memory.is_none() && info.as_ref().is_some_and(|it| !it.is_integrated) {
                budget = budget.saturating_sub(DESKTOP_BYTES).max(least_helped);
            }
            let shared = helped.shrink(wanted, options, budget);
            split = program.split_within(budget - helped.fixed_bytes(&shared));
            workload = if split.is_all_resident() { workload } else { shared };
        }

        let account = |workload: &Workload| {
            let [dense, experts, passage] = program.weight_bytes(&split);
            fixed(workload, !split.is_all_resident())
                .with(Part::DenseWeights, dense)
                .with(Part::Experts, experts)
                .with(Part::StreamBuffers, passage)
        };
        let is_integrated = info.as_ref().is_some_and(|info| info.is_integrated);
        let integrated = |workload: &Workload| is_integrated.then(|| account(workload).total());
        let (plan, keeps_table) = self.beside_gpu(&program, &split, &workload, &integrated)?;
        let on_gpu = catalog.dense.iter().zip(&split.homes).filter(|it| *it.1 == Home::Gpu);
        let gpu = GpuPlan {
            index,
            card: info.map(card),
            budget,
            minimum,
            slots: SizeClass::total_slots(&split.cached_classes()),
            dense_bytes: on_gpu.map(|(matrix, _)| matrix.bytes() as u64).sum(),
            keeps_table,
            account: account(&plan.workload),
            split,
        };
        Ok(Plan { gpu: Some(gpu), ..plan })
    }

    /// The host's memory but for its weights.
    fn host_parts(&self, program: &CudaProgram<'_>, split: &Split, workload: &Workload) -> Account {
        let threads = (!split.is_all_resident()).then_some(self.threads);
        self.common_parts(HOST_DRIVER_BYTES)
            .with(Part::Scratch, program.host_bytes(&workload.params(), threads))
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
        program: &CudaProgram<'_>,
        split: &Split,
        workload: &Workload,
        integrated: &dyn Fn(&Workload) -> Option<u64>,
    ) -> Result<(Plan, bool)> {
        let [least_weights, all] = self.host_weights(program, split);
        let fixed = |workload: &Workload| {
            let parts = self.host_parts(program, split, workload);
            integrated(workload)
                .into_iter()
                .fold(parts, |parts, gpu| parts.with(Part::IntegratedGpu, gpu))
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
    fn free_on_gpu(&self, program: &CudaProgram<'_>, info: &Info, minimum: u64) -> Option<u64> {
        if !info.is_integrated {
            // What is free was measured with a context already in place.
            return Some(info.free_bytes + CONTEXT_BYTES);
        }
        // Such a driver counts the page cache as used. If the host's budget is too small, the
        // host's plan refuses it.
        let split = program.smallest_split();
        let host = self.host_parts(program, &split, &self.wanted).total()
            + self.host_weights(program, &split)[0];
        let spare = self.options.memory.or(self.usable())?.saturating_sub(host + minimum);
        Some(minimum + spare - spare / HOST_SHARE)
    }

    /// What was asked for or what is free, whichever is less. It must reach the `minimum`.
    fn gpu_budget(
        &self,
        program: &CudaProgram<'_>,
        info: Option<&Info>,
        minimum: u64,
    ) -> Result<u64> {
        let free = info.and_then(|info| self.free_on_gpu(program, info, minimum));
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
