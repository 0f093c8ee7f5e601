//! Loading: allocating what a [`Plan`] set aside, and reading the weights into it.

use super::Plan;
use super::draft::Mtp;
use super::embed::FinalNorm;
use crate::device::cpu::CpuProgram;
use crate::device::{Device, Pool};
use crate::error::Result;
use crate::program::Program;
use crate::sys;
use crate::weights::{Catalog, Placement, Weights};

pub fn load_device(program: &Program, catalog: &Catalog, plan: &Plan) -> Result<Box<dyn Device>> {
    sys::release_freed_memory();
    #[cfg(feature = "cuda")]
    if let Some(gpu) = &plan.gpu {
        return load_gpu(program, catalog, plan, gpu);
    }
    let weights = Weights::load(catalog, plan.budget.map(|_| &plan.placement))?;
    let (pool, params) = (Pool::new(plan.threads)?, plan.workload.params());
    Ok(Box::new(CpuProgram::new(program).load(plan.kernels, pool, weights, &params)?))
}

/// Loads the plan's MTP block, if it has one, whole and on the same device as the model's `program`.
pub fn load_mtp(program: &Program, catalog: &Catalog, plan: &Plan) -> Result<Option<Mtp>> {
    let Some((block, adapts)) = &plan.mtp else { return Ok(None) };
    let (norm, params) = (FinalNorm::read(program, catalog)?, plan.workload.mtp_params());
    let placement = plan.budget.map(|_| Placement::all_resident(&block.catalog));
    let mtp = |device| Ok(Some(Mtp::new(device, (block, &params), (norm, plan.kernels), *adapts)));
    #[cfg(feature = "cuda")]
    if let Some(on_gpu) = &plan.gpu {
        use crate::device::cuda::{CudaProgram, HostShare, Split, unusable};

        let (kernels, placement) = (plan.kernels, placement.as_ref());
        let share = HostShare { keeps_table: placement.is_none(), placement, kernels, threads: 1 };
        let (program, split) = (
            CudaProgram::new(&block.program, &block.catalog)?,
            Split::all_resident(&block.catalog),
        );
        let gpu = program.open_tested(on_gpu.index, params.cache_type).map_err(unusable)?;
        return mtp(Box::new(program.load(gpu, &params, &split, &share)?));
    }
    let (weights, pool) =
        (Weights::load(&block.catalog, placement.as_ref())?, Pool::new(plan.threads)?);
    mtp(Box::new(CpuProgram::new(&block.program).load(plan.kernels, pool, weights, &params)?))
}

/// The driver's needs were only allowed for, so this first checks the plan against the machine.
#[cfg(feature = "cuda")]
fn load_gpu(
    program: &Program,
    catalog: &Catalog,
    plan: &Plan,
    on_gpu: &super::plan::GpuPlan,
) -> Result<Box<dyn Device>> {
    use crate::device::cuda::{CudaProgram, HostShare, unusable};
    use crate::error::{Error, fail};
    use crate::size::Size;

    let program = CudaProgram::new(program, catalog)?;
    let gpu = program.open_tested(on_gpu.index, plan.workload.cache_type).map_err(unusable)?;
    let (needed, free) = (on_gpu.account.allocated_by_loading(), gpu.free_bytes()?);
    if needed > free && !gpu.info().is_integrated {
        fail!(
            Gpu,
            "the model needs {needed} bytes ({}) on the GPU, but only {free} ({}) are free now",
            Size(needed),
            Size(free)
        );
    }
    // The peak would include a model that a server has since unloaded.
    let held =
        sys::resident_bytes_of(std::process::id()).unwrap_or(0) + plan.host.allocated_by_loading();
    if let Some(budget) = plan.budget.filter(|&budget| held > budget) {
        let task = "hold this machine's NVIDIA driver, which is larger than was planned".into();
        return Err(Error::BudgetTooSmall { task, budget, minimum: held });
    }
    let share = HostShare {
        keeps_table: on_gpu.keeps_table,
        placement: plan.budget.map(|_| &plan.placement),
        kernels: plan.kernels,
        threads: plan.threads,
    };
    Ok(Box::new(program.load(gpu, &plan.workload.params(), &on_gpu.split, &share)?))
}
