//! Fitting a conversion in the memory budget.

use super::pipeline;
use crate::error::Result;
use crate::size::MIB;
use crate::transfer::{Limits, PROCESS_BYTES};

/// How many threads fit beside a vocabulary and metadata that take `header_bytes` in their files.
pub fn threads(limits: &Limits, header_bytes: u64) -> Result<usize> {
    // Tokens are held twice while they are put in order, each with its id and its kind.
    let minimum = header_bytes.saturating_mul(3).saturating_add(PROCESS_BYTES + THREAD_BYTES);
    let more = limits.spare("convert this model", minimum)? / THREAD_BYTES;
    Ok((limits.threads as u64).clamp(1, 1 + more) as usize)
}

const THREAD_BYTES: u64 = pipeline::BUFFER_BYTES_PER_THREAD + MIB / 4;
