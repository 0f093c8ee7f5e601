//! Reading weights without leaving them in the page cache.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Extent;
use crate::error::{Error, Result};
use crate::sys::{self, SharedFile};

/// Direct reads must start, end and land on multiples of the disk's block, which is at most this.
pub const BLOCK: usize = 4096;

/// Waits for the first read that goes through the page cache, and is then gone.
static FALLBACK_LISTENER: Mutex<Option<fn(&Path)>> = Mutex::new(None);

/// Has `listener` called once, with the file, if direct I/O ever gives way to buffered reads.
/// That can happen on any thread, while loading or long after.
#[cfg(any(test, feature = "cli"))]
pub fn on_buffered_fallback(listener: fn(&Path)) {
    if let Ok(mut slot) = FALLBACK_LISTENER.lock() {
        *slot = Some(listener);
    }
}

/// The buffer that holds the blocks around `bytes` bytes, wherever they start.
pub fn buffer_bytes(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK) + BLOCK
}

/// The bytes of `extent`, in a buffer that it was read into.
pub fn contents<'a>(buffer: &'a [u8], extent: &Extent) -> &'a [u8] {
    &buffer[extent.offset as usize % BLOCK..][..extent.bytes()]
}

/// An open file. Tests put faulty ones in its place.
pub trait Source: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    fn drop_cached(&self, offset: u64, len: u64);
}

impl Source for SharedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        Self::read_at(self, buffer, offset)
    }

    fn drop_cached(&self, offset: u64, len: u64) {
        sys::drop_cached(self.file(), offset, len);
    }
}

/// One file of a model.
pub struct Disk {
    path: PathBuf,
    buffered: Box<dyn Source>,
    direct: Option<Box<dyn Source>>,
    /// Cleared for good when the file system refuses or garbles a direct read.
    direct_works: AtomicBool,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let buffered = File::open(path).map_err(Error::io("open", path))?;
        sys::disable_read_ahead(&buffered);
        let direct =
            sys::open_direct(path).ok().map(|file| Box::new(SharedFile::new(file, true)) as _);
        Ok(Self::new(path, Box::new(SharedFile::new(buffered, false)), direct))
    }

    pub fn new(path: &Path, buffered: Box<dyn Source>, direct: Option<Box<dyn Source>>) -> Self {
        #[repr(align(4096))]
        struct Block([u8; BLOCK]);
        let first_block = |source: &dyn Source, alignment| {
            let mut block = Block([0; BLOCK]);
            read_fully(source, &mut block.0, 0, BLOCK, alignment).ok().map(|_| block.0)
        };
        let agree = direct
            .as_deref()
            .is_some_and(|direct| first_block(direct, BLOCK) == first_block(&*buffered, 1));
        Self { path: path.to_owned(), buffered, direct, direct_works: agree.into() }
    }

    pub fn is_direct(&self) -> bool {
        self.direct_works.load(Relaxed)
    }

    /// Drops the first `len` bytes from the page cache.
    pub fn forget_start(&self, len: u64) {
        self.buffered.drop_cached(0, len);
    }

    /// Reads a few rows through `buffer`, as floats.
    pub fn read_values(
        &self,
        buffer: &mut [u8],
        extent: &Extent,
        values: &mut [f32],
    ) -> Result<()> {
        self.read(buffer, extent.offset, extent.bytes())?;
        extent.format.dequantize(contents(buffer, extent), values);
        Ok(())
    }

    /// Reads the blocks that enclose `len` bytes at `offset` into an aligned buffer.
    pub fn read(&self, buffer: &mut [u8], offset: u64, len: usize) -> Result<()> {
        let start = offset - offset % BLOCK as u64;
        let needed = (offset - start) as usize + len;
        let buffer = &mut buffer[..needed.next_multiple_of(BLOCK)];
        if let Some(direct) = self.direct.as_deref().filter(|_| self.is_direct()) {
            match read_fully(direct, buffer, start, needed, BLOCK) {
                Ok(read) if read >= needed => return Ok(()),
                Err(error) if error.kind() != ErrorKind::InvalidInput => {
                    return Err(Error::io("read", &self.path)(error));
                }
                _ => self.direct_works.store(false, Relaxed),
            }
        }
        let read = read_fully(&*self.buffered, buffer, start, needed, 1);
        self.buffered.drop_cached(start, buffer.len() as u64);
        if read.map_err(Error::io("read", &self.path))? < needed {
            return Err(truncated(&self.path, start + needed as u64));
        }
        if let Ok(mut slot) = FALLBACK_LISTENER.lock()
            && let Some(listener) = slot.take()
        {
            listener(&self.path);
        }
        Ok(())
    }
}

pub fn file_bytes(path: &Path) -> Result<u64> {
    Ok(path.metadata().map_err(Error::io("open", path))?.len())
}

pub fn truncated(path: &Path, end: u64) -> Error {
    Error::InvalidModel(format!(
        "{} was truncated while in use: it now ends before byte {end}",
        path.display()
    ))
}

/// Reads until `needed` bytes are in or no more come, and returns how many are. After a short read
/// it resumes from a multiple of `alignment`.
fn read_fully(
    source: &dyn Source,
    buffer: &mut [u8],
    offset: u64,
    needed: usize,
    alignment: usize,
) -> io::Result<usize> {
    let mut filled = 0;
    while filled < needed {
        let resume = filled - filled % alignment;
        match source.read_at(&mut buffer[resume..], offset + resume as u64) {
            Ok(read) if resume + read <= filled => break,
            Ok(read) => filled = resume + read,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
