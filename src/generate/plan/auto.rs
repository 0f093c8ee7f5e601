//! Choosing the device: the first GPU if it works and is likely to be the faster, and otherwise the CPU.

use std::path::Path;
use std::sync::OnceLock;

use super::Plan;
use super::gpu::HOST_DRIVER_BYTES;
use super::host::Planner;
use crate::device::cuda::CudaProgram;
use crate::error::Result;
use crate::setting::Setting;
use crate::size::Size;

/// A CPU reads its memory about this many times as fast as a link to a GPU carries it.
const LINK_SLOWNESS: u64 = 3;

impl Planner<'_> {
    /// Returns the plan if the driver can compile the kernels, and they pass the model's self-test.
    fn tested(&self, plan: Plan) -> Result<Plan> {
        // That is slow, and a server makes many plans. A GPU that was wrong once gets no other model.
        static FAILURE: OnceLock<nibmul_cuda::Error> = OnceLock::new();
        let mtp = self.mtp.iter().map(|block| (&block.program, &block.catalog));
        for (program, catalog) in mtp.chain([(&self.spec.model.program, &self.spec.catalog)]) {
            let program = CudaProgram::new(program, catalog)?;
            if FAILURE.get().is_none()
                && !program.has_passed(0, self.wanted.cache_type)
                && let Err(error) = program.open_tested(0, self.wanted.cache_type)
            {
                FAILURE.get_or_init(|| error);
            }
        }
        FAILURE.get().map_or(Ok(plan), |error| Err(error.clone().into()))
    }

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
            (_, Ok(_), Err(_)) => Some(format!(
                "{} leaves no room for NVIDIA's driver unless the GPU works: try {}",
                Setting::Memory,
                Setting::Cuda
            )),
            _ => None,
        };
        if let Some(why) = refusal {
            let has_gpu =
                ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
            let note = because(&why).filter(|_| has_gpu || has_gpu_budget);
            return plain.map(|plan| Plan { note, ..plan });
        }

        let cpu_pages = plain.as_ref().map_or(true, Plan::is_short_of_memory);
        let on_gpu = |info| self.within_gpu(0, Some(info)).and_then(|plan| self.tested(plan));
        let note = match nibmul_cuda::probe(0).map(on_gpu) {
            Err(error) if error.is_absent() => {
                let note = because(&error).filter(|_| has_gpu_budget);
                return plain.map(|plan| Plan { note, ..plan });
            }
            Err(error) => because(&error),
            Ok(Err(error)) => because(&error),
            Ok(Ok(plan)) => {
                let (program, catalog) = (&self.spec.model.program, &self.spec.catalog);
                let uploaded =
                    plan.gpu.as_ref().map_or(0, |it| it.split.uploaded_bytes(program, catalog));
                if cpu_pages
                    || has_gpu_budget
                    || LINK_SLOWNESS * uploaded <= self.spec.token_bytes()
                {
                    return Ok(plan);
                }
                let (uploaded, forced) = (Size(uploaded), Setting::Cuda);
                because(&format!(
                    "{forced} would upload {uploaded} for each token, as the GPU is too small"
                ))
            }
        };
        let minimum = plain?.minimum;
        beside_driver.map(|plan| Plan { note, minimum, ..plan })
    }
}
