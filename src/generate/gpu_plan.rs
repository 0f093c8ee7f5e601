//! Whether a model runs on a GPU, and where every byte of that GPU will go.

use std::path::Path;

use nibmul_cuda::{Gpu, Info};

use super::fit::Weighing;
use super::plan::{Card, GpuPlan};
use super::{Blueprint, Options, Plan};
use crate::device::{Cuda, Demands, Needs};
use crate::error::{Error, Result, fail};
use crate::size::{MIB, Size};
use crate::sys;
use crate::weights::Catalog;

/// Allowances for NVIDIA's driver. On the GPU: its context, and then the kernels' code and graphs.
const CONTEXT_BYTES: u64 = 448 * MIB;
const CODE_BYTES: u64 = 64 * MIB;
/// On the host: its libraries, and compiling the PTX.
const HOST_DRIVER_BYTES: u64 = 512 * MIB;

impl Plan {
    fn needs<'a>(&self, catalog: &'a Catalog, demands: &'a Demands, batch: usize) -> Needs<'a> {
        Needs { catalog, demands, capacity: self.capacity(batch) }
    }

    /// Plans for the GPU in `info`. Without that, only `--gpu-memory` limits it.
    fn within_gpu(
        mut self,
        blueprint: &Blueprint,
        options: &Options,
        available: Option<u64>,
        (index, info): (usize, Option<Info>),
    ) -> Result<Self> {
        let (catalog, demands) = (&blueprint.catalog, &blueprint.model.demands());
        let needs = self.needs(catalog, demands, self.batch);
        needs.check()?;
        let resident = needs.expert_bytes(&[]);
        let fewest_slots = needs.expert_bytes(&needs.slots_within(0));
        let parts = |plan: &Self, batch| {
            let driver = [("driver", CONTEXT_BYTES + CODE_BYTES)];
            [&driver[..], &plan.needs(catalog, demands, batch).fixed_parts()].concat()
        };
        let fixed = |plan: &Self, batch| parts(plan, batch).iter().map(|part| part.1).sum();
        let weighing = Weighing { fixed: &fixed, least: fewest_slots.min(resident), resident };

        // What is free was measured with a context already in place.
        let free = info.as_ref().map(|info| info.free_bytes + CONTEXT_BYTES);
        let budget = options.gpu_memory.into_iter().chain(free).min().unwrap_or(u64::MAX);
        let minimum = self.minimum_for(options, &weighing);
        if budget < minimum {
            let (context, least) = (self.context, minimum.div_ceil(MIB));
            let limit = match free.filter(|&free| free == budget) {
                Some(_) => "are free: lower --ctx, or use --device cpu".into(),
                None => format!("are allowed: the minimum is --gpu-memory {least}M"),
            };
            fail!(
                Gpu,
                "with --ctx {context} this model needs {minimum} bytes ({}) on the GPU, but only \
                 {budget} ({}) {limit}",
                Size(minimum),
                Size(budget)
            );
        }
        self.shrink(options, &weighing, budget);

        self.driver_bytes = HOST_DRIVER_BYTES;
        let host_parts = |plan: &Self, batch| {
            let scratch = [("scratch", plan.needs(catalog, demands, batch).host_bytes())];
            [&plan.common_parts(blueprint)[..], &scratch].concat()
        };
        let on_host = Weighing {
            fixed: &|plan, batch| host_parts(plan, batch).iter().map(|part| part.1).sum(),
            least: 0,
            resident: needs.table_bytes(),
        };
        let for_table = self.fit_host(options, available, &on_host, "on the GPU ")?;
        let keeps_table = for_table.is_none_or(|bytes| bytes >= on_host.resident);

        let (mut parts, mut host_parts) = (parts(&self, self.batch), host_parts(&self, self.batch));
        let left = budget - fixed(&self, self.batch);
        let classes =
            if left < resident { needs.slots_within(left - fewest_slots) } else { vec![] };
        parts.push(("experts", needs.expert_bytes(&classes)));
        host_parts.push(("resident_weights", if keeps_table { on_host.resident } else { 0 }));
        self.gpu = Some(GpuPlan {
            index,
            card: info.map(card),
            budget,
            minimum,
            classes,
            keeps_table,
            parts,
            host_parts,
        });
        Ok(self)
    }

