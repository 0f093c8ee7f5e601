//! How much of the machine this process may use, and has used. `None` means that it does not say.

/// The physical cores that the process may use: within its affinity mask and its container's
/// quota, and on a Mac only the performance cores.
pub fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    os::physical_cores().map_or(allowed, |physical| physical.clamp(1, allowed))
}

pub use os::{available_memory, peak_resident_bytes};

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
        Some(limits::proc_field(Path::new("/"), "self/status", "VmHWM:")? << 10)
    }
}

#[cfg(target_os = "macos")]
mod os {
    use std::ffi::CStr;

    /// An integer of 32 or 64 bits.
    fn sysctl(name: &CStr) -> Option<u64> {
        let (mut value, mut len) = (0u64, size_of::<u64>());
        // SAFETY: the name ends in a zero, and at most `len` bytes are written to `value`.
        let status = unsafe {
            libc::sysctlbyname(
                name.as_ptr(),
                (&raw mut value).cast(),
                &mut len,
                std::ptr::null_mut(),
                0,
            )
        };
        (status == 0).then_some(value)
    }

    pub fn physical_cores() -> Option<usize> {
        Some(sysctl(c"hw.perflevel0.physicalcpu").or_else(|| sysctl(c"hw.physicalcpu"))? as usize)
    }

    pub fn available_memory() -> Option<u64> {
        let free_percent = sysctl(c"kern.memorystatus_level")?;
        Some(sysctl(c"hw.memsize")? / 100 * free_percent)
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
}
