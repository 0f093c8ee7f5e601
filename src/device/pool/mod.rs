//! A thread pool for work that lasts microseconds.
//!
//! On a machine with several NUMA nodes, the threads are dealt out to them in turn. A thread first
//! claims the items whose memory is on its own node, and then helps the others.

mod claims;
mod sync;
mod workers;

use std::ops::Range;
use std::sync::Arc;

use self::claims::Board;
use self::workers::Workers;
use crate::error::{Error, Result};
use crate::sys::{self, Node};

/// What a thread takes. Attention's buffers and a matrix product's panel live on its stack. The plan
/// leaves the rest of that stack to a debug build's larger allowance for the program.
pub const STACK_BYTES: usize = 256 << 10;
/// The part of that for its share of a job's items.
const BOARD_BYTES: usize = 16 << 10;

pub struct Pool {
    workers: Workers,
    board: Board,
    /// Empty unless the threads are on several.
    nodes: Arc<[Node]>,
}

/// The start of one value for each thread.
struct Locals<L>(*mut L);

// SAFETY: each thread reaches only its own value.
unsafe impl<L: Send> Sync for Locals<L> {}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        Self::on_nodes(threads, sys::numa_nodes())
    }

    pub fn on_nodes(threads: usize, mut nodes: Vec<Node>) -> Result<Self> {
        nodes.truncate(threads);
        let nodes: Arc<[Node]> = if nodes.len() > 1 { nodes.into() } else { Arc::default() };
        let homes = nodes.clone();
        // The caller's thread is not ours to move.
        let settle = move |thread: usize| {
            _ = homes.get(thread % homes.len().max(1)).map(Node::confine_thread)
        };
        let workers = Workers::new(threads, settle).map_err(Error::thread)?;
        Ok(Self { workers, board: Board::new(nodes.len().max(1), threads * BOARD_BYTES), nodes })
    }

    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Runs `work` on every item. Each thread claims the next one when it is free.
    pub fn for_each<I: Iterator<Item: Send>>(&mut self, items: I, work: impl Fn(I::Item) + Sync) {
        self.for_each_with(&mut vec![(); self.threads()], items, |(), item| work(item));
    }

    /// The same, where each thread has one of `locals` as its own.
    pub fn for_each_with<L: Send, I: Iterator<Item: Send>>(
        &mut self,
        locals: &mut [L],
        items: I,
        work: impl Fn(&mut L, I::Item) + Sync,
    ) {
        if self.threads() == 1 || items.size_hint().1.is_some_and(|most| most <= 1) {
            return items.for_each(|item| work(&mut locals[0], item));
        }
        let (locals, mut items) = (&Locals(locals[..self.threads()].as_mut_ptr()), Some(items));
        self.run(
            |_| items.take().into_iter().flatten(),
            |thread, item| {
                // SAFETY: there is a local for each thread, and no two threads have the same number.
                work(unsafe { &mut *locals.0.add(thread) }, item);
            },
        );
    }

    /// The same as `for_each`, where each node has items of its own. Without nodes, all are the first's.
    pub fn for_each_by_node<I: Iterator<Item: Send>>(
        &mut self,
        items_of: impl FnMut(usize) -> I,
        work: impl Fn(I::Item) + Sync,
    ) {
        self.run(items_of, |_, item| work(item));
    }

    fn run<I: Iterator<Item: Send>>(
        &mut self,
        items_of: impl FnMut(usize) -> I,
        work: impl Fn(usize, I::Item) + Sync,
    ) {
        let (claims, nodes) = (self.board.post(items_of), &self.nodes);
        let home = |thread: usize| match (nodes.len(), thread) {
            (0, _) => 0,
            (_, 0) => nodes.iter().position(Node::runs_this_thread).unwrap_or(0),
            (count, _) => thread % count,
        };
        let job = |thread| claims.drain(home(thread), |item| work(thread, item));
        if claims.count() <= 1 { job(0) } else { self.workers.share(&job) }
    }
}

/// The rows of a matrix that belong to one of so many `nodes`.
pub fn rows_of_node(rows: usize, node: usize, nodes: usize) -> Range<usize> {
    let share = rows.div_ceil(nodes).next_multiple_of(nibmul_kernels::Kernels::ROW_TILE);
    rows.min(node * share)..rows.min((node + 1) * share)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::{Barrier, Mutex};

    use super::sync::{SPIN, thread};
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
    fn items_of_any_size_and_number_fit() {
        let (mut pool, mut sums) = (Pool::new(3).unwrap(), [0; 3]);
        let items = (0..5000).map(|item: u64| (vec![item], [item; 20]));
        pool.for_each_with(&mut sums, items, |sum, (boxed, large)| *sum += boxed[0] + large[19]);
        assert_eq!(sums.iter().sum::<u64>(), 4999 * 5000);
    }

    /// The barrier keeps each thread from finishing its own items and helping the other.
    #[test]
    fn a_thread_starts_with_the_items_of_its_own_node() {
        let mut pool = Pool::on_nodes(2, vec![Node::default(); 2]).unwrap();
        let (both, done, caller) =
            (Barrier::new(2), Mutex::new(Vec::new()), thread::current().id());
        pool.for_each_by_node(
            |node| std::iter::repeat_n(node, 3),
            |node| {
                done.lock().unwrap().push((node == 0) == (thread::current().id() == caller));
                both.wait();
            },
        );
        assert_eq!(*done.lock().unwrap(), [true; 6]);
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
