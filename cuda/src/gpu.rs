//! One GPU: its memory, and the one stream that puts all its work in order.
//!
//! A copy to or from the host has ended when its call returns, so the host's memory is never read
//! or written behind Rust's back.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;
use nibmul_kernels::Format;

use crate::context::{Context, Info};
use crate::error::{Check, Result};
use crate::launch::{self, Graph, Launches};
use crate::multiply;
use crate::region::{GpuArena, Region};

pub(crate) const SM_75: &str = concat!(include_str!("../ptx/sm_75.ptx"), "\0");
pub(crate) const SM_80: &str = concat!(include_str!("../ptx/sm_80.ptx"), "\0");
/// Decode has a graph for each number of tokens in a pass.
const MOST_GRAPHS: usize = 16;
/// If this variable is set, every piece is an allocation of its own, so that the emulator or a
/// sanitizer sees a kernel run from one into the next.
const ALLOCATE_APART: &str = "NIBMUL_CUDA_ALLOCATE_APART";

pub struct Gpu {
    pub(crate) info: Info,
    pub(crate) pending: Launches,
    pub(crate) grids: Vec<(Format, Region)>,
    graphs: VecDeque<Graph>,
    allocations: Vec<sys::CUdeviceptr>,
    pinned: Vec<*mut c_void>,
    module: sys::CUmodule,
    stream: sys::CUstream,
    context: Context,
}

