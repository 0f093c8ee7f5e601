//! Ctrl-C as a flag, for a while.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const SIGINT: c_int = 2;
static PRESSED: AtomicBool = AtomicBool::new(false);

// Standard C, so Windows has it too. A handler is a function's address or a small constant.
unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
}

/// While this lives, Ctrl-C does not end the process.
pub struct Interrupt {
    previous: usize,
}

impl Interrupt {
    pub fn catch() -> Self {
        extern "C" fn note(_signal: c_int) {
            PRESSED.store(true, Relaxed);
        }
        PRESSED.store(false, Relaxed);
        // SAFETY: the handler has the signature that `signal` expects, and only sets an atomic.
        Self { previous: unsafe { signal(SIGINT, note as *const () as usize) } }
    }

    pub fn happened(&self) -> bool {
        PRESSED.load(Relaxed)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: `signal` itself gave us this handler.
        unsafe { signal(SIGINT, self.previous) };
    }
}
