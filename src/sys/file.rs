//! Positional reads, links, and keeping files out of the page cache.

use std::fs::File;
use std::io;
#[cfg(unix)]
use std::os::fd::AsRawFd;
use std::path::Path;

/// Whether stdin is a pipe or a file with bytes that are not read yet. This takes none of them.
pub fn has_unread_input() -> bool {
    #[cfg(unix)]
    let has_bytes = {
        let mut count: libc::c_int = 0;
        // SAFETY: FIONREAD writes one `int`, and `count` outlives the call.
        unsafe {
            libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &raw mut count) == 0 && count != 0
        }
    };
    // Windows has no one call that tells for both.
    #[cfg(windows)]
    let has_bytes = true;
    has_bytes && !io::IsTerminal::is_terminal(&io::stdin())
}

/// Makes a symbolic link.
pub fn link_file(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}

/// One `pread`: it may be short, and returns 0 at the end of the file.
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}

/// A handle to read an open file through, from any thread.
pub struct SharedFile {
    file: File,
    /// Windows runs a handle's reads one at a time, so each reader takes one of its own from here.
    #[cfg(windows)]
    idle: std::sync::Mutex<Vec<File>>,
    #[cfg(windows)]
    flags: u32,
}

#[cfg(windows)]
const FILE_FLAG_NO_BUFFERING: u32 = 0x2000_0000;

impl SharedFile {
    /// `is_direct` says whether it came from [`open_direct`].
    #[cfg_attr(not(windows), allow(unused_variables))]
    pub fn new(file: File, is_direct: bool) -> Self {
        Self {
            file,
            #[cfg(windows)]
            idle: Default::default(),
            #[cfg(windows)]
            flags: if is_direct { FILE_FLAG_NO_BUFFERING } else { 0 },
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    #[cfg(not(windows))]
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        read_at(&self.file, buffer, offset)
    }

    #[cfg(windows)]
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let idle = || self.idle.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let taken = idle().pop();
        let own = taken.map_or_else(|| self.reopen(), Ok)?;
        let outcome = read_at(&own, buffer, offset);
        idle().push(own);
        outcome
    }

    /// A duplicate would share the first handle's queue, and the path may by now name another file.
    #[cfg(windows)]
    fn reopen(&self) -> io::Result<File> {
        use std::os::windows::io::{AsRawHandle, HandleOrInvalid, OwnedHandle, RawHandle};
        const GENERIC_READ: u32 = 0x8000_0000;
        const SHARE_ALL: u32 = 7;
        #[link(name = "kernel32")]
        unsafe extern "system" {
            fn ReOpenFile(file: RawHandle, access: u32, share: u32, flags: u32) -> HandleOrInvalid;
        }
        // SAFETY: the handle is open, and the one that comes back is new and ours.
        let handle =
            unsafe { ReOpenFile(self.file.as_raw_handle(), GENERIC_READ, SHARE_ALL, self.flags) };
        OwnedHandle::try_from(handle).map(File::from).map_err(|_| io::Error::last_os_error())
    }
}

/// Opens a file whose reads bypass the page cache. They must be aligned to the disk's blocks.
pub fn open_direct(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true);
    #[cfg(target_os = "linux")]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_DIRECT);
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::custom_flags(&mut options, FILE_FLAG_NO_BUFFERING);
    let file = options.open(path)?;
    #[cfg(target_os = "macos")]
    // SAFETY: the descriptor is open, and this command takes an integer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_NOCACHE, 1) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}

/// Asks the system to read only the bytes that are asked for.
#[cfg_attr(windows, allow(unused_variables))]
pub fn disable_read_ahead(file: &File) {
    #[cfg(target_os = "linux")]
    advise(file, 0, 0, libc::POSIX_FADV_RANDOM);
    #[cfg(target_os = "macos")]
    // SAFETY: the descriptor is open, and this command takes an integer.
    unsafe {
        libc::fcntl(file.as_raw_fd(), libc::F_RDAHEAD, 0);
    }
}

/// Asks the system to drop a range from the page cache; a `len` of 0 means up to the end.
/// Only Linux can, and only pages that are already on the disk.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn drop_cached(file: &File, offset: u64, len: u64) {
    #[cfg(target_os = "linux")]
    advise(file, offset, len, libc::POSIX_FADV_DONTNEED);
}

#[cfg(target_os = "linux")]
fn advise(file: &File, offset: u64, len: u64, advice: libc::c_int) {
    // SAFETY: the descriptor is open, and the call touches no memory of ours. It is only advice,
    // so a refusal needs no handling.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), offset as _, len as _, advice) };
}

/// How much of a file is in the page cache, by `mincore`.
#[cfg(unix)]
pub fn cached_bytes(file: &File) -> Option<u64> {
    let mapping = super::map_file(file).ok()?;
    let page = super::page_bytes();
    let mut flags = vec![0u8; mapping.len().div_ceil(page)];
    // SAFETY: the range is mapped, and `flags` has a byte for each of its pages.
    let status =
        unsafe { libc::mincore(mapping.as_ptr() as _, mapping.len(), flags.as_mut_ptr().cast()) };
    (status == 0).then(|| (flags.iter().filter(|&flag| flag & 1 != 0).count() * page) as u64)
}

#[cfg(not(unix))]
pub fn cached_bytes(_file: &File) -> Option<u64> {
    None
}
