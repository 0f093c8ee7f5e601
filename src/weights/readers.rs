//! Threads that keep several reads in flight. A buffer travels with its read and comes back with
//! it, so nothing can look at bytes that have not arrived.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::Extent;
use super::disk::Disk;
use crate::error::{Error, Result};
use crate::sys::Buffer;

pub const STACK_BYTES: usize = 64 << 10;

pub struct Read {
    /// The owner's name for the buffer.
    pub tag: usize,
    pub extent: Extent,
    pub buffer: Buffer<u8>,
}

struct Queues {
    waiting: VecDeque<Read>,
    finished: VecDeque<(Read, Result<()>)>,
    closing: bool,
}

struct Shared {
    queues: Mutex<Queues>,
    submitted: Condvar,
    finished: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, disks: &[Disk]) {
        let mut queues = self.lock();
        while !queues.closing {
            let Some(mut read) = queues.waiting.pop_front() else {
                queues = self.submitted.wait(queues).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(queues);
            let Extent { shard, offset, .. } = read.extent;
            let outcome = disks[shard].read(&mut read.buffer, offset, read.extent.bytes());
            queues = self.lock();
            queues.finished.push_back((read, outcome));
            self.finished.notify_one();
        }
    }
}

pub struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    in_flight: usize,
    unstarted: AtomicUsize,
    /// The bytes of every read that has come back.
    pub bytes_read: u64,
}

impl Readers {
    /// `capacity` is the most reads that will be out at once.
    pub fn new(disks: &Arc<[Disk]>, threads: usize, capacity: usize) -> Result<Self> {
        let (waiting, finished) =
            (VecDeque::with_capacity(capacity), VecDeque::with_capacity(capacity));
        let queues = Mutex::new(Queues { waiting, finished, closing: false });
        let shared =
            Arc::new(Shared { queues, submitted: Condvar::new(), finished: Condvar::new() });
        let mut readers =
            Self { shared, threads: Vec::new(), in_flight: 0, unstarted: 0.into(), bytes_read: 0 };
        for _ in 0..threads {
            let (shared, disks) = (readers.shared.clone(), disks.clone());
            let builder =
                std::thread::Builder::new().name("nibmul-read".into()).stack_size(STACK_BYTES);
            readers
                .threads
                .push(builder.spawn(move || shared.serve(&disks)).map_err(Error::thread)?);
        }
        Ok(readers)
    }

    pub fn submit(&mut self, read: Read) {
        self.queue(read);
        self.start();
    }

    /// Adds a read that waits for `start`. A reader that wakes often takes its waker's core for
    /// tens of microseconds, so that is best done by a thread for which no other is waiting.
    pub fn queue(&mut self, read: Read) {
        self.in_flight += 1;
        *self.unstarted.get_mut() += 1;
        self.shared.lock().waiting.push_back(read);
    }

    pub fn start(&self) {
        for _ in 0..self.unstarted.swap(0, Relaxed).min(self.threads.len()) {
            self.shared.submitted.notify_one();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// A finished read, if there is one. With `wait`, `None` means that none is in flight.
    pub fn collect(&mut self, wait: bool) -> Option<(Read, Result<()>)> {
        if self.in_flight == 0 {
            return None;
        }
        if wait {
            self.start();
        }
        // Spinning first was 4% faster on one virtual machine, and 17% slower on another, whose
        // disk needs the same cores.
        let pending = |queues: &mut Queues| wait && queues.finished.is_empty();
        let queues = self.shared.finished.wait_while(self.shared.lock(), pending);
        let finished = queues.unwrap_or_else(PoisonError::into_inner).finished.pop_front()?;
        self.in_flight -= 1;
        self.bytes_read += finished.0.extent.bytes() as u64;
        Some(finished)
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.shared.lock().closing = true;
        self.shared.submitted.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
