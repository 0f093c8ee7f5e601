//! Memory straight from the system, so that what we plan is what we hold.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut};

use crate::error::{Error, Result};
use crate::size::Size;

const HUGE_PAGE: usize = 2 << 20;

/// A piece of an [`Arena`]. It starts as zeros, and can move between threads.
pub struct Buffer<T> {
    start: NonNull<T>,
    len: usize,
    _mapping: Option<Arc<MmapMut>>,
}

// SAFETY: a buffer is the only way to reach its items, as a `Box<[T]>` is.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `Arena::take` gave this range, aligned and zeroed, to this buffer alone, and
        // `_mapping` keeps it mapped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// Huge pages are read faster, and filled from the disk up to twice as fast.
/// Small ones cost nothing until each is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    Huge,
    Small,
}

/// Hands out the pieces of one mapping, or only counts them.
///
/// The plan and the allocation run the same code, so they cannot drift apart.
pub struct Arena {
    mapping: Option<(Arc<MmapMut>, NonNull<u8>)>,
    used: usize,
}

impl Arena {
    /// The bytes that `build` takes. Its buffers are empty.
    pub fn measure<R>(build: impl FnOnce(&mut Self) -> R) -> u64 {
        let mut arena = Self { mapping: None, used: 0 };
        build(&mut arena);
        arena.used as u64
    }

    /// Runs `build` twice: to measure, and then on real memory.
    pub fn allocate<R>(pages: Pages, build: impl Fn(&mut Self) -> R) -> Result<R> {
        let bytes = Self::measure(&build);
        // Only aligned ranges get huge pages. The slack is never touched, so it takes no memory.
        let mut mapping = MmapMut::map_anon((bytes as usize).saturating_add(HUGE_PAGE))
            .map_err(|cause| Error::Io { action: format!("allocate {}", Size(bytes)), cause })?;
        let skipped = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // These fail only where there are no huge pages.
        #[cfg(target_os = "linux")]
        {
            let _ = mapping.advise(memmap2::Advice::NoHugePage);
            if pages == Pages::Huge {
                let _ = mapping.advise_range(memmap2::Advice::HugePage, skipped, bytes as usize);
            }
        }
        #[cfg(not(target_os = "linux"))]
        let _ = pages;
        let start = NonNull::from(&mut mapping[skipped..]).cast();
        Ok(build(&mut Self { mapping: Some((Arc::new(mapping), start)), used: 0 }))
    }

    /// The next `len` items. They start on a cache line, and on a page if all before were whole pages.
    pub fn take<T: Pod>(&mut self, len: usize) -> Buffer<T> {
        const LINE: usize = 64;
        const { assert!(align_of::<T>() <= LINE) };
        let offset = self.used;
        self.used = offset.saturating_add(
            len.saturating_mul(size_of::<T>()).saturating_add(LINE - 1) & !(LINE - 1),
        );
        let Some((mapping, start)) = &self.mapping else {
            return Buffer { start: NonNull::dangling(), len: 0, _mapping: None };
        };
        assert!(self.used <= mapping.len() - HUGE_PAGE, "the arena was measured differently");
        // SAFETY: `start` is less than a huge page in, so the assertion keeps this inside the mapping.
        let start = unsafe { start.add(offset) }.cast();
        Buffer { start, len, _mapping: Some(mapping.clone()) }
    }
}

/// The size of a small page.
pub fn page_bytes() -> usize {
    #[cfg(unix)]
    // SAFETY: `sysconf` has no preconditions.
    if let Ok(bytes) = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }) {
        return bytes;
    }
    4096
}

/// Maps a whole file for reading.
pub fn map_file(file: &File) -> io::Result<Mmap> {
    // SAFETY: any bytes are valid weights, and no length or index is ever derived from them. So
    // a writer can spoil the answer or, by cutting the file, end the process, but nothing worse.
    let mapping = unsafe { Mmap::map(file) }?;
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping)
}
