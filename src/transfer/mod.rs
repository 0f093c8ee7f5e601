//! What downloads and conversions share: their limits, their progress, and their output files.

mod output;

pub use output::{CACHED_BYTES, PacedFile, Staged};

use crate::error::{Error, Result};
use crate::size::MIB;
use crate::sys;

/// Code, stacks, TLS with its certificates, file buffers and the table of tensors.
pub const PROCESS_BYTES: u64 = 20 * MIB;

/// What a download or a conversion may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bound on the whole process's memory. With one, files also stay out of the page cache.
    pub memory: Option<u64>,
    /// The most threads that quantize; fewer run if the memory needs it.
    pub threads: usize,
}

impl Limits {
    /// What the budget leaves beyond the `minimum` that a `task` needs.
    pub fn spare(&self, task: &str, minimum: u64) -> Result<u64> {
        let budget = self.memory.unwrap_or(u64::MAX);
        let too_small = || Error::BudgetTooSmall { task: task.into(), budget, minimum };
        budget.checked_sub(minimum).ok_or_else(too_small)
    }
}

/// Hears how a download or a conversion is going. Tasks come one at a time.
pub trait Progress: Sync {
    /// A task begins.
    fn start(&self, label: &str, total_bytes: u64);
    /// `bytes` more of it are done.
    fn advance(&self, bytes: u64);
    /// The task has ended, in success or failure.
    fn finish(&self);
    /// Something that the user should know, which may come during a task.
    fn note(&self, text: &str);
}

/// Hands freed memory back to the system, so that it does not count against the model's budget.
pub struct ReleaseOnDrop;

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        sys::release_freed_memory();
    }
}
