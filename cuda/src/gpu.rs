//! One GPU: its memory, and the stream that puts all its work in order.

use std::collections::VecDeque;
use std::sync::Arc;

use nibmul_kernels::Format;

use crate::context::{Context, Info};
use crate::driver::{self, Handle};
use crate::error::{Check, Error, Result};
use crate::launch::{Graph, Launches};
use crate::modules::{Module, Modules};
use crate::region::{GpuArena, Owner, Region};
use crate::spans::Spans;
use crate::{Variant, Variants};

/// The most launches in all graphs together. Decode has a graph for each number of tokens in a pass
/// or, if the host helps, for each stretch between two hand-overs.
const MOST_GRAPH_LAUNCHES: usize = 8192;
/// If this variable is set, every piece is an allocation of its own, so that the emulator or a
/// sanitizer sees a kernel run from one into the next.
const ALLOCATE_APART: &str = "NIBMUL_CUDA_ALLOCATE_APART";

pub struct Gpu {
    pub(crate) info: Info,
    pub(crate) owner: Owner,
    pub(crate) pending: Launches,
    pub(crate) grids: Vec<(Format, Region)>,
    pub(crate) spans: Spans,
    pub(crate) variants: Variants,
    graphs: VecDeque<Graph>,
    allocations: Vec<u64>,
    modules: Modules,
    /// Every launch is on this stream. The other only copies weights, while kernels run.
    pub(crate) stream: Handle,
    pub(crate) copy_stream: Handle,
    pub(crate) context: Arc<Context>,
}

impl Gpu {
    /// Opens GPU number `index`, and has the driver compile the kernels that the environment selects.
    pub fn open(index: usize) -> Result<Self> {
        let context = Context::open(index)?;
        let info = context.info()?;
        let mut gpu = Self {
            modules: Modules::new(&info),
            info,
            owner: Owner::fresh(),
            pending: Launches::default(),
            grids: Vec::new(),
            spans: Spans::default(),
            graphs: VecDeque::new(),
            allocations: Vec::new(),
            variants: Variants::default(),
            stream: Handle::default(),
            copy_stream: Handle::default(),
            context: context.into(),
        };
        for stream in [&mut gpu.stream, &mut gpu.copy_stream] {
            // SAFETY: `info` bound the context, and this writes one handle.
            unsafe { driver::cuStreamCreate(stream, driver::STREAM_NON_BLOCKING) }
                .to("create a stream")?;
        }
        gpu.load_kernels(Variants::from_environment()?)?;
        gpu.upload_grids()?;
        Ok(gpu)
    }

    /// Runs everything so far to its end, and takes these `variants` from now on.
    ///
    /// A recurrent state's layout depends on whether its kernel is plain, so none outlasts such a change.
    pub fn select(&mut self, variants: Variants) -> Result<()> {
        self.finish()?;
        self.load_kernels(variants)
    }

    /// No launch may be recorded or running.
    fn load_kernels(&mut self, variants: Variants) -> Result<()> {
        let is_dependent = variants.has(Variant::DependentLaunch);
        if is_dependent && !self.info.has_dependent_launch {
            return Err(Error::new(format!(
                "{} names dependent-launch, which needs compute capability 9.0 and driver 545",
                Variants::VARIABLE
            )));
        }
        self.variants = variants;
        // SAFETY: the callers have bound the context, and the graphs go before their kernels do.
        unsafe {
            if is_dependent != self.modules.are_dependent {
                self.graphs.clear();
                self.modules.unload();
                self.modules.are_dependent = is_dependent;
            }
            self.modules.load(Module::Default)?;
            if variants.needs_module() {
                self.modules.load(Module::Variants)?;
            }
        }
        Ok(())
    }

