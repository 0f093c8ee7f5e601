//! Launches as plain data, so that a pass can be compared with an earlier one and replayed.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use bytemuck::Pod;

use crate::driver::{self, Handle};
use crate::error::{Check, Result};
use crate::modules::{Module, Modules};

/// A kernel's name, and the shape of one launch of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub module: Module,
    pub kernel: &'static CStr,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Shape {
    pub fn new(kernel: &'static CStr, grid: [usize; 3], threads: usize) -> Self {
        Self { module: Module::Default, kernel, grid, threads, shared_bytes: 0 }
    }

    /// The same for a kernel in `kernels/variants`.
    pub fn variant(kernel: &'static CStr, grid: [usize; 3], threads: usize) -> Self {
        Self { module: Module::Variants, ..Self::new(kernel, grid, threads) }
    }
}

/// Launches, in order. Each kernel takes one structure.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Launches {
    arguments: Vec<u64>,
    shapes: Vec<(Shape, Range<usize>)>,
}

impl Launches {
    pub fn push<T: Pod>(&mut self, shape: Shape, argument: &T) {
        if shape.grid.contains(&0) {
            return;
        }
        let start = self.arguments.len();
        self.arguments.extend_from_slice(bytemuck::cast_slice(std::slice::from_ref(argument)));
        self.shapes.push((shape, start..self.arguments.len()));
    }

    pub fn count(&self) -> usize {
        self.shapes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    pub fn clear(&mut self) {
        self.arguments.clear();
        self.shapes.clear();
    }

    /// Gives each launch to the driver.
    ///
    /// The first is never a dependent one. So weights that earlier work wrote are in place before
    /// any of these can ask for them, as long as `arrange` is the last launch of its list.
    ///
    /// # Safety
    /// The stream must be alive, and its context and the modules' current.
    pub unsafe fn issue(&self, modules: &Modules, stream: Handle) -> Result<()> {
        for (index, (shape, words)) in self.shapes.iter().enumerate() {
            let dependent = driver::LaunchAttribute::DEPENDENT;
            let config = driver::LaunchConfig {
                grid: shape.grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX)),
                block: [shape.threads as u32, 1, 1],
                shared_bytes: shape.shared_bytes as u32,
                stream,
                attributes: &raw const dependent,
                attribute_count: (modules.are_dependent && index > 0).into(),
            };
            let argument = self.arguments[words.clone()].as_ptr().cast::<c_void>();
            // SAFETY: the caller vouches for the handles. The driver copies the kernel's one
            // argument, which each operation declares with the size that the kernel does.
            unsafe {
                let kernel = modules.function(shape)?;
                driver::cuLaunchKernelEx(&config, kernel, &raw const argument, std::ptr::null())
            }
            .to(format_args!("launch {:?}", shape.kernel))?;
        }
        Ok(())
    }
}

/// Launches that the driver replays with one call.
pub(crate) struct Graph {
    pub launches: Launches,
    pub handle: Handle,
}

impl Graph {
    /// # Safety
    /// As for [`Launches::issue`], and the context must be current when the graph is dropped.
    pub unsafe fn capture(launches: &Launches, modules: &Modules, stream: Handle) -> Result<Self> {
        let (mut graph, mut handle) = (Handle::default(), Handle::default());
        // Other threads may go on using the driver meanwhile.
        let mode = driver::CAPTURE_THREAD_LOCAL;
        // SAFETY: the caller vouches for the handles. The capture ends even if a launch fails, and
        // an instance does not need the graph that it was made from.
        unsafe {
            // A driver that loads kernels lazily does so here, and not during the capture.
            for (shape, _) in &launches.shapes {
                modules.function(shape)?;
            }
            driver::cuStreamBeginCapture_v2(stream, mode).to("start a graph")?;
            let issued = launches.issue(modules, stream);
            let ended = driver::cuStreamEndCapture(stream, &mut graph).to("finish a graph");
            let built = issued.and(ended).and_then(|()| {
                driver::cuGraphInstantiateWithFlags(&mut handle, graph, 0).to("build a graph")
            });
            if graph != Handle::default() {
                let _ = driver::cuGraphDestroy(graph);
            }
            built?;
        }
        Ok(Self { launches: launches.clone(), handle })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `capture` made it. If it is still running, the driver frees it afterwards.
        let _ = unsafe { driver::cuGraphExecDestroy(self.handle) };
    }
}
