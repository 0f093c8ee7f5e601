//! Finding a GPU, and holding its context.

use std::ffi::CStr;

use crate::driver::{self, Attribute, Handle, Status};
use crate::error::{Check, Error, Result};

/// The PTX is version 8.1, which came with CUDA 12.1.
const OLDEST_DRIVER: i32 = 12_010;
const OLDEST_CAPABILITY: (usize, usize) = (7, 5);
/// Graphs have held dependent launches since CUDA 12.3.
const OLDEST_DEPENDENT_DRIVER: i32 = 12_030;

/// What a GPU is, and has to offer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    pub name: String,
    pub capability: (usize, usize),
    /// The newest CUDA version that the driver supports, such as `12.4`.
    pub driver: String,
    pub total_bytes: u64,
    /// With a context in place, and nothing in it.
    pub free_bytes: u64,
    /// From the memory's clock and width.
    pub bytes_per_second: f64,
    /// Whether its memory is the host's, as on a Jetson or a DGX Spark.
    pub is_integrated: bool,
    /// Whether it and its driver can run [`Variant::DependentLaunch`](crate::Variant).
    pub has_dependent_launch: bool,
    pub(crate) multiprocessors: usize,
    pub(crate) l2_bytes: usize,
    /// The most shared memory that a block can ask for.
    pub(crate) shared_bytes: usize,
}

pub(crate) struct Context {
    device: i32,
    handle: Handle,
    driver: i32,
}

fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Loads the driver, and returns its version.
fn start_driver() -> Result<i32> {
    driver::load()?;
    // SAFETY: it takes no pointer.
    match unsafe { driver::cuInit(0) } {
        Status::NO_DEVICE | Status::STUB_LIBRARY => {
            return Err(Error::new("the NVIDIA driver sees no GPU".into()));
        }
        result => result.to("start")?,
    }
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { driver::cuDriverGetVersion(&mut version) }.to("give its version")?;
    if version < OLDEST_DRIVER {
        return Err(Error::new(format!(
            "the NVIDIA driver supports CUDA {}, but nibmul needs {} (driver 530 or newer)",
            version_name(version),
            version_name(OLDEST_DRIVER)
        )));
    }
    Ok(version)
}

/// Describes GPU number `index`, or says why it cannot be used.
pub fn probe(index: usize) -> Result<Info> {
    Context::open(index)?.info()
}

impl Context {
    pub fn open(index: usize) -> Result<Self> {
        let driver = start_driver()?;
        let (mut count, mut device, mut handle) = (0, 0, Handle::default());
        // SAFETY: it writes one integer.
        unsafe { driver::cuDeviceGetCount(&mut count) }.to("count the GPUs")?;
        if index >= count as usize {
            return Err(Error::new(format!(
                "there is no GPU cuda:{index}: the driver sees {count}, numbered from 0"
            )));
        }
        // SAFETY: each writes one handle.
        unsafe {
            driver::cuDeviceGet(&mut device, index as i32).to("find the GPU")?;
            driver::cuDevicePrimaryCtxRetain(&mut handle, device).to("open the GPU")?;
        }
        Ok(Self { device, handle, driver })
    }

    /// Makes it the calling thread's context.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { driver::cuCtxSetCurrent(self.handle) }.to("select the GPU")
    }

    fn attribute(&self, which: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: it writes one integer.
        unsafe { driver::cuDeviceGetAttribute(&mut value, which as u32, self.device) }
            .to(format_args!("give {which:?}"))?;
        Ok(value as usize)
    }

    pub fn free_and_total_bytes(&self) -> Result<(u64, u64)> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { driver::cuMemGetInfo_v2(&mut free, &mut total) }.to("measure the GPU's memory")?;
        Ok((free as u64, total as u64))
    }

    pub fn info(&self) -> Result<Info> {
        let mut name = [0u8; 256];
        // SAFETY: it writes at most 255 bytes.
        unsafe { driver::cuDeviceGetName(name.as_mut_ptr(), 255, self.device) }
            .to("name the GPU")?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let capability = (
            self.attribute(Attribute::MajorCapability)?,
            self.attribute(Attribute::MinorCapability)?,
        );
        if capability < OLDEST_CAPABILITY {
            let ((major, minor), (least_major, least_minor)) = (capability, OLDEST_CAPABILITY);
            return Err(Error::new(format!(
                "the {name} has compute capability {major}.{minor}, but nibmul needs \
                 {least_major}.{least_minor}"
            )));
        }
        let (free_bytes, total_bytes) = self.free_and_total_bytes()?;
        let kilohertz = self.attribute(Attribute::MemoryKilohertz)?;
        let bits = self.attribute(Attribute::MemoryBusBits)?;
        Ok(Info {
            name: name.into(),
            capability,
            driver: version_name(self.driver),
            total_bytes,
            free_bytes,
            // Two transfers a cycle.
            bytes_per_second: 2e3 * kilohertz as f64 * bits as f64 / 8.0,
            is_integrated: self.attribute(Attribute::Integrated)? != 0,
            has_dependent_launch: capability >= (9, 0) && self.driver >= OLDEST_DEPENDENT_DRIVER,
            multiprocessors: self.attribute(Attribute::Multiprocessors)?,
            l2_bytes: self.attribute(Attribute::L2Bytes)?,
            shared_bytes: self.attribute(Attribute::MostSharedBytes)?,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it undoes the one retain in `open`.
        let _ = unsafe { driver::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