    pub(crate) fn shared_room(&self) -> usize {
        self.modules.shared_room
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What no process is using now.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.context.free_and_total_bytes()?.0)
    }

    /// Runs `build` twice: to measure, and then on real memory, which is not cleared.
    ///
    /// # Panics
    /// Panics if it asks for other sizes the second time.
    pub fn allocate<R>(&mut self, build: impl Fn(&mut GpuArena) -> R) -> Result<R> {
        let mut measured = GpuArena::default();
        build(&mut measured);
        let apart = std::env::var_os(ALLOCATE_APART).is_some();
        let base = if apart { 0 } else { self.allocate_bytes(measured.end())? };
        let mut regions = Vec::new();
        for piece in &measured.pieces {
            let address =
                if apart { self.allocate_bytes(piece.len())? } else { base + piece.start as u64 };
            regions.push(Region { address, bytes: piece.len(), owner: self.owner });
        }
        Ok(build(&mut GpuArena { pieces: Vec::new(), regions: Some(regions) }))
    }

    /// Runs `work` with no spans, and then frees all that it allocated. It must keep none of those regions.
    pub(crate) fn with_temporary_memory(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.finish()?;
        let (kept, spans) = (self.allocations.len(), std::mem::take(&mut self.spans));
        let outcome = work(self);
        self.discard();
        self.spans = spans;
        // If the work cannot be waited for, its memory stays until the `Gpu` is dropped.
        let freed = self.finish().map(|()| {
            for base in self.allocations.drain(kept..) {
                // SAFETY: it is ours, no launch is running, and no region of it is left.
                let _ = unsafe { driver::cuMemFree_v2(base) };
            }
        });
        outcome.and(freed)
    }

    fn allocate_bytes(&mut self, bytes: usize) -> Result<u64> {
        let mut base = 0;
        self.context.bind()?;
        // SAFETY: it writes one address.
        unsafe { driver::cuMemAlloc_v2(&mut base, bytes.max(1)) }
            .to(format_args!("allocate {bytes} bytes"))?;
        self.allocations.push(base);
        Ok(base)
    }

    /// Starts the recorded launches.
    pub fn start(&mut self) -> Result<()> {
        let started = self.context.bind().and_then(|()| {
            // SAFETY: `self` keeps the handles alive, and their context is now current.
            unsafe { self.pending.issue(&self.modules, self.stream) }
        });
        self.pending.clear();
        started
    }

    /// Starts them as one graph, which is built the first time that these very launches are seen.
    pub fn start_as_graph(&mut self) -> Result<()> {
        if self.variants.has(Variant::PlainLaunches) {
            return self.start();
        }
        let started = if self.pending.is_empty() { Ok(()) } else { self.replay() };
        self.pending.clear();
        started
    }

    fn replay(&mut self) -> Result<()> {
        self.context.bind()?;
        let known = self.graphs.iter().position(|graph| graph.launches == self.pending);
        let graph = match known.and_then(|index| self.graphs.remove(index)) {
            Some(graph) => graph,
            None => {
                let held = |graphs: &VecDeque<Graph>| {
                    graphs.iter().map(|it| it.launches.count()).sum::<usize>()
                };
                while held(&self.graphs) > MOST_GRAPH_LAUNCHES.saturating_sub(self.pending.count())
                {
                    self.graphs.pop_front();
                }
                // SAFETY: as in `start`. Graphs are dropped here and in `drop`, after binding.
                unsafe { Graph::capture(&self.pending, &self.modules, self.stream) }?
            }
        };
        let handle = graph.handle;
        self.graphs.push_back(graph);
        // SAFETY: both handles are alive.
        unsafe { driver::cuGraphLaunch(handle, self.stream) }.to("launch a graph")
    }

    /// Forgets the launches that were recorded and not started.
    pub fn discard(&mut self) {
        self.pending.clear();
    }

    /// Runs everything so far to its end.
    pub fn finish(&mut self) -> Result<()> {
        self.start()?;
        self.wait_for(self.stream)
    }

    pub(crate) fn wait_for(&self, stream: Handle) -> Result<()> {
        // SAFETY: the stream is one of ours, and so alive.
        unsafe { driver::cuStreamSynchronize(stream) }.to("run the kernels")
    }

    /// Fills the start of `to`, and waits for that.
    pub fn upload(&mut self, to: Region, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        self.start()?;
        let to = self.owner.bytes(to, from.len());
        // SAFETY: both ranges are valid, and `from` is borrowed until the copy has finished.
        unsafe { driver::cuMemcpyHtoDAsync_v2(to, from.as_ptr(), from.len(), self.stream) }
            .to("copy to the GPU")?;
        self.wait_for(self.stream)
    }

    /// Reads the start of `from`.
    pub fn download(&mut self, to: &mut [u8], from: Region) -> Result<()> {
        self.start()?;
        let from = self.owner.bytes(from, to.len());
        // SAFETY: both ranges are valid, and `to` is borrowed until the copy has finished.
        unsafe { driver::cuMemcpyDtoHAsync_v2(to.as_mut_ptr(), from, to.len(), self.stream) }
            .to("copy from the GPU")?;
        self.wait_for(self.stream)
    }

    /// Fills the start of `to`, which must not overlap `from`.
    pub fn copy(&mut self, to: Region, from: Region) -> Result<()> {
        if from.bytes == 0 {
            return Ok(());
        }
        self.start()?;
        let [to_address, from_address] = [to, from].map(|it| self.owner.bytes(it, from.bytes));
        // SAFETY: it touches only our part of the GPU's memory.
        unsafe { driver::cuMemcpyDtoDAsync_v2(to_address, from_address, from.bytes, self.stream) }
            .to("copy within the GPU")
    }

    pub fn zero(&mut self, region: Region) -> Result<()> {
        self.fill(region, 0)
    }

    pub fn fill(&mut self, region: Region, byte: u8) -> Result<()> {
        if region.bytes == 0 {
            return Ok(());
        }
        self.start()?;
        let address = self.owner.bytes(region, region.bytes);
        // SAFETY: it touches only our part of the GPU's memory.
        unsafe { driver::cuMemsetD8Async(address, byte, region.bytes, self.stream) }
            .to("clear memory")
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.context.bind();
        let exists = |handle: &Handle| *handle != Handle::default();
        // SAFETY: each handle is ours and is freed once, after the work that uses it has ended.
        unsafe {
            for stream in [self.stream, self.copy_stream].into_iter().filter(exists) {
                let _ = driver::cuStreamSynchronize(stream);
                let _ = driver::cuStreamDestroy_v2(stream);
            }
            self.graphs.clear();
            self.allocations.iter().for_each(|&base| _ = driver::cuMemFree_v2(base));
            self.modules.unload();
        }
    }
}
