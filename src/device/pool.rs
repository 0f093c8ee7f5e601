//! A thread pool for work that lasts microseconds.
//!
//! A decoded token crosses hundreds of barriers, so workers spin for a while before they park. The
//! caller works too, and waits only for workers that joined in: one that is asleep, or has lost its
//! core to another process, holds nobody up.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// Attention's buffers and a matrix product's panel live on the stack.
pub const STACK_BYTES: usize = 256 << 10;
/// Unoptimised kernels, as in a dependent's debug build, need more. What is not used costs nothing.
/// The plan leaves the difference to a debug build's larger allowance for the program.
const MOST_STACK_BYTES: usize = 1 << 20;
/// Longer than the gaps between a token's barriers, and shorter than a read from the disk.
const SPIN: Duration = Duration::from_micros(100);

// `Shared::state` is the job's number, whether it can still be joined, and who is inside it.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = 1 << 17;

type Job<'a> = &'a (dyn Fn() + Sync);

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    parked: Box<[AtomicBool]>,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: `job` is written only while no job is open and nobody is inside, and read only by a
// worker that is counted as inside.
unsafe impl Sync for Shared {}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        assert!((1..=INSIDE as usize).contains(&threads));
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(&|| ()),
            parked: (1..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for index in 0..threads - 1 {
            let shared = pool.shared.clone();
            let builder =
                thread::Builder::new().name("nibmul-work".into()).stack_size(MOST_STACK_BYTES);
            pool.workers.push(builder.spawn(move || shared.serve(index)).map_err(Error::thread)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs `work` on every item. Each thread claims the next one when it is free.
    pub fn for_each<I: Iterator + Send>(&mut self, items: I, work: impl Fn(I::Item) + Sync) {
        self.for_each_with(std::iter::repeat(()), items, |(), item| work(item));
    }

    /// The same, where each thread first takes one of `locals` as its own.
    pub fn for_each_with<L: Iterator + Send, I: Iterator + Send>(
        &mut self,
        locals: L,
        mut items: I,
        work: impl Fn(&mut L::Item, I::Item) + Sync,
    ) {
        let alone = self.workers.is_empty() || items.size_hint().1.is_some_and(|most| most <= 1);
        let queue = Mutex::new((locals, &mut items));
        let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        let job = || {
            let mut local = lock().0.next().expect("there is a local for each thread");
            while let Some(item) = { lock().1.next() } {
                work(&mut local, item);
            }
        };
        if alone { job() } else { self.share(&job) }
    }

    /// Runs `job` here, and on any worker that comes in time.
    fn share(&mut self, job: Job<'_>) {
        let shared = &*self.shared;
        // SAFETY: the last job was closed and left, and `&mut self` keeps other callers out, so
        // nobody reads the cell. The borrow outlives its uses, because this function does not
        // return or unwind until the job is closed and left again.
        unsafe { *shared.job.get() = std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        shared.state.fetch_add(NEXT_JOB + OPEN, SeqCst);
        for (worker, parked) in self.workers.iter().zip(&shared.parked) {
            if parked.load(SeqCst) && parked.swap(false, SeqCst) {
                worker.thread().unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(job));
        shared.state.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| shared.state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
        let worker_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a worker panicked");
    }
}

/// Spins for a few microseconds at most, and returns whether `done` came true.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..128).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut seen = 0;
        while self.wait_for_news(index, seen) {
            let join = |state: u64| (state & OPEN != 0).then_some(state + 1);
            let joined = self.state.fetch_update(Acquire, Relaxed, join);
            seen = joined.unwrap_or_else(|state| state) / NEXT_JOB;
            if joined.is_ok() {
                // SAFETY: this worker is counted as inside, so the job stays in place and alive.
                let job = unsafe { *self.job.get() };
                if catch_unwind(AssertUnwindSafe(job)).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
            }
        }
    }

    /// Waits for a job later than number `seen`. Returns false when the pool closes.
    fn wait_for_news(&self, index: usize, seen: u64) -> bool {
        let news = || self.state.load(SeqCst) / NEXT_JOB != seen || self.closing.load(SeqCst);
        let since = Instant::now();
        while !spin_until(news) {
            if since.elapsed() < SPIN {
                // Lets a reader, or a worker with a job, have this core.
                thread::yield_now();
                continue;
            }
            self.parked[index].store(true, SeqCst);
            if !news() {
                thread::park();
            }
        }
        !self.closing.load(SeqCst)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_item_is_done_once() {
        for threads in [1, 2, 5] {
            let (mut pool, mut counts) = (Pool::new(threads).unwrap(), [0; 37]);
            for round in 1..=500 {
                pool.for_each(counts.iter_mut(), |count| *count += 1);
                assert_eq!(counts, [round; 37]);
            }
        }
    }

    #[test]
    fn parked_workers_wake_and_a_panic_reaches_the_caller() {
        let (mut pool, all) = (Pool::new(3).unwrap(), Barrier::new(3));
        thread::sleep(20 * SPIN);
        let caller = thread::current().id();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pool.for_each(0..3, |_| {
                all.wait();
                assert_eq!(thread::current().id(), caller);
            });
        }));
        assert!(outcome.is_err());
        pool.for_each(0..3, |_| _ = all.wait());
    }
}
