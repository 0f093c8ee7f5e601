//! The functions of NVIDIA's driver that we call, found in its library when first needed.

#![allow(non_snake_case, reason = "these mirror `cuda.h`")]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Error, Result};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    const NOT_INITIALIZED: Self = Self(3);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const OPERATING_SYSTEM: Self = Self(304);
    pub const NOT_PERMITTED: Self = Self(800);
    pub const NOT_SUPPORTED: Self = Self(801);
}

/// A context, module, function, stream, event or graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

/// Only a driver has these names. A toolkit's `libcuda.so` is a stub for linking, which finds no GPU.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// Until this has succeeded, every function here fails.
pub fn load() -> Result<()> {
    DRIVER.get_or_init(Driver::load).as_ref().map(drop).map_err(Error::clone)
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        struct Driver {
            $($name: unsafe extern "system" fn($($kind),*) -> Status,)*
            _library: Library,
        }

        impl Driver {
            fn load() -> Result<Self> {
                // SAFETY: NVIDIA's library may be loaded at any time.
                let library = unsafe { Library::new(LIBRARY) }.map_err(|_| {
                    Error::absent(format!("no NVIDIA driver is installed ({LIBRARY} was not found)"))
                })?;
                let lacks = |name| Error::new(format!("the NVIDIA driver is so old that it lacks {name}"));
                // SAFETY: each type is the one in `cuda.h`, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                        _library: library,
                    })
                }
            }
        }

        $(
            /// # Safety
            /// As `cuda.h` says.
            pub unsafe fn $name($($argument: $kind),*) -> Status {
                let Some(Ok(driver)) = DRIVER.get() else { return Status::NOT_INITIALIZED };
                // SAFETY: the caller keeps the function's contract.
                unsafe { (driver.$name)($($argument),*) }
            }
        )*
    };
}

functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: &mut i32);
    cuGetErrorName(status: Status, name: &mut *const c_char);
    cuGetErrorString(status: Status, text: &mut *const c_char);

    cuDeviceGetCount(count: &mut i32);
    cuDeviceGet(device: &mut i32, index: i32);
    cuDeviceGetName(name: *mut u8, len: i32, device: i32);
    cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuCtxSetCurrent(context: Handle);

    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuMemAlloc_v2(address: &mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostRegister_v2(start: *mut u8, bytes: usize, flags: u32);
    cuMemHostUnregister(start: *mut u8);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemsetD8Async(to: u64, byte: u8, bytes: usize, stream: Handle);

    cuStreamCreate(stream: &mut Handle, flags: u32);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    cuEventCreate(event: &mut Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);

    cuModuleLoadData(module: &mut Handle, ptx: *const c_char);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuFuncSetAttribute(function: Handle, attribute: u32, value: i32);
    cuLaunchKernelEx(config: &LaunchConfig, function: Handle, arguments: *const *const c_void, extra: *const c_void);
    cuStreamBeginCapture_v2(stream: Handle, mode: u32);
    cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    cuGraphInstantiateWithFlags(instance: &mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(instance: Handle, stream: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphExecDestroy(instance: Handle);
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, turned on.
    pub const DEPENDENT: Self = {
        let mut value = [0; 16];
        value[0] = 1;
        Self { id: 6, padding: 0, value }
    };
}

// The values of the flags and attributes that we pass.
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const CAPTURE_THREAD_LOCAL: u32 = 1;
pub const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;

/// A `CUdevice_attribute`.
#[derive(Clone, Copy, Debug)]
pub enum Attribute {
    Multiprocessors = 16,
    Integrated = 18,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    L2Bytes = 38,
    MajorCapability = 75,
    MinorCapability = 76,
    MostSharedBytes = 97,
}
