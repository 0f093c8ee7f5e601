//! Allocation, copies and fills.

use super::streams::Work;
use super::{Context, Handle};
use crate::error::ensure;
use crate::machine::Memory;
use crate::{Error, Result, Status};

impl Context {
    /// The free and the total bytes of the device.
    pub fn memory_info(&self) -> (usize, usize) {
        (self.memory.free_bytes(), self.config.memory)
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        ensure!(size > 0, InvalidValue, "an allocation of no bytes");
        self.forbid_in_capture("allocating")?;
        self.log(|| format!("allocate bytes={size}"))?;
        self.allocate_after_releases(size)
    }

    /// A GPU would make a graph that owns the memory; that is refused here.
    pub fn allocate_on(&mut self, stream: Handle, size: usize) -> Result<u64> {
        self.forbid_on(stream, "allocating")?;
        if size == 0 { Ok(0) } else { self.allocate_after_releases(size) }
    }

    fn allocate_after_releases(&mut self, size: usize) -> Result<u64> {
        self.memory.allocate(size).or_else(|_| {
            self.finish_everything()?;
            self.memory.allocate(size)
        })
    }

    pub fn release(&mut self, address: u64) -> Result {
        let submitted = self.submitted;
        self.log(|| format!("free after={submitted}"))?;
        self.forbid_in_capture("freeing")?;
        self.finish_everything()?;
        if address == 0 { Ok(()) } else { self.memory.release(address) }
    }

    pub fn release_on(&mut self, stream: Handle, address: u64) -> Result {
        self.forbid_on(stream, "freeing")?;
        if address == 0 {
            return Ok(());
        }
        self.check_device_range(address, 0)?;
        self.submit(stream, Work::Release(address))
    }

    pub fn allocate_pinned(&mut self, size: usize) -> Result<*mut u8> {
        self.forbid_in_capture("allocating pinned memory")?;
        self.memory.allocate_pinned(size)
    }

    pub fn release_pinned(&mut self, address: u64) -> Result {
        self.forbid_in_capture("freeing pinned memory")?;
        self.finish_everything()?;
        if address == 0 { Ok(()) } else { self.memory.release_pinned(address) }
    }

    /// Pins memory that the host owns.
    ///
    /// # Safety
    /// The `size` bytes at `start` stay valid until they are unregistered or `self` is dropped.
    pub unsafe fn register(&mut self, start: *mut u8, size: usize) -> Result {
        self.forbid_in_capture("pinning memory")?;
        // SAFETY: the caller makes the same promise.
        unsafe { self.memory.register(start, size) }
    }

    pub fn unregister(&mut self, address: u64) -> Result {
        self.forbid_in_capture("unpinning memory")?;
        self.finish_everything()?;
        self.memory.unregister(address)
    }

    /// Whether a host pointer is into pinned memory. One into the device is an error.
    pub fn is_pinned(&self, address: u64) -> Result<bool> {
        let is_host = address != 0 && !Memory::is_device(address);
        ensure!(is_host, InvalidValue, "{address:#x} is not a pointer to host memory");
        Ok(self.memory.is_pinned(address))
    }

    /// Copies between device or pinned memory.
    pub fn copy(&mut self, stream: Handle, to: u64, from: u64, length: usize) -> Result {
        if length == 0 {
            return Ok(());
        }
        self.check_device_range(to, length)?;
        self.check_device_range(from, length)?;
        ensure!(to.abs_diff(from) >= length as u64, InvalidValue, "a copy overlaps its source");
        let place = |address| if Memory::is_device(address) { "device" } else { "host" };
        self.log(|| {
            format!("copy {} to {} stream={stream} bytes={length}", place(from), place(to))
        })?;
        self.submit(stream, Work::Copy { to, from, length })
    }

    /// Copies from pageable memory, which is free for reuse when this returns.
    pub fn upload(&mut self, stream: Handle, to: u64, bytes: &[u8]) -> Result {
        self.forbid_on(stream, "a copy from pageable memory")?;
        self.check_device_range(to, bytes.len())?;
        self.submit(stream, Work::Upload { to, bytes: bytes.to_vec() })
    }

    /// Waits for the stream, as a copy to pageable memory does, and gives the bytes to copy.
    pub fn download(&mut self, stream: Handle, from: u64, length: usize) -> Result<&[u8]> {
        self.forbid_on(stream, "a copy to pageable memory")?;
        self.check_device_range(from, length)?;
        self.synchronize_stream(stream)?;
        Ok(self.memory.bytes(from, length)?)
    }

    /// Writes `count` copies of an `element` of 1, 2 or 4 bytes.
    pub fn fill(&mut self, stream: Handle, to: u64, element: &[u8], count: usize) -> Result {
        if count == 0 {
            return Ok(());
        }
        let length = count.saturating_mul(element.len());
        ensure!(to.is_multiple_of(element.len() as u64), InvalidValue, "a fill is misaligned");
        self.check_device_range(to, length)?;
        let pattern = std::array::from_fn(|index| element[index % element.len()]);
        self.submit(stream, Work::Fill { to, length, pattern })
    }

    /// The driver refuses a bad range when it is called, and that is not a fault.
    fn check_device_range(&mut self, address: u64, length: usize) -> Result {
        let range = self.memory.bytes(address, length);
        range.map(drop).map_err(|error| Error { status: Status::InvalidValue, ..error })
    }
}
