//! What the pool takes from the system. `tests/loom.rs` has a twin of this file, with which `loom`
//! tries every order of the threads' steps.

pub use std::sync::Arc;
pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub use std::thread;
use std::time::{Duration, Instant};

/// Longer than the gaps between a token's barriers, and shorter than a read from the disk.
pub const SPIN: Duration = Duration::from_micros(100);

pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Spins for a few microseconds at most, and returns whether `done` came true.
pub fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..128).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

/// The same for as long as another job is likely to come.
pub fn linger_until(done: impl Fn() -> bool) -> bool {
    let since = Instant::now();
    while !spin_until(&done) {
        if since.elapsed() >= SPIN {
            return false;
        }
        // Lets a reader, or a worker with a job, have this core.
        thread::yield_now();
    }
    true
}
