//! On random programs, a device's own schedule gives the bits of the plain one, in which every
//! operation runs alone, on every token, and every value has a buffer of its own.

mod random_program;

use fastrand::Rng;
use nibmul_kernels::{CacheType, Kernels};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use self::random_program::{RandomModel, VOCABULARY};
use super::cpu::CpuProgram;
#[cfg(feature = "cuda")]
use super::cuda::{CudaProgram, HostShare, Split};
use super::{Batch, ContextParams, Device, Pool, Span};
use crate::sys::Node;
use crate::weights::{Placement, Weights};

/// This is past two whole blocks, so that an indexer has to choose.
const LEN: usize = 10;
const PARAMS: ContextParams = ContextParams {
    context: LEN,
    batch: 2 * LEN,
    logit_rows: LEN,
    sequences: 2,
    snapshots: 2,
    draft_rows: 2 * LEN,
    cache_type: CacheType::F16,
    splits_positions: true,
};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn bits(logits: &[f32]) -> Vec<u32> {
    assert!(logits.iter().all(|logit| logit.is_finite()));
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// `plain` runs each of two sequences whole. `fused` runs them together, in random batches with
/// random outputs, and takes some tokens back as if they were drafts.
fn assert_same_bits(plain: &mut dyn Device, fused: &mut dyn Device, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let texts = [(); 2].map(|()| [(); LEN].map(|()| rng.u32(..VOCABULARY as u32)));
    let expected = [0, 1].map(|sequence| {
        let spans = &[Span { sequence, position: 0, tokens: LEN, outputs: LEN, sampled: 0 }];
        plain.forward(Batch { tokens: &texts[sequence], spans, input: &[] }).unwrap();
        bits(plain.logits(0..LEN).unwrap())
    });

    let mut positions = [0; 2];
    while positions != [LEN; 2] {
        let (mut tokens, mut spans, mut wanted) = (Vec::new(), Vec::new(), Vec::<u32>::new());
        for (sequence, position) in positions.iter_mut().enumerate().filter(|(_, at)| **at < LEN) {
            let count = rng.usize(1..=LEN - *position);
            let (outputs, end) = (rng.usize(0..=count), *position + count);
            spans.push(Span {
                sequence,
                position: *position,
                tokens: count,
                outputs,
                sampled: if outputs == count { count } else { 0 },
            });
            tokens.extend(&texts[sequence][*position..end]);
            wanted.extend(&expected[sequence][(end - outputs) * VOCABULARY..end * VOCABULARY]);
            *position = end;
        }
        spans.iter().for_each(|span| fused.copy_state(span.sequence, 2 + span.sequence).unwrap());
        fused.forward(Batch { tokens: &tokens, spans: &spans, input: &[] }).unwrap();
        let step = rng.usize(1..=LEN);
        for (first, wanted) in (0..).step_by(step).zip(wanted.chunks(step * VOCABULARY)) {
            let actual = bits(fused.logits(first..first + wanted.len() / VOCABULARY).unwrap());
            assert!(actual == wanted, "outputs from {first} on differ in {spans:?}");
        }
        for &span in spans.iter().filter(|span| span.sampled > 1) {
            let kept = Span { tokens: rng.usize(1..=span.tokens), outputs: 0, sampled: 0, ..span };
            positions[span.sequence] = span.position + kept.tokens;
            let tokens = &texts[span.sequence][span.position..][..kept.tokens];
            fused
                .roll_back(2 + span.sequence, Batch { tokens, spans: &[kept], input: &[] })
                .unwrap();
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn fusing_changes_no_bit_on_the_cpu(seed: u64) {
        let RandomModel { program, catalog, .. } = &RandomModel::new(seed);
        let load = |steps: CpuProgram<'_>, threads, placement| {
            let (pool, weights) = (Pool::on_nodes(threads, vec![Node::default(); seed as usize % 3]).unwrap(), Weights::load(catalog, placement));
            steps.load(Kernels::best(), pool, weights.unwrap(), &PARAMS).unwrap()
        };
        // Only a cache makes use of a prefetch, and only streaming depends on the products' order.
        let placements = [None, Some(Placement::paging_experts(catalog)), Some(Placement::smallest(catalog))];
        for placement in &placements {
            let mut plain = load(CpuProgram::plain(program), 1, None);
            let mut fused = load(CpuProgram::new(program), 2, placement.as_ref());
            assert_same_bits(&mut plain, &mut fused, seed);
        }
    }
}

#[cfg(feature = "cuda")]
proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn neither_fusing_nor_placement_changes_a_bit_on_the_gpu(
        seed in any::<u64>(),
        share in prop_oneof![Just(0.0), 0.0..1.0, Just(1.0)],
        host_tokens in prop_oneof![1..LEN, Just(2 * LEN)],
        streams in any::<bool>(),
    ) {
        let RandomModel { program, catalog, .. } = &RandomModel::new(seed);
        let load = |steps: CudaProgram<'_>, split: &Split| {
            let placement = streams.then(|| Placement::smallest(&split.host_catalog(catalog)));
            let host = HostShare { keeps_table: true, placement: placement.as_ref(), kernels: Kernels::best(), threads: 2 };
            steps.load(nibmul_cuda::Gpu::open(0).unwrap(), &PARAMS, split, &host).unwrap()
        };
        let (mut steps, all) = (CudaProgram::new(program, catalog).unwrap(), Split::all_resident(catalog));
        steps.host_tokens = host_tokens;
        let [least, most] = [&steps.smallest_split(), &all].map(|split| steps.bytes_of(split) as f64);
        let bytes = (least + share * (most - least)) as u64;
        let split = steps.split_within(bytes);
        prop_assert!(steps.bytes_of(&split) <= bytes.max(least as u64));
        let mut plain = load(CudaProgram::plain(program, catalog), &all);
        assert_same_bits(&mut plain, &mut load(steps, &split), seed);
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA driver"]
fn a_failed_read_on_the_gpu_is_an_error_and_leaves_no_trace() {
    let mut failures = 0;
    for seed in 0..12 {
        let RandomModel { program, catalog, .. } = &RandomModel::new(seed);
        let load = |split: fn(&CudaProgram<'_>) -> Split| {
            let mut steps = CudaProgram::new(program, catalog).unwrap();
            steps.host_tokens = [1, LEN][seed as usize % 2];
            let split = split(&steps);
            let placement = Placement::smallest(&split.host_catalog(catalog));
            let host = HostShare {
                keeps_table: true,
                placement: Some(&placement),
                kernels: Kernels::best(),
                threads: 2,
            };
            steps.load(nibmul_cuda::Gpu::open(0).unwrap(), &PARAMS, &split, &host).unwrap()
        };
        let (mut whole, mut paged) =
            (load(|steps| steps.split_within(u64::MAX)), load(|steps| steps.smallest_split()));
        let (path, spans) =
            (&catalog.shards[0], &[Span { tokens: 3, outputs: 3, ..Span::default() }]);
        let bytes = std::fs::read(path).unwrap();
        std::fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
        let forward = paged.forward(Batch { tokens: &[1, 2, 3], spans, input: &[] });
        if let Err(error) = forward.and_then(|()| paged.logits(0..3).map(drop)) {
            assert!(error.to_string().contains("truncated while in use"), "{error}");
            failures += 1;
        }
        std::fs::write(path, bytes).unwrap();
        paged.cancel();
        paged.clear_state(0).unwrap();
        assert_same_bits(&mut whole, &mut paged, seed);
    }
    assert!(failures > 8);
}
