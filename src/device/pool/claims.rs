//! A job's items, which threads claim without a lock: each with one atomic addition.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicUsize;

/// Two cache lines, which some CPUs fetch together.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct Lines<T>(T);

/// The items that are best done on one NUMA node.
struct List {
    next: AtomicUsize,
    end: usize,
}

/// The memory for one job after another, whatever the type of their items.
pub struct Board {
    bytes: Vec<Lines<MaybeUninit<[u8; 128]>>>,
    lists: Vec<Lines<List>>,
}

pub struct Claims<'a, T> {
    board: &'a Board,
    items: PhantomData<T>,
}

// SAFETY: an item is moved to the one thread that claims it, and is never shared.
unsafe impl<T: Send> Sync for Claims<'_, T> {}

impl Board {
    /// It starts with room for so many `bytes` of items, and grows if it must.
    pub fn new(lists: usize, bytes: usize) -> Self {
        let list = |_| Lines(List { next: AtomicUsize::new(0), end: 0 });
        Self {
            bytes: vec![Lines(MaybeUninit::uninit()); bytes.div_ceil(128)],
            lists: (0..lists).map(list).collect(),
        }
    }

    /// Takes each list's items in turn. Those that nobody claims are never dropped.
    pub fn post<I: Iterator>(
        &mut self,
        mut items_of: impl FnMut(usize) -> I,
    ) -> Claims<'_, I::Item> {
        const { assert!(align_of::<I::Item>() <= 128) };
        let mut count = 0;
        for (index, Lines(list)) in self.lists.iter_mut().enumerate() {
            list.next.store(count, Relaxed);
            for item in items_of(index) {
                let lines = ((count + 1) * size_of::<I::Item>()).div_ceil(128);
                if lines > self.bytes.len() {
                    self.bytes.resize(2 * lines, Lines(MaybeUninit::uninit()));
                }
                // SAFETY: the bytes are aligned, and long enough for this item and those before it.
                unsafe { self.bytes.as_mut_ptr().cast::<I::Item>().add(count).write(item) };
                count += 1;
            }
            list.end = count;
        }
        Claims { board: self, items: PhantomData }
    }
}

impl<T> Claims<'_, T> {
    pub fn count(&self) -> usize {
        self.board.lists.last().map_or(0, |list| list.0.end)
    }

    /// Claims items until none is left: first those of the `own` list, and then the others'.
    pub fn drain(&self, own: usize, mut work: impl FnMut(T)) {
        let (before, from_own) = self.board.lists.split_at(own);
        for Lines(List { next, end }) in from_own.iter().chain(before) {
            // A look that finds the list empty takes its cache line from no other thread.
            while next.load(Relaxed) < *end
                && let index = next.fetch_add(1, Relaxed)
                && index < *end
            {
                // SAFETY: `post` wrote this item, and the addition gives its index to one thread only.
                work(unsafe { self.board.bytes.as_ptr().cast::<T>().add(index).read() });
            }
        }
    }
}