// SAFETY: the driver's handles may be used from any thread that binds their context, which every
// method does first.
unsafe impl Send for Gpu {}
// SAFETY: the driver is safe to call from several threads.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Opens GPU number `index`, and has the driver compile the kernels for it.
    pub fn open(index: usize) -> Result<Self> {
        let context = Context::open(index)?;
        let mut gpu = Self {
            info: context.info()?,
            pending: Launches::default(),
            grids: Vec::new(),
            graphs: VecDeque::new(),
            allocations: Vec::new(),
            pinned: Vec::new(),
            module: null_mut(),
            stream: null_mut(),
            context,
        };
        let ptx = if gpu.info.capability < (8, 0) { SM_75 } else { SM_80 };
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: `info` bound the context, the PTX ends in a zero, and each call writes one handle.
        unsafe {
            sys::cuStreamCreate(&mut gpu.stream, non_blocking).to("create a stream")?;
            sys::cuModuleLoadData(&mut gpu.module, ptx.as_ptr().cast()).to("load the kernels")?;
            let matvec = launch::function(gpu.module, multiply::MATVEC)?;
            sys::cuFuncSetAttribute(matvec, limit, gpu.room_for_tokens() as i32)
                .to("raise the limit of shared memory")?;
        }
        gpu.upload_grids()?;
        Ok(gpu)
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What no process is using now.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.context.free_and_total_bytes()?.0)
    }

    /// Runs `build` twice: to measure, and then on real memory, which is not cleared.
    pub fn allocate<R>(&mut self, build: impl Fn(&mut GpuArena) -> R) -> Result<R> {
        let mut measured = GpuArena::default();
        build(&mut measured);
        let pieces = measured.pieces.iter();
        let addresses = if std::env::var_os(ALLOCATE_APART).is_some() {
            pieces.map(|piece| self.allocate_bytes(piece.len())).collect::<Result<_>>()?
        } else {
            let base = self.allocate_bytes(measured.end())?;
            pieces.map(|piece| base + piece.start as u64).collect()
        };
        Ok(build(&mut GpuArena { pieces: Vec::new(), addresses }))
    }

    fn allocate_bytes(&mut self, bytes: usize) -> Result<u64> {
        let mut base = 0;
        self.context.bind()?;
        // SAFETY: it writes one address.
        unsafe { sys::cuMemAlloc_v2(&mut base, bytes.max(1)) }
            .to(format_args!("allocate {bytes} bytes"))?;
        self.allocations.push(base);
        Ok(base)
    }

    /// Lets copies reach `bytes` directly. They should be whole pages, and outlive the `Gpu`.
    pub fn pin(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.context.bind()?;
        let start = bytes.as_mut_ptr().cast();
        // SAFETY: the range is valid, and the driver touches it only during our copies.
        match unsafe { sys::cuMemHostRegister_v2(start, bytes.len(), 0) } {
            // A system may limit or forbid pinning. Copies are then slower, and just as right.
            sys::CUresult::CUDA_ERROR_NOT_SUPPORTED
            | sys::CUresult::CUDA_ERROR_NOT_PERMITTED
            | sys::CUresult::CUDA_ERROR_OPERATING_SYSTEM
            | sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(()),
            result => result.to("pin host memory")?,
        }
        self.pinned.push(start);
        Ok(())
    }

    /// Starts the recorded launches.
    pub fn start(&mut self) -> Result<()> {
        let started = self.context.bind().and_then(|()| {
            // SAFETY: `self` keeps the handles alive, and their context is now current.
            unsafe { self.pending.issue(self.module, self.stream) }
        });
        self.pending.clear();
        started
    }

    /// Starts them as one graph, which is built the first time that these very launches are seen.
    pub fn start_as_graph(&mut self) -> Result<()> {
        let started = if self.pending.is_empty() { Ok(()) } else { self.replay() };
        self.pending.clear();
        started
    }

    fn replay(&mut self) -> Result<()> {
        self.context.bind()?;
        let known = self.graphs.iter().position(|graph| graph.launches == self.pending);
        let graph = match known.and_then(|index| self.graphs.remove(index)) {
            Some(graph) => graph,
            // SAFETY: as in `start`. Graphs are dropped here and in `drop`, after binding.
            None => unsafe { Graph::capture(&self.pending, self.module, self.stream) }?,
        };
        self.graphs.truncate(MOST_GRAPHS - 1);
        self.graphs.push_front(graph);
        // SAFETY: both handles are alive.
        unsafe { sys::cuGraphLaunch(self.graphs[0].handle, self.stream) }.to("launch a graph")
    }

    /// Forgets the launches that were recorded and not started.
    pub fn discard(&mut self) {
        self.pending.clear();
    }

    /// Runs everything so far to its end.
    pub fn finish(&mut self) -> Result<()> {
        self.start()?;
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.stream) }.to("run the kernels")
    }

    /// Fills the start of `to`.
    pub fn upload(&mut self, to: Region, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        self.start()?;
        let (to, host) = (to.holding(from.len()), from.as_ptr().cast());
        // SAFETY: both ranges are valid, and `from` is borrowed until the copy has finished.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, host, from.len(), self.stream) }
            .to("copy to the GPU")?;
        self.finish()
    }

    /// Reads the start of `from`.
    pub fn download(&mut self, to: &mut [u8], from: Region) -> Result<()> {
        self.start()?;
        let (host, from) = (to.as_mut_ptr().cast(), from.holding(to.len()));
        // SAFETY: both ranges are valid, and `to` is borrowed until the copy has finished.
        unsafe { sys::cuMemcpyDtoHAsync_v2(host, from, to.len(), self.stream) }
            .to("copy from the GPU")?;
        self.finish()
    }

    /// Fills the start of `to`, which must not overlap `from`.
    pub fn copy(&mut self, to: Region, from: Region) -> Result<()> {
        if from.bytes == 0 {
            return Ok(());
        }
        self.start()?;
        let to = to.holding(from.bytes);
        // SAFETY: it touches only the GPU's memory.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to, from.address, from.bytes, self.stream) }
            .to("copy within the GPU")
    }

    pub fn zero(&mut self, region: Region) -> Result<()> {
        if region.bytes == 0 {
            return Ok(());
        }
        self.start()?;
        // SAFETY: it touches only the GPU's memory.
        unsafe { sys::cuMemsetD8Async(region.address, 0, region.bytes, self.stream) }
            .to("clear memory")
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: each handle is ours and is freed once, after the work that uses it has ended.
        unsafe {
            if !self.stream.is_null() {
                let _ = sys::cuStreamSynchronize(self.stream);
                self.graphs.clear();
                let _ = sys::cuStreamDestroy_v2(self.stream);
            }
            self.pinned.iter().for_each(|&start| _ = sys::cuMemHostUnregister(start));
            self.allocations.iter().for_each(|&base| _ = sys::cuMemFree_v2(base));
            if !self.module.is_null() {
                let _ = sys::cuModuleUnload(self.module);
            }
        }
    }
}
