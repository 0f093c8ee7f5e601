//! Device memory and pinned host memory, checked to the byte.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use super::POISON_BYTE;
use crate::Result;
use crate::error::{bail, ensure, error};

/// No host can dereference an address this high.
const DEVICE_BASE: u64 = 1 << 62;
/// Each allocation has a slot of addresses to itself, which is never used again.
const SLOT_BITS: u32 = 38;
/// Has only the alignment that the driver promises, and soon carries into the high word.
const START_IN_SLOT: u64 = 0xffff_ff00;
const GRANULE: usize = 256;

struct Allocation {
    bytes: Vec<u8>,
}

/// The host holds pointers into this, so only the bytes being touched are ever borrowed.
struct Pinned {
    start: NonNull<u8>,
    size: usize,
    /// None for memory that the host owns and has registered.
    layout: Option<Layout>,
}

// SAFETY: the memory is owned or lent for any thread to use.
unsafe impl Send for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(layout) = self.layout {
            // SAFETY: `allocate_pinned` got this pointer from `alloc` with this layout.
            unsafe { dealloc(self.start.as_ptr(), layout) }
        }
    }
}

pub struct Memory {
    slots: Vec<Option<Allocation>>,
    pinned: BTreeMap<u64, Pinned>,
    free: usize,
}

impl Memory {
    pub fn new(capacity: usize) -> Self {
        Self { slots: Vec::new(), pinned: BTreeMap::new(), free: capacity }
    }

    pub fn free_bytes(&self) -> usize {
        self.free
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        let taken = size.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        ensure!(taken <= self.free, OutOfMemory, "{size} bytes wanted, {} free", self.free);
        let mut bytes = Vec::new();
        ensure!(bytes.try_reserve_exact(size).is_ok(), OutOfMemory, "the host lacks {size} bytes");
        bytes.resize(size, POISON_BYTE);
        self.free -= taken;
        self.slots.push(Some(Allocation { bytes }));
        Ok(DEVICE_BASE + ((self.slots.len() as u64 - 1) << SLOT_BITS) + START_IN_SLOT)
    }

    /// Allocates a module's variable, which is zero after its `initial` bytes.
    pub fn allocate_variable(&mut self, size: usize, initial: &[u8]) -> Result<u64> {
        let address = self.allocate(size)?;
        let (allocation, _) = self.find(address)?;
        allocation.bytes.fill(0);
        allocation.bytes[..initial.len()].copy_from_slice(initial);
        Ok(address)
    }

    pub fn release(&mut self, address: u64) -> Result {
        let Ok((allocation, 0)) = self.find(address) else {
            bail!(InvalidValue, "{address:#x} is not the start of a live allocation");
        };
        self.free += allocation.bytes.len().next_multiple_of(GRANULE);
        self.slots[((address - DEVICE_BASE) >> SLOT_BITS) as usize] = None;
        Ok(())
    }

    pub fn allocate_pinned(&mut self, size: usize) -> Result<*mut u8> {
        let lacking = || error!(OutOfMemory, "the host lacks {size} bytes");
        ensure!(size > 0, InvalidValue, "an allocation of no bytes");
        // The real driver promises no whole pages: it packs small allocations together.
        let layout = Layout::from_size_align(size, GRANULE).map_err(|_| lacking())?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc(layout) }).ok_or_else(lacking)?;
        // SAFETY: `size` bytes were just allocated at `start`.
        unsafe { start.write_bytes(POISON_BYTE, size) };
        self.pinned.insert(start.as_ptr() as u64, Pinned { start, size, layout: Some(layout) });
        Ok(start.as_ptr())
    }

    pub fn release_pinned(&mut self, address: u64) -> Result {
        let is_ours = self.pinned.get(&address).is_some_and(|pinned| pinned.layout.is_some());
        ensure!(is_ours, InvalidValue, "{address:#x} is not the start of a pinned allocation");
        self.pinned.remove(&address);
        Ok(())
    }

    /// # Safety
    /// The `size` bytes at `start` stay valid until they are unregistered or `self` is dropped.
    pub unsafe fn register(&mut self, start: *mut u8, size: usize) -> Result {
        let address = start as u64;
        let Some(start) = NonNull::new(start).filter(|_| size > 0 && !Self::is_device(address))
        else {
            bail!(InvalidValue, "{size} bytes at {address:#x} are not host memory");
        };
        let last = self.pinned.range(..address.saturating_add(size as u64)).next_back();
        let overlaps = last.is_some_and(|(start, pinned)| start + pinned.size as u64 > address);
        ensure!(!overlaps, AlreadyRegistered, "memory at {address:#x} is pinned already");
        self.pinned.insert(address, Pinned { start, size, layout: None });
        Ok(())
    }

    pub fn unregister(&mut self, address: u64) -> Result {
        let is_lent = self.pinned.get(&address).is_some_and(|pinned| pinned.layout.is_none());
        ensure!(is_lent, NotRegistered, "{address:#x} is not the start of registered memory");
        self.pinned.remove(&address);
        Ok(())
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        self.find_pinned(address).is_some_and(|(pinned, offset)| offset < pinned.size)
    }

    pub fn is_device(address: u64) -> bool {
        address >= DEVICE_BASE
    }

    /// `length` bytes of one allocation, device or pinned.
    pub fn bytes(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        if Self::is_device(address) {
            let (allocation, offset) = self.find(address)?;
            check_bounds(offset, length, allocation.bytes.len())?;
            return Ok(&mut allocation.bytes[offset..offset + length]);
        }
        let near = |&(pinned, offset): &(&Pinned, usize)| offset < pinned.size + GRANULE;
        let Some((pinned, offset)) = self.find_pinned(address).filter(near) else {
            bail!(IllegalAddress, "{address:#x} is neither device nor pinned memory");
        };
        check_bounds(offset, length, pinned.size)?;
        // SAFETY: the range is inside a live, initialised allocation and `self` is borrowed
        // mutably. The host must leave these bytes alone while the device uses them, as on a GPU.
        Ok(unsafe { std::slice::from_raw_parts_mut(pinned.start.as_ptr().add(offset), length) })
    }

    fn find(&mut self, address: u64) -> Result<(&mut Allocation, usize)> {
        let slot = address.wrapping_sub(DEVICE_BASE) >> SLOT_BITS;
        let offset = (address % (1 << SLOT_BITS)).wrapping_sub(START_IN_SLOT);
        match self.slots.get_mut(slot as usize) {
            Some(Some(allocation)) => Ok((allocation, offset as usize)),
            Some(None) => bail!(IllegalAddress, "{address:#x} is in freed memory"),
            None => bail!(IllegalAddress, "{address:#x} is out of bounds of every allocation"),
        }
    }

    fn find_pinned(&self, address: u64) -> Option<(&Pinned, usize)> {
        let (start, pinned) = self.pinned.range(..=address).next_back()?;
        Some((pinned, (address - start) as usize))
    }
}

fn check_bounds(offset: usize, length: usize, size: usize) -> Result {
    ensure!(
        offset <= size && length <= size - offset,
        IllegalAddress,
        "{length} bytes at offset {} are out of bounds of an allocation of {size}",
        offset as isize
    );
    Ok(())
}
