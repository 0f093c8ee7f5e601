//! Launches as plain data, so that a pass can be compared with an earlier one and replayed.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use bytemuck::Pod;

use crate::driver::{self, Handle};
use crate::error::{Check, Result};

/// A kernel's name, and the shape of one launch of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub kernel: &'static CStr,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Shape {
    pub fn new(kernel: &'static CStr, grid: [usize; 3], threads: usize) -> Self {
        Self { kernel, grid, threads, shared_bytes: 0 }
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
    /// # Safety
    /// The module and the stream must be alive, and their context current.
    pub unsafe fn issue(&self, module: Handle, stream: Handle) -> Result<()> {
        for (shape, words) in &self.shapes {
            let [x, y, z] = shape.grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
            let (threads, shared) = (shape.threads as u32, shape.shared_bytes as u32);
            let argument = self.arguments[words.clone()].as_ptr().cast::<c_void>();
            // SAFETY: the caller vouches for the handles. The driver copies the kernel's one
            // argument, which each operation declares with the size that the kernel does.
            unsafe {
                let kernel = function(module, shape.kernel)?;
                let (arguments, extra) = (&raw const argument, std::ptr::null());
                driver::cuLaunchKernel(
                    kernel, x, y, z, threads, 1, 1, shared, stream, arguments, extra,
                )
            }
            .to(format_args!("launch {:?}", shape.kernel))?;
        }
        Ok(())
    }
}

/// # Safety
/// The module must be alive, and its context current.
pub(crate) unsafe fn function(module: Handle, name: &CStr) -> Result<Handle> {
    let mut function = Handle::default();
    // SAFETY: the caller vouches for the module, and the name ends in a zero.
    unsafe { driver::cuModuleGetFunction(&mut function, module, name.as_ptr()) }
        .to(format_args!("find {name:?}"))?;
    Ok(function)
}

/// Launches that the driver replays with one call.
pub(crate) struct Graph {
    pub launches: Launches,
    pub handle: Handle,
}

impl Graph {
    /// # Safety
    /// As for [`Launches::issue`], and the context must be current when the graph is dropped.
    pub unsafe fn capture(launches: &Launches, module: Handle, stream: Handle) -> Result<Self> {
        let (mut graph, mut handle) = (Handle::default(), Handle::default());
        // Other threads may go on using the driver meanwhile.
        let mode = driver::CAPTURE_THREAD_LOCAL;
        // SAFETY: the caller vouches for the handles. The capture ends even if a launch fails, and
        // an instance does not need the graph that it was made from.
        unsafe {
            // A driver that loads kernels lazily does so here, and not during the capture.
            for (shape, _) in &launches.shapes {
                function(module, shape.kernel)?;
            }
            driver::cuStreamBeginCapture_v2(stream, mode).to("start a graph")?;
            let issued = launches.issue(module, stream);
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
