//! Decoding allocates nothing. This test has a process to itself, because it counts every thread.

#[allow(dead_code)]
#[path = "product/gguf.rs"]
mod gguf;
#[allow(dead_code)]
#[path = "product/models.rs"]
mod models;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nibmul::{Error, Options, Session};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn decoding_allocates_nothing() {
    for preset in ["qwen4exp", "gemma4-e", "deepseek2", "deepseek4", "glm5-next", "nemotron_h_moe"]
    {
        assert_no_allocation(preset);
    }
}

fn assert_no_allocation(preset: &'static str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    models::model(preset).write(&path);
    let mut options = Options::default();
    (options.threads, options.memory) = (Some(2), Some(0));
    let Err(Error::BudgetTooSmall { minimum, .. }) = Session::open(&path, &options) else {
        panic!()
    };
    for memory in [None, Some(minimum), Some(minimum + (3 << 19))] {
        options.memory = memory;
        let mut session = Session::open(&path, &options).unwrap();
        let (mut request, mut counts) = (session.request(), Vec::with_capacity(200));
        (request.max_tokens, request.ignore_eos, request.sampling.seed) =
            (Some(120), true, Some(1));
        let count = |_: &str| {
            counts.push(ALLOCATIONS.load(Relaxed));
            ControlFlow::Continue(())
        };
        session.generate(&[1, 2, 3], &request, count).unwrap();
        // By then every thread has started, and the text's buffers have their size.
        assert_eq!(counts[40], counts[counts.len() - 1], "{preset} with {memory:?}");
    }
}
