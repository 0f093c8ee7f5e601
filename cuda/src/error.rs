//! The one error type.

use std::ffi::CStr;
use std::fmt;

use crate::driver::{self, Status};

pub type Result<T> = std::result::Result<T, Error>;

/// Why the GPU could not be used, in words for the user.
#[derive(Clone, Debug)]
pub struct Error {
    message: String,
    absent: bool,
}

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self { message, absent: false }
    }

    pub(crate) fn absent(message: String) -> Self {
        Self { message, absent: true }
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

impl Check for Status {
    fn to(self, action: impl fmt::Display) -> Result<()> {
        if self == Self::SUCCESS {
            return Ok(());
        }
        // SAFETY: each writes null, or the address of a string that ends in a zero and is never freed.
        let [text, name] = [driver::cuGetErrorString, driver::cuGetErrorName].map(|ask| unsafe {
            let mut text = std::ptr::null();
            let _ = ask(self, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
        });
        Err(Error::new(format!("the NVIDIA driver could not {action}: {text} ({name})")))
    }
}
