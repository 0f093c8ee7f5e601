//! Threads that run one job after another, together with their caller.
//!
//! A decoded token crosses hundreds of barriers, so workers spin for a while before they park. The
//! caller waits only for workers that joined in: one that is asleep, or has lost its core to another
//! process, holds nobody up.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::thread::{self, JoinHandle};
use super::sync::{Arc, AtomicBool, AtomicU64, UnsafeCell, fence, linger_until, spin_until};

/// Unoptimised kernels, as in a dependent's debug build, need this much. What is not used costs nothing.
const MOST_STACK_BYTES: usize = 1 << 20;

// `Shared::state` is the job's number, whether it can still be joined, and who is inside it.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = 1 << 17;

/// It is given its thread's number. The caller's is 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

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

pub struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
}

impl Workers {
    /// `threads` counts the caller. Each of the others first calls `start` with its number.
    pub fn new(
        threads: usize,
        start: impl Fn(usize) + Clone + Send + 'static,
    ) -> std::io::Result<Self> {
        assert!((1..=INSIDE as usize).contains(&threads));
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(&|_| ()),
            parked: (1..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut workers = Self { shared, handles: Vec::new() };
        for thread in 1..threads {
            let (shared, start) = (workers.shared.clone(), start.clone());
            let builder =
                thread::Builder::new().name("nibmul-work".into()).stack_size(MOST_STACK_BYTES);
            workers.handles.push(builder.spawn(move || {
                start(thread);
                shared.serve(thread);
            })?);
        }
        Ok(workers)
    }

    pub fn threads(&self) -> usize {
        self.handles.len() + 1
    }

    /// Runs `job` here, and once on any worker that comes in time.
    pub fn share(&mut self, job: Job<'_>) {
        let shared = &*self.shared;
        // SAFETY: the last job was closed and left, and `&mut self` keeps other callers out, so
        // nobody reads the cell. The borrow outlives its uses, because this function does not
        // return or unwind until the job is closed and left again.
        shared
            .job
            .with_mut(|cell| unsafe { *cell = std::mem::transmute::<Job<'_>, Job<'static>>(job) });
        shared.state.fetch_add(NEXT_JOB + OPEN, Release);
        // With the fence in `wait_for_news`, either a worker sees the job, or we see that it parks.
        fence(SeqCst);
        for (handle, parked) in self.handles.iter().zip(&shared.parked) {
            if parked.load(Relaxed) && parked.swap(false, Relaxed) {
                handle.thread().unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.state.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| shared.state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
        let worker_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a worker panicked");
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        while self.wait_for_news(&self.parked[thread - 1], seen) {
            let join = |state: u64| (state & OPEN != 0).then_some(state + 1);
            let joined = self.state.fetch_update(Acquire, Relaxed, join);
            seen = joined.unwrap_or_else(|state| state) / NEXT_JOB;
            if joined.is_ok() {
                // SAFETY: this worker is counted as inside, so the job stays in place and alive.
                let job = self.job.with(|cell| unsafe { *cell });
                if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
            }
        }
    }

    /// Waits for a job later than number `seen`. Returns false when the pool closes.
    fn wait_for_news(&self, parked: &AtomicBool, seen: u64) -> bool {
        let news = || self.state.load(Relaxed) / NEXT_JOB != seen || self.closing.load(Relaxed);
        while !linger_until(news) {
            parked.swap(true, Relaxed);
            fence(SeqCst);
            if !news() {
                thread::park();
            }
        }
        !self.closing.load(Relaxed)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}
