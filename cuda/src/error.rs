//! The one error type.

use std::ffi::CStr;
use std::fmt;

use cudarc::driver::sys::{self, CUresult};

pub type Result<T> = std::result::Result<T, Error>;

/// Why the GPU could not be used, in words for the user.
#[derive(Debug)]
pub struct Error {
    message: String,
    absent: bool,
}

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self { message, absent: false }
    }

    pub(crate) fn absent(message: &str) -> Self {
        Self { message: message.into(), absent: true }
    }

    /// Whether there is simply no driver, so that nothing was loaded.
    pub fn is_absent(&self) -> bool {
        self.absent
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub(crate) trait Check {
    /// Turns the driver's answer into an error that says what it was asked to do.
    fn to(self, action: impl fmt::Display) -> Result<()>;
}

impl Check for CUresult {
    fn to(self, action: impl fmt::Display) -> Result<()> {
        if self == Self::CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver is loaded, since it gave this answer. It writes null, or the address
        // of a string that ends in a zero and is never freed.
        let text = unsafe {
            let _ = sys::cuGetErrorString(self, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let text = text.to_string_lossy();
        Err(Error::new(format!("the NVIDIA driver could not {action}: {text} ({self:?})")))
    }
}
