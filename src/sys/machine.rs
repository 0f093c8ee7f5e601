//! How much of the machine this process may use, and has used. `None` means that it does not say.

/// The physical cores that the process may use: within its affinity mask and its container's
/// quota, and on a Mac only the performance cores.
pub fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    os::physical_cores().map_or(allowed, |physical| physical.clamp(1, allowed))
}

pub use os::{available_memory, cpu_name, peak_resident_bytes, total_memory};

// Only Linux has `/proc`; elsewhere these find nothing.

pub fn resident_bytes_of(process: u32) -> Option<u64> {
    Some(proc_field(&format!("{process}/status"), "VmRSS:")? << 10)
}

pub fn swapped_bytes() -> Option<u64> {
    Some(proc_field("self/status", "VmSwap:")? << 10)
}

pub fn bytes_read_from_disk() -> Option<u64> {
    proc_field("self/io", "read_bytes:")
}

fn proc_field(file: &str, key: &str) -> Option<u64> {
    super::limits::proc_field(std::path::Path::new("/"), file, key)
}

/// Gives memory that was freed back to the system.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only the allocator's free lists, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::path::Path;

    use crate::sys::limits;

    pub fn physical_cores() -> Option<usize> {
        limits::allowed_cores(Path::new("/"))
    }

    pub fn available_memory() -> Option<u64> {
        limits::available_memory(Path::new("/"))
    }

    /// Not `getrusage`, whose figure starts from that of the parent process.
    pub fn peak_resident_bytes() -> Option<u64> {
        Some(super::proc_field("self/status", "VmHWM:")? << 10)
    }

    pub fn total_memory() -> Option<u64> {
        Some(super::proc_field("meminfo", "MemTotal:")? << 10)
    }

    pub fn cpu_name() -> Option<String> {
        let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
        let field = |key: &str| {
            let mut fields = text.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        // A virtual machine's name often leaves out the generation, and Arm gives only numbers.
        let x86 = || {
            Some(format!(
                "{} (family {}, model {})",
                field("model name")?,
                field("cpu family")?,
                field("model")?
            ))
        };
        x86().or_else(|| {
            Some(format!(
                "Arm (implementer {}, part {})",
                field("CPU implementer")?,
                field("CPU part")?
            ))
        })
    }
}

#[cfg(target_os = "macos")]
mod os {
    use std::ffi::CStr;

    /// The value's bytes, followed by zeros.
    fn sysctl_bytes<const N: usize>(name: &CStr) -> Option<[u8; N]> {
        let (mut value, mut len) = ([0; N], N);
        // SAFETY: the name ends in a zero, and at most `len` bytes are written to `value`.
        let status = unsafe {
            libc::sysctlbyname(
                name.as_ptr(),
                value.as_mut_ptr().cast(),
                &mut len,
                std::ptr::null_mut(),
                0,
            )
        };
        (status == 0).then_some(value)
    }

    /// An integer of 32 or 64 bits.
    fn sysctl(name: &CStr) -> Option<u64> {
        sysctl_bytes(name).map(u64::from_le_bytes)
    }

    pub fn cpu_name() -> Option<String> {
        let bytes = sysctl_bytes::<128>(c"machdep.cpu.brand_string")?;
        Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into())
    }

    pub fn total_memory() -> Option<u64> {
        sysctl(c"hw.memsize")
    }

    pub fn physical_cores() -> Option<usize> {
        Some(sysctl(c"hw.perflevel0.physicalcpu").or_else(|| sysctl(c"hw.physicalcpu"))? as usize)
    }

    /// The pages that are free, or that can be dropped without compressing or swapping any.
    pub fn available_memory() -> Option<u64> {
        let droppable = [c"vm.page_purgeable_count", c"vm.page_pageable_external_count"];
        let pages =
            sysctl(c"vm.page_free_count")? + droppable.into_iter().filter_map(sysctl).sum::<u64>();
        Some(pages * sysctl(c"vm.pagesize")?)
    }

    pub fn peak_resident_bytes() -> Option<u64> {
        // SAFETY: `rusage` is plain integers, which the call fills in.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage.ru_maxrss as u64)
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
mod os {
    pub fn physical_cores() -> Option<usize> {
        None
    }

    pub fn available_memory() -> Option<u64> {
        None
    }

    pub fn peak_resident_bytes() -> Option<u64> {
        None
    }

    pub fn total_memory() -> Option<u64> {
        None
    }

    pub fn cpu_name() -> Option<String> {
        None
    }
}