    /// With `--gpu-memory`, a plan needs no usable GPU, so a model can be inspected on any machine.
    /// Loading then says what is missing.
    pub(super) fn on_gpu(
        self,
        blueprint: &Blueprint,
        options: &Options,
        available: Option<u64>,
        index: usize,
    ) -> Result<Self> {
        // What can be refused is refused before the driver takes any memory.
        let unprobed = self.clone().within_gpu(blueprint, options, available, (index, None))?;
        match nibmul_cuda::probe(index) {
            Ok(info) => self.within_gpu(blueprint, options, available, (index, Some(info))),
            Err(_) if options.gpu_memory.is_some() => Ok(unprobed),
            Err(error) => Err(unusable(error)),
        }
    }

    /// The first GPU if it works and is likely to be the faster, and otherwise the CPU.
    pub(super) fn on_best_device(
        self,
        blueprint: &Blueprint,
        options: &Options,
        available: Option<u64>,
    ) -> Result<Self> {
        let on_cpu = |driver_bytes| {
            Self { driver_bytes, ..self.clone() }.on_cpu(blueprint, options, available)
        };
        let on_gpu = |info| self.clone().within_gpu(blueprint, options, available, (0, info));
        let because = |why: &dyn ToString| Some(format!("using the CPU: {}", why.to_string()));
        let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty());
        let names_kernels = options.kernels.as_deref().is_some_and(|name| name != "auto");
        let plain = on_cpu(0);
        if hidden || names_kernels {
            return plain;
        }

        // Loading the driver takes memory for good, so the budget must allow for it either way.
        let beside_driver = on_cpu(HOST_DRIVER_BYTES);
        let refusal = match (on_gpu(None), &plain, &beside_driver) {
            (Err(error), ..) => Some(error.to_string()),
            (_, Ok(_), Err(_)) => Some("--memory leaves no room for NVIDIA's driver".into()),
            _ => None,
        };
        if let Some(why) = refusal {
            let has_gpu =
                ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
            let note = because(&why).filter(|_| has_gpu || options.gpu_memory.is_some());
            return plain.map(|plan| Self { note, ..plan });
        }

        let cpu_pages = plain.as_ref().map_or(true, |plan| plan.cache_slots().is_some());
        let note = match nibmul_cuda::probe(0).map(|info| on_gpu(Some(info))) {
            Err(error) if error.is_absent() => {
                let note = options.gpu_memory.and(because(&error));
                return plain.map(|plan| Self { note, ..plan });
            }
            Err(error) => because(&error),
            Ok(Err(error)) => because(&error),
            Ok(Ok(plan))
                if plan.cache_slots().is_none() || cpu_pages || options.gpu_memory.is_some() =>
            {
                return Ok(plan);
            }
            Ok(Ok(_)) => because(
                &"the experts fit in memory but not on the GPU, where --device cuda would page them \
                  from the disk",
            ),
        };
        let minimum = plain?.minimum;
        beside_driver.map(|plan| Self { note, minimum, ..plan })
    }

    /// Checks the plan against the machine as it is now, and loads the model.
    pub(super) fn load_gpu(
        &self,
        plan: &GpuPlan,
        catalog: &Catalog,
        demands: &Demands,
    ) -> Result<Cuda> {
        let gpu = Gpu::open(plan.index).map_err(unusable)?;
        let (needed, free) = (plan.bytes() - CONTEXT_BYTES - CODE_BYTES, gpu.free_bytes()?);
        if needed > free {
            fail!(
                Gpu,
                "the model needs {needed} bytes ({}) on the GPU, but only {free} ({}) are free now",
                Size(needed),
                Size(free)
            );
        }
        let to_come =
            plan.host_parts.iter().filter(|part| ["scratch", "resident_weights"].contains(&part.0));
        let held =
            sys::peak_resident_bytes().unwrap_or(0) + to_come.map(|part| part.1).sum::<u64>();
        if let Some(budget) = self.budget.filter(|&budget| held > budget) {
            let task = "hold this machine's NVIDIA driver, which is larger than was planned".into();
            return Err(Error::BudgetTooSmall { task, budget, minimum: held });
        }
        Cuda::load(gpu, &self.needs(catalog, demands, self.batch), &plan.classes, plan.keeps_table)
    }
}

fn card(Info { name, driver, capability, total_bytes, bytes_per_second, .. }: Info) -> Card {
    let capability = format!("{}.{}", capability.0, capability.1);
    Card { name, driver, capability, memory_bytes: total_bytes, bytes_per_second }
}

fn unusable(error: nibmul_cuda::Error) -> Error {
    Error::Gpu(format!("cannot use CUDA, because {error}: use --device cpu"))
}
