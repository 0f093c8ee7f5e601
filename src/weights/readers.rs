//! Threads that keep several reads in flight. A buffer travels with its read and comes back with
//! it, so nothing can look at bytes that have not arrived.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Extent;
use super::disk::Disk;
use crate::error::{Error, Result};
use crate::sys::Buffer;

pub const STACK_BYTES: usize = 64 << 10;
/// How long a wait for a read keeps its core awake. An idle core is slow to wake, and the disk has
/// nothing to do until it has. Not sleeping was 4% faster on a virtual Emerald Rapids.
const SPIN: Duration = Duration::from_millis(5);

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
    /// The length of `Queues::finished`, to watch without taking the lock from the readers.
    arrived: AtomicUsize,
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
            self.arrived.store(queues.finished.len(), Relaxed);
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
        let (submitted, finished) = Default::default();
        let shared = Arc::new(Shared { queues, submitted, finished, arrived: 0.into() });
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
            let since = Instant::now();
            while self.shared.arrived.load(Relaxed) == 0 && since.elapsed() < SPIN {
                std::thread::yield_now();
            }
        }
        let pending = |queues: &mut Queues| wait && queues.finished.is_empty();
        let queues = self.shared.finished.wait_while(self.shared.lock(), pending);
        let mut queues = queues.unwrap_or_else(PoisonError::into_inner);
        let finished = queues.finished.pop_front()?;
        self.shared.arrived.store(queues.finished.len(), Relaxed);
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
