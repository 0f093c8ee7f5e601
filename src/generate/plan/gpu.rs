//! Placement on a GPU: whether a model runs there, and where every byte of that GPU will go.

use std::path::Path;

use nibmul_cuda::Info;

use super::account::{Account, Part};
use super::fit::Footprint;
use super::host::Planner;
use super::workload::Workload;
use super::{Card, GpuPlan, Plan};
use crate::device::cuda::{CudaProgram, unusable};
use crate::error::{Result, fail};
use crate::setting::Setting;
use crate::size::{MIB, Size};

/// On the GPU, NVIDIA's driver is allowed this much for its context, and for the kernels and graphs.
const CONTEXT_BYTES: u64 = 448 * MIB;
const CODE_BYTES: u64 = 64 * MIB;
/// On the host, it is allowed this much for its libraries and for compiling the PTX.
const HOST_DRIVER_BYTES: u64 = 512 * MIB;

impl Planner<'_> {
    /// Plans for the GPU in `info`. Without that, only `Options::gpu_memory` limits it.
    fn within_gpu(&self, index: usize, info: Option<Info>) -> Result<Plan> {
        let program = CudaProgram::new(&self.spec.model.program, &self.spec.catalog)?;
        let all_experts = program.expert_bytes(&[]);
        let fewest_slots = program.expert_bytes(&program.slots_within(0));
        let on_gpu = Footprint {
            fixed: &|workload: &Workload| {
                Account::default()
                    .with(Part::Driver, CONTEXT_BYTES + CODE_BYTES)
                    .with(Part::KvCache, program.state_bytes(&workload.params()))
                    .with(Part::Scratch, program.scratch_bytes(&workload.params()))
                    .with(Part::DenseWeights, program.dense_bytes())
            },
            least_weights: fewest_slots.min(all_experts),
            all_weights: all_experts,
        };
        let minimum = on_gpu.minimum(&self.wanted, self.options);
        let budget = self.gpu_budget(info.as_ref(), minimum)?;
        let workload = on_gpu.shrink(&self.wanted, self.options, budget);

        let on_host = Footprint {
            fixed: &|workload: &Workload| {
                self.common_parts(HOST_DRIVER_BYTES)
                    .with(Part::Scratch, program.host_bytes(&workload.params()))
            },
            least_weights: 0,
            all_weights: program.table_bytes(),
        };
        let plan = self.fit_host(&workload, &on_host, "on the GPU ")?;
        let keeps_table = plan.unassigned_bytes().is_none_or(|bytes| bytes >= on_host.all_weights);
        let table_bytes = if keeps_table { on_host.all_weights } else { 0 };

        let fixed = (on_gpu.fixed)(&plan.workload);
        let left = budget - fixed.total();
        let classes =
            if left < all_experts { program.slots_within(left - fewest_slots) } else { vec![] };
        let account = fixed.with(Part::Experts, program.expert_bytes(&classes));
        let card = info.map(card);
        let gpu = GpuPlan { index, card, budget, minimum, classes, keeps_table, account };
        let host = plan.host.clone().with(Part::ResidentWeights, table_bytes);
        Ok(Plan { gpu: Some(gpu), host, ..plan })
    }

    /// What was asked for or what is free, whichever is less. It must reach the `minimum`.
    fn gpu_budget(&self, info: Option<&Info>, minimum: u64) -> Result<u64> {
        // What is free was measured with a context already in place.
        let free = info.map(|info| info.free_bytes + CONTEXT_BYTES);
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

    /// The first GPU if it works and is likely to be the faster, and otherwise the CPU.
    pub fn on_best_device(&self) -> Result<Plan> {
        let because = |why: &dyn ToString| Some(format!("using the CPU: {}", why.to_string()));
        let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty());
        let names_kernels = self.options.kernels.as_deref().is_some_and(|name| name != "auto");
        let (plain, has_gpu_budget) = (self.on_cpu(0), self.options.gpu_memory.is_some());
        if hidden || names_kernels {
            return plain;
        }

        // Loading the driver takes memory for good, so the budget must allow for it either way.
        let beside_driver = self.on_cpu(HOST_DRIVER_BYTES);
        let refusal = match (self.within_gpu(0, None), &plain, &beside_driver) {
            (Err(error), ..) => Some(error.to_string()),
            (_, Ok(_), Err(_)) => {
                Some(format!("{} leaves no room for NVIDIA's driver", Setting::Memory))
            }
            _ => None,
        };
        if let Some(why) = refusal {
            let has_gpu =
                ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
            let note = because(&why).filter(|_| has_gpu || has_gpu_budget);
            return plain.map(|plan| Plan { note, ..plan });
        }

        let cpu_pages = plain.as_ref().map_or(true, |plan| plan.cache_slots().is_some());
        let note = match nibmul_cuda::probe(0).map(|info| self.within_gpu(0, Some(info))) {
            Err(error) if error.is_absent() => {
                let note = because(&error).filter(|_| has_gpu_budget);
                return plain.map(|plan| Plan { note, ..plan });
            }
            Err(error) => because(&error),
            Ok(Err(error)) => because(&error),
            Ok(Ok(plan)) if plan.cache_slots().is_none() || cpu_pages || has_gpu_budget => {
                return Ok(plan);
            }
            Ok(Ok(_)) => because(&format!(
                "the experts fit in memory but not on the GPU, where {} would page them from the disk",
                Setting::Cuda
            )),
        };
        let minimum = plain?.minimum;
        beside_driver.map(|plan| Plan { note, minimum, ..plan })
    }
}

fn card(Info { name, driver, capability, total_bytes, bytes_per_second, .. }: Info) -> Card {
    let capability = format!("{}.{}", capability.0, capability.1);
    Card { name, driver, capability, memory_bytes: total_bytes, bytes_per_second }
}
