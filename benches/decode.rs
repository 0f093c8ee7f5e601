//! One decode step of a small mixture of experts, and what its expert cache adds to that.
//!
//! The `expert_cache` benches count experts, so Kelem/s means thousands of experts a second. The
//! model is written under `target`, which should be on the disk that you want to measure.

#![allow(dead_code, reason = "the tests' model writer can do more than is needed here")]

#[path = "../tests/product/gguf.rs"]
mod gguf;
#[path = "../tests/product/models.rs"]
mod models;

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use criterion::{Bencher, Criterion, Throughput, criterion_group, criterion_main};
use nibmul::{Error, Options, Session};

const EXPERTS: usize = 512;
/// Three in each of the model's three layers.
const EXPERTS_PER_STEP: u64 = 9;
const STEPS: u32 = 8;

/// Opens the model resident, or with `spare` bytes above the smallest budget.
fn open(path: &Path, spare: Option<u64>) -> Session {
    let mut options = Options::default();
    options.context = Some(32);
    if let Some(spare) = spare {
        options.memory = Some(1);
        let Err(Error::BudgetTooSmall { minimum, .. }) = Session::open(path, &options) else {
            panic!("one byte is too little for any model");
        };
        options.memory = Some(minimum + spare);
    }
    Session::open(path, &options).unwrap()
}

/// The mean time of a step in an answer of nearly random tokens. The same seed asks for the same
/// experts again.
fn step_time(session: &mut Session, seed: u64) -> Duration {
    let mut request = session.request();
    // The first token comes from the prompt's logits, without a step.
    (request.max_tokens, request.ignore_eos) = (Some(STEPS as usize + 1), true);
    let sampling = &mut request.sampling;
    (sampling.temperature, sampling.top_k, sampling.min_p) = (9.0, 0, 0.0);
    sampling.seed = Some(seed);
    session.generate(&[1], &request, |_| ControlFlow::Continue(())).unwrap().decode_time / STEPS
}

fn time_steps(bencher: &mut Bencher, session: &mut Session, mut seed: impl FnMut() -> u64) {
    bencher.iter_custom(|count| (0..count).map(|_| step_time(session, seed())).sum());
}

/// Says what a bench really met. One that was filtered out met nothing.
fn report_hits(session: &Session) {
    let stats = session.cache_stats().expect("the model has experts");
    if stats.hits + stats.misses > 0 {
        println!("{:.1}% of its experts were hits\n", 100.0 * stats.hit_rate());
    }
}

fn decode(criterion: &mut Criterion) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("model.gguf");
    models::with_experts("granitemoe-quantized", EXPERTS).write(&path);

    let mut session = open(&path, None);
    criterion.bench_function("decode_step", |bencher| time_steps(bencher, &mut session, || 0));

    let mut group = criterion.benchmark_group("expert_cache");
    group.throughput(Throughput::Elements(EXPERTS_PER_STEP));
    // There is room for the experts of one answer, and not for the model.
    session = open(&path, Some(48 << 20));
    group.bench_function("hits", |bencher| time_steps(bencher, &mut session, || 0));
    report_hits(&session);

    session = open(&path, Some(0));
    let mut seeds = fastrand::Rng::with_seed(0);
    group.bench_function("misses", |bencher| time_steps(bencher, &mut session, || seeds.u64(..)));
    report_hits(&session);
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(500));
    targets = decode
}
criterion_main!(benches);
