//! Fitting a conversion in the memory budget.

use super::{Limits, pipeline};
use crate::error::{Error, Result};
use crate::size::MIB;
use crate::sys;

/// Code, stacks, TLS with its certificates, file buffers and the table of tensors.
const PROCESS_BYTES: u64 = 20 * MIB;

/// Refuses a budget that cannot hold a download.
#[cfg(feature = "hub")]
pub fn check_download(limits: &Limits) -> Result<()> {
    spare(limits, "download this model", PROCESS_BYTES).map(drop)
}

/// How many threads fit beside a vocabulary and metadata that take `header_bytes` in their files.
pub fn threads(limits: &Limits, header_bytes: u64) -> Result<usize> {
    // Tokens are held twice while they are put in order, each with its id and its kind.
    let minimum = header_bytes.saturating_mul(3).saturating_add(PROCESS_BYTES + THREAD_BYTES);
    let more = spare(limits, "convert this model", minimum)? / THREAD_BYTES;
    Ok((limits.threads as u64).clamp(1, 1 + more) as usize)
}

const THREAD_BYTES: u64 = pipeline::BUFFER_BYTES_PER_THREAD + MIB / 4;

fn spare(limits: &Limits, task: &str, minimum: u64) -> Result<u64> {
    let budget = limits.memory.unwrap_or(u64::MAX);
    let too_small = || Error::BudgetTooSmall { task: task.into(), budget, minimum };
    budget.checked_sub(minimum).ok_or_else(too_small)
}

/// Hands freed memory back to the system, so that it does not count against the model's budget.
pub struct ReleaseOnDrop;

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        sys::release_freed_memory();
    }
}
