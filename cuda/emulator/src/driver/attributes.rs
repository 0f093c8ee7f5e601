//! What the device says about itself. Its limits are those of the real architectures.

use crate::error::bail;
use crate::{Config, Result};

pub const NEWEST_PTX: (u32, u32) = (8, 1);

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const SHARED_WITHOUT_OPT_IN: usize = 48 << 10;

/// CUDA 12.1 is the oldest driver that takes the PTX which nibmul ships, and 12.3 the oldest whose
/// graphs hold dependent launches.
pub fn driver_version(config: Option<&Config>) -> i32 {
    if config.is_some_and(|config| config.capability >= 90) { 12030 } else { 12010 }
}

pub fn device_name(config: &Config) -> String {
    format!("nibmul PTX emulator (sm_{})", config.capability)
}

/// `attribute` is a `CUdevice_attribute`.
pub fn device_attribute(config: &Config, attribute: u32) -> Result<i32> {
    let capability = config.capability as usize;
    let by_capability = |values: [usize; 4]| {
        values[[80, 89, 90].into_iter().filter(|&first| capability >= first).count()]
    };
    let reserved_shared = if capability >= 80 { 1024 } else { 0 };
    let value = match attribute {
        1 => MAX_THREADS as usize,
        2..=4 => MAX_BLOCK[attribute as usize - 2] as usize,
        5..=7 => MAX_GRID[attribute as usize - 5] as usize,
        8 => SHARED_WITHOUT_OPT_IN,
        10 => 32,             // warp size
        12 | 82 => 65536,     // registers for a block and for a multiprocessor
        13 | 36 => 1_000_000, // core and memory clocks, in kHz
        16 => config.multiprocessors,
        17 | 20 => 0, // a watchdog, compute mode
        18 => config.integrated.into(),
        // Mapped host memory, concurrent kernels, unified addresses, memory pools.
        19 | 31 | 41 | 115 => 1,
        32..=34 | 50 => 0,                             // ECC and the PCI address
        37 => 64,                                      // memory bus, in bits
        38 => 4 << 20,                                 // L2
        39 => by_capability([1024, 2048, 1536, 2048]), // threads on a multiprocessor
        40 => 2,                                       // copy engines
        75 => capability / 10,
        76 => capability % 10,
        81 => config.shared_limit() + reserved_shared,
        83 | 95 => 0, // managed memory and cooperative launches
        97 => config.shared_limit(),
        106 => by_capability([16, 32, 24, 32]), // blocks on a multiprocessor
        111 => reserved_shared,
        _ => bail!(InvalidValue, "device attribute {attribute} is not emulated"),
    };
    Ok(value as i32)
}
