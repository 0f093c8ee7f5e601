//! The PTX, and having the driver compile it.

use std::borrow::Cow;
use std::ffi::CStr;

use crate::Info;
use crate::driver::{self, Handle};
use crate::error::{Check, Result};
use crate::launch::Shape;

/// A kernel that asks for more dynamic shared memory than one grid takes has at most `STATIC_BYTES` of its own.
const GRID_BYTES: usize = 9 << 10;
const STATIC_BYTES: usize = 5 << 10;

macro_rules! ptx {
    ($name:literal) => {
        concat!(include_str!(concat!("../ptx/", $name, ".ptx")), "\0")
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Module {
    Default,
    Variants,
}

impl Module {
    /// The text for a GPU's compute `capability`, which ends in a zero.
    pub fn ptx(self, capability: (usize, usize)) -> &'static str {
        match (self, capability < (8, 0)) {
            (Self::Default, true) => ptx!("sm_75"),
            (Self::Default, false) => ptx!("sm_80"),
            (Self::Variants, true) => ptx!("variants_sm_75"),
            (Self::Variants, false) => ptx!("variants_sm_80"),
        }
    }
}

/// Turns the PTX for sm_80 into that for dependent launch on sm_90. `checks/cuda` does the same.
///
/// A load through the read-only cache promises that its bytes never change while the kernel runs, so
/// the driver may move it above the wait. That promise no longer holds, so no load makes it.
fn for_dependent_launch(ptx: &str) -> String {
    const EDITS: [(&str, &str); 3] =
        [(".target sm_80", ".target sm_90"), ("// sm_90: ", ""), ("ld.global.nc.", "ld.global.")];
    let mut edited = String::with_capacity(ptx.len());
    for line in ptx.split_inclusive('\n') {
        match EDITS.iter().find_map(|(old, new)| Some((line.split_once(old)?, new))) {
            Some(((before, after), new)) => edited.extend([before, new, after]),
            None => edited.push_str(line),
        }
    }
    edited
}

/// The modules that the driver has compiled so far.
pub(crate) struct Modules {
    handles: [Option<Handle>; 2],
    capability: (usize, usize),
    /// The most dynamic shared memory that a block may have.
    pub shared_room: usize,
    /// Whether their kernels wait for earlier launches by themselves.
    pub are_dependent: bool,
}

impl Modules {
    pub fn new(&Info { capability, shared_bytes, .. }: &Info) -> Self {
        let shared_room = shared_bytes - STATIC_BYTES;
        Self { handles: [None; 2], capability, shared_room, are_dependent: false }
    }

    /// # Safety
    /// A context must be current, and the same one in every call.
    pub unsafe fn load(&mut self, module: Module) -> Result<()> {
        if self.handles[module as usize].is_some() {
            return Ok(());
        }
        let ptx = match self.are_dependent {
            true => for_dependent_launch(module.ptx(self.capability)).into(),
            false => Cow::Borrowed(module.ptx(self.capability)),
        };
        let ptx = CStr::from_bytes_with_nul(ptx.as_bytes()).expect("it ends in its only zero");
        let mut handle = Handle::default();
        // SAFETY: the caller vouches for the context, and this writes one handle.
        unsafe { driver::cuModuleLoadData(&mut handle, ptx.as_ptr()) }.to("load the kernels")?;
        self.handles[module as usize] = Some(handle);
        Ok(())
    }

    /// A launch's kernel, ready for its shared memory. The driver loads only the kernels that are asked for.
    ///
    /// # Safety
    /// As for `load`.
    pub unsafe fn function(&self, shape: &Shape) -> Result<Handle> {
        let (module, name) =
            (self.handles[shape.module as usize].unwrap_or_default(), shape.kernel);
        let (mut function, room) = (Handle::default(), self.shared_room as i32);
        // SAFETY: the module is alive or null, which the driver refuses, and the name ends in a zero.
        unsafe {
            driver::cuModuleGetFunction(&mut function, module, name.as_ptr())
                .to(format_args!("find {name:?}"))?;
            if shape.shared_bytes > GRID_BYTES {
                driver::cuFuncSetAttribute(function, driver::MAX_DYNAMIC_SHARED_BYTES, room)
                    .to("raise the limit of shared memory")?;
            }
        }
        Ok(function)
    }

    /// # Safety
    /// As for `load`, and no launch or graph may still use them.
    pub unsafe fn unload(&mut self) {
        for handle in self.handles.iter_mut().filter_map(Option::take) {
            // SAFETY: it is ours, and is unloaded once.
            let _ = unsafe { driver::cuModuleUnload(handle) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A launch that ended without waiting would let the next one overtake the one before.
    #[test]
    fn every_kernel_waits_when_launches_are_dependent() {
        for module in [Module::Default, Module::Variants] {
            let ptx = for_dependent_launch(module.ptx((9, 0)));
            assert!(ptx.contains(".target sm_90") && !ptx.contains(".nc."));
            for kernel in ptx.split(".entry ").skip(1) {
                let waits = kernel.lines().any(|line| line.trim() == "griddepcontrol.wait;");
                assert!(waits, "{:?} does not wait", kernel.lines().next());
            }
        }
    }
}
