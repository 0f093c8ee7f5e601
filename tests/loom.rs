//! The thread pool under `loom`, which tries every order of the threads' steps, and every value that
//! a weakly ordered CPU could read. It reports a data race, and a wake-up that is lost.

#[path = "../src/device/pool/claims.rs"]
mod claims;
#[path = "../src/device/pool/workers.rs"]
mod workers;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
    pub use loom::thread;

    pub use self::spin_until as linger_until;

    pub fn spin_until(done: impl Fn() -> bool) -> bool {
        done()
    }
}

use loom::sync::mpsc;

use self::claims::Board;
use self::sync::UnsafeCell;
use self::workers::Workers;

/// A count whose every access `loom` checks.
struct Count(UnsafeCell<usize>);

impl Count {
    fn advance(&mut self) -> usize {
        // SAFETY: the reference is unique.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) + 1 })
    }
}

fn check(preemptions: usize, test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(test);
}

fn run_jobs(threads: usize, jobs: usize) {
    let (mut workers, mut board) = (Workers::new(threads, |_| ()).unwrap(), Board::new(2, 0));
    let mut lists = [(); 2].map(|()| [Count(UnsafeCell::new(0))]);
    for job in 1..=jobs {
        let mut items = lists.iter_mut();
        let claims = board.post(|_| items.next().unwrap().iter_mut());
        assert_eq!((claims.count(), workers.threads()), (2, threads));
        workers.share(&|thread| claims.drain(thread % 2, |count| _ = count.advance()));
        lists.iter_mut().flatten().for_each(|count| assert_eq!(count.advance(), 2 * job));
    }
}

#[test]
fn every_item_is_done_once_and_seen_by_the_caller() {
    check(2, || run_jobs(2, 2));
    check(1, || run_jobs(3, 1));
}

/// The caller's part of the job cannot end unless the worker joins in.
#[test]
fn a_parked_worker_always_wakes() {
    check(4, || {
        let (mut workers, (sender, receiver)) = (Workers::new(2, |_| ()).unwrap(), mpsc::channel());
        let receiver = std::sync::Mutex::new(receiver);
        for _ in 0..2 {
            workers.share(&|thread| match thread {
                0 => receiver.lock().unwrap().recv().unwrap(),
                _ => sender.send(()).unwrap(),
            });
        }
    });
}
