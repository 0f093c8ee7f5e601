//! Host memory that the GPU copies to and from while the host goes on.
//!
//! A [`Pinned`] owns its bytes, and lends them only after its last copy has ended. So the host's
//! memory is never read or written behind Rust's back.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::context::Context;
use crate::driver::{self, Handle, Status};
use crate::error::{Check, Result};
use crate::{Gpu, Region};

/// A point in a stream, which the host or another stream can wait for.
pub(crate) struct Event {
    handle: Handle,
    context: Arc<Context>,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = Handle::default();
        context.bind()?;
        // SAFETY: it writes one handle.
        unsafe { driver::cuEventCreate(&mut handle, driver::EVENT_DISABLE_TIMING) }
            .to("create an event")?;
        Ok(Self { handle, context: context.clone() })
    }

    /// Marks the end of all that a `stream` of the current context has so far.
    pub fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is alive, and a `Gpu` passes only its own streams.
        unsafe { driver::cuEventRecord(self.handle, stream) }.to("record an event")
    }

    /// Holds back all that such a `stream` gets from now on.
    pub fn hold_back(&self, stream: Handle) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { driver::cuStreamWaitEvent(stream, self.handle, 0) }.to("wait for an event")
    }

    fn wait(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        unsafe { driver::cuEventSynchronize(self.handle) }.to("run the kernels")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours. If it has not happened yet, the driver frees it afterwards.
        let _ = self.context.bind().map(|()| unsafe { driver::cuEventDestroy_v2(self.handle) });
    }
}

pub struct Pinned {
    start: NonNull<u8>,
    layout: Layout,
    is_registered: bool,
    /// Whether a copy may be under way, and the event after it.
    is_busy: bool,
    pub(crate) copied: Event,
}

// SAFETY: it is the only way to reach its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Pinned {}
// SAFETY: a shared reference gives no access to them.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// The largest page of any system. No two registered ranges may share one.
    const PAGE: usize = 64 << 10;

    /// The memory that a buffer for so many `bytes` takes.
    pub fn footprint(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(Self::PAGE)
    }

    /// Waits for its last copy.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        if self.is_busy {
            self.copied.wait()?;
            self.is_busy = false;
        }
        // SAFETY: the allocation was zeroed, is ours alone, and no copy is under way.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) })
    }

    pub fn floats(&mut self) -> Result<&mut [f32]> {
        self.bytes().map(bytemuck::cast_slice_mut)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // If the end of a copy cannot be waited for, the memory is leaked.
        if self.bytes().is_ok() && self.copied.context.bind().is_ok() {
            // SAFETY: no copy is under way, and this undoes what `pinned` did.
            unsafe {
                if self.is_registered {
                    let _ = driver::cuMemHostUnregister(self.start.as_ptr());
                }
                alloc::dealloc(self.start.as_ptr(), self.layout);
            }
        }
    }
}

impl Gpu {
    /// At least so many `bytes`, which start as zeros.
    pub fn pinned(&mut self, bytes: usize) -> Result<Pinned> {
        let copied = Event::new(&self.context)?;
        let layout = Layout::from_size_align(Pinned::footprint(bytes), Pinned::PAGE);
        let layout = layout.expect("no buffer is half of the address space");
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        let start = start.unwrap_or_else(|| alloc::handle_alloc_error(layout));
        let mut pinned = Pinned { start, layout, is_registered: false, is_busy: false, copied };
        // SAFETY: the range stays allocated until `drop` has unregistered it.
        match unsafe { driver::cuMemHostRegister_v2(start.as_ptr(), layout.size(), 0) } {
            // A system may limit or forbid pinning. Copies are then slower, and just as right.
            Status::NOT_SUPPORTED
            | Status::NOT_PERMITTED
            | Status::OPERATING_SYSTEM
            | Status::OUT_OF_MEMORY => {}
            status => {
                status.to("pin host memory")?;
                pinned.is_registered = true;
            }
        }
        Ok(pinned)
    }

    /// Starts to fill all of `to` from the start of `from`, after the work so far.
    pub fn send(&mut self, to: Region, from: &mut Pinned) -> Result<()> {
        self.start()?;
        self.send_on(self.stream, to, from)
    }

    pub(crate) fn send_on(&self, stream: Handle, to: Region, from: &mut Pinned) -> Result<()> {
        let (address, host) = (self.owner.bytes(to, to.bytes), from.bytes()?[..to.bytes].as_ptr());
        self.context.bind()?;
        // SAFETY: both ranges are valid, and `guard` keeps the host's from any use until the end.
        unsafe { driver::cuMemcpyHtoDAsync_v2(address, host, to.bytes, stream) }
            .to("copy to the GPU")?;
        self.guard(stream, from)
    }

    /// Starts to copy all of `from` to the start of `to`, after the work so far.
    pub fn fetch(&mut self, to: &mut Pinned, from: Region) -> Result<()> {
        let (host, address) =
            (to.bytes()?[..from.bytes].as_mut_ptr(), self.owner.bytes(from, from.bytes));
        self.start()?;
        // SAFETY: as in `send_on`.
        unsafe { driver::cuMemcpyDtoHAsync_v2(host, address, from.bytes, self.stream) }
            .to("copy from the GPU")?;
        self.guard(self.stream, to)
    }

    fn guard(&self, stream: Handle, pinned: &mut Pinned) -> Result<()> {
        pinned.is_busy = true;
        // Without its event, nothing else could wait for the copy.
        pinned.copied.record(stream).inspect_err(|_| _ = self.wait_for(stream))
    }
}
