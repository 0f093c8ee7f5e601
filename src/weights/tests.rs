//! The cache and the stream always hand over the file's bytes, whatever the disk does.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use nibmul_kernels::Format;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::disk::{BLOCK, Source};
use super::*;
use crate::gguf::TensorInfo;

const LAYERS: usize = 4;
const EXPERTS: usize = 20;
const WIDTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    RefusedAtOpen,
    RefusedAtFirstRead,
    RefusedLater,
    Garbled,
    Short,
    Interrupted,
    Slow,
    /// A read does not end while the test has set `held`.
    Held,
    /// These hit buffered reads too, and start after a few reads.
    Broken,
    Shrunk,
    /// The same, until the test sets `mended`.
    Passing,
    /// Only reads of this byte fail, until the test sets `mended`.
    BadByte(usize),
}

#[derive(Default)]
struct Counters {
    reads: AtomicUsize,
    mended: AtomicUsize,
    held: AtomicUsize,
    in_flight: AtomicUsize,
    most_in_flight: AtomicUsize,
    /// Bytes that buffered reads have left in the page cache.
    cached: AtomicUsize,
}

struct FakeFile {
    bytes: Arc<[u8]>,
    direct: bool,
    fault: Fault,
    counters: Arc<Counters>,
}

impl Source for FakeFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let (counters, offset) = (&self.counters, offset as usize);
        let (number, mut rest) =
            (counters.reads.fetch_add(1, SeqCst), self.bytes.get(offset..).unwrap_or(&[]));
        assert!(
            !self.direct || (buffer.as_ptr().addr() | buffer.len() | offset).is_multiple_of(BLOCK)
        );
        match self.fault {
            Fault::RefusedAtFirstRead if self.direct => return Err(ErrorKind::InvalidInput.into()),
            Fault::RefusedLater if self.direct && number > 9 => {
                return Err(ErrorKind::InvalidInput.into());
            }
            Fault::Garbled if self.direct => rest = &self.bytes[1..],
            Fault::Short => rest = &rest[..rest.len().min(1 + number * 1999 % 9000)],
            Fault::Interrupted if number % 3 != 2 => return Err(ErrorKind::Interrupted.into()),
            Fault::Broken if number > 9 => return Err(io::Error::other("bad sector")),
            Fault::Passing if number > 9 && counters.mended.load(SeqCst) == 0 => rest = &[],
            Fault::BadByte(at)
                if (offset..offset + buffer.len()).contains(&at)
                    && counters.mended.load(SeqCst) == 0 =>
            {
                return Err(io::Error::other("bad sector"));
            }
            Fault::Shrunk if number > 9 => rest = &[],
            Fault::Held => {
                counters.in_flight.fetch_add(1, SeqCst);
                while counters.held.load(SeqCst) > 0 {
                    std::thread::yield_now();
                }
                counters.in_flight.fetch_sub(1, SeqCst);
            }
            Fault::Slow => {
                counters
                    .most_in_flight
                    .fetch_max(counters.in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
                std::thread::sleep(Duration::from_millis(5));
                counters.in_flight.fetch_sub(1, SeqCst);
            }
            _ => {}
        }
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        counters.cached.fetch_add(if self.direct { 0 } else { len }, SeqCst);
        Ok(len)
    }

    fn drop_cached(&self, _offset: u64, _len: u64) {
        self.counters.cached.store(0, SeqCst);
    }
}

/// Experts of two sizes at odd offsets. The last ends where the file does, inside a block.
struct Model {
    bytes: Arc<[u8]>,
    catalog: Catalog,
    dense: Vec<Dense>,
}

impl Model {
    fn new() -> Self {
        let (mut tensors, mut end) = (Vec::new(), 5000);
        let mut add = |name: String, shape: &[usize], format: Format| {
            let shape = shape.iter().map(|&size| size as u64).collect();
            let tensor = TensorInfo {
                offset: end,
                ..TensorInfo::new(name + ".weight", shape, format.into()).unwrap()
            };
            end += tensor.bytes;
            tensors.push(tensor);
        };
        let names = |layer: usize| ["gate", "up", "down"].map(|part| format!("{part}{layer}"));
        for layer in 0..LAYERS {
            add(format!("dense{layer}"), &[WIDTH, [70, 9000][layer % 2]], Format::F32);
            let formats = [Format::Q4_0, Format::Q5_0, [Format::Q8_0, Format::F16][layer % 2]];
            names(layer)
                .into_iter()
                .zip(formats)
                .for_each(|(name, format)| add(name, &[WIDTH, WIDTH, EXPERTS], format));
        }
        let (mut catalog, mut dense) = (Catalog::new(tensors, vec!["model".into()]), Vec::new());
        for layer in 0..LAYERS {
            let [matrix] =
                catalog.find(&format!("dense{layer}"), WIDTH, [[70, 9000][layer % 2]]).unwrap();
            dense.push(catalog.add_dense(matrix));
            catalog
                .expert_weights(|part| format!("{part}{layer}"), [WIDTH, WIDTH, EXPERTS], true)
                .unwrap();
        }
        catalog.routers = (0..LAYERS).step_by(2).collect();
        let mut bytes = vec![0; end as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        Self { bytes: bytes.into(), catalog, dense }
    }

    fn load(&self, placement: &Placement, fault: Fault) -> (Weights, Arc<Counters>) {
        let counters = Arc::<Counters>::default();
        let file = |direct| {
            Box::new(FakeFile {
                bytes: self.bytes.clone(),
                direct,
                fault,
                counters: counters.clone(),
            }) as _
        };
        let disk = Disk::new(
            Path::new("model"),
            file(false),
            (fault != Fault::RefusedAtOpen).then(|| file(true)),
        );
        (Weights::load_from([disk].into(), &self.catalog, Some(placement)).unwrap(), counters)
    }

    fn assert_holds(&self, matrix: Matrix<'_>, extent: Extent) {
        let expected = self.bytes[extent.offset as usize..].chunks(extent.row_bytes());
        assert!(
            expected
                .take(matrix.rows())
                .enumerate()
                .all(|(row, expected)| matrix.row(row) == expected)
        );
    }

    /// Uses one layer as the forward pass does, and checks every byte.
    fn visit(
        &self,
        weights: &mut Weights,
        layer: usize,
        experts: &[usize],
        to_prefetch: &[usize],
    ) -> Result<()> {
        let (dense, moe) = (&self.dense[layer], &self.catalog.experts[layer]);
        self.assert_holds(weights.resident_rows(dense), dense.extent);
        let (mut done, mut chunk) = (weights.resident_rows(dense).rows(), 0);
        while done < dense.extent.rows {
            weights.wait_for_chunk(dense, chunk)?;
            let rows = weights.streamed_rows();
            self.assert_holds(rows, dense.extent.slice(done, 0));
            (done, chunk) = (done + rows.rows(), chunk + 1);
        }

        let chosen: Vec<_> = experts.iter().map(|&expert| expert as u32).collect();
        weights.request(moe, experts, &chosen, chosen.len());
        weights.cache.prefetch((layer + 1) % LAYERS, to_prefetch);
        let (mut wave, mut handed) = (Wave::new(EXPERTS), [Vec::new(), Vec::new()]);
        while weights.cache.next_wave(&mut wave)? {
            for (stage, experts, parts) in [(0, &wave.starting, 0..2), (1, &wave.finishing, 2..3)] {
                for &expert in experts {
                    assert_eq!(handed[0].contains(&expert), stage == 1);
                    handed[stage].push(expert);
                    parts.clone().for_each(|part| {
                        self.assert_holds(
                            weights.expert(moe, expert, ExpertPart::ALL[part]),
                            moe.expert(expert)[part],
                        )
                    });
                }
            }
        }
        handed[1].sort_unstable();
        assert_eq!(handed[1], experts);
        Ok(())
    }
}

fn some_experts() -> impl Strategy<Value = Vec<usize>> {
    prop::sample::subsequence((0..EXPERTS).collect::<Vec<_>>(), 1..=EXPERTS)
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_requests_at_any_capacity_get_the_file_s_bytes(
        share in prop_oneof![Just(0.0), 0.0..1.1],
        requests in prop::collection::vec((0..LAYERS, some_experts(), some_experts()), 1..16),
        (lent, repaid_at) in (prop_oneof![0..600_000u64, 0..6_000_000u64], 0..16usize),
        fault in prop::sample::select(vec![
            Fault::None, Fault::RefusedAtOpen, Fault::RefusedAtFirstRead, Fault::RefusedLater,
            Fault::Garbled, Fault::Short, Fault::Interrupted,
        ]),
    ) {
        let model = Model::new();
        let [least, most] = [Placement::smallest, Placement::all_resident].map(|place| place(&model.catalog).bytes());
        let capacity = least + (share * (most - least) as f64) as u64;
        let placement = Placement::within(&model.catalog, capacity);
        prop_assert!(placement.bytes() <= capacity);
        prop_assert!(Arena::measure(|arena| buffers(arena, &placement)) <= placement.bytes());
        let (mut weights, counters) = model.load(&placement, fault);
        weights.lend(lent).unwrap();
        for (index, (layer, experts, to_prefetch)) in requests.iter().enumerate() {
            weights.reclaim(if index < repaid_at { lent } else { 0 });
            model.visit(&mut weights, *layer, experts, to_prefetch).unwrap();
        }
        let stats = weights.traffic().experts;
        prop_assert_eq!(stats.hits + stats.misses, requests.iter().map(|request| request.1.len() as u64).sum::<u64>());
        drop(weights);
        prop_assert_eq!(counters.cached.load(SeqCst), 0);
    }
}

#[test]
fn routers_are_the_last_to_stream() {
    let model = Model::new();
    let least = Placement::smallest(&model.catalog).bytes();
    let mut seen = Vec::new();
    for spare in (0..3_000_000).step_by(5000) {
        let placement = Placement::within(&model.catalog, least + spare);
        let rows: Vec<_> = placement.resident.iter().map(|extent| extent.rows).collect();
        let routers = rows[0] + rows[2];
        assert!(routers == 140 || rows[1] + rows[3] == 0, "{rows:?}");
        seen.push(routers);
    }
    seen.dedup();
    assert_eq!(seen, [0, 70, 140]);
}

/// Only the experts are paged.
fn with_slots(model: &Model, slots_of_each_size: usize) -> Placement {
    let mut classes = Placement::smallest(&model.catalog).classes;
    classes.iter_mut().for_each(|class| class.slots = slots_of_each_size);
    Placement { classes, resident_experts: vec![], ..Placement::all_resident(&model.catalog) }
}

#[test]
fn a_fallback_to_buffered_reads_is_reported_once() {
    static REPORTS: AtomicUsize = AtomicUsize::new(0);
    let model = Model::new();
    for (round, fault) in [Fault::RefusedAtOpen, Fault::RefusedLater].into_iter().enumerate() {
        disk::on_buffered_fallback(|_| _ = REPORTS.fetch_add(1, SeqCst));
        let (mut weights, _) = model.load(&Placement::smallest(&model.catalog), fault);
        for layer in 0..LAYERS {
            model.visit(&mut weights, layer, &[0, 1, 2], &[]).unwrap();
        }
        assert_eq!(REPORTS.load(SeqCst), round + 1);
    }
}

#[test]
fn a_failing_disk_gives_an_error_and_never_a_hang() {
    let model = Model::new();
    for (fault, cause) in [(Fault::Broken, "bad sector"), (Fault::Shrunk, "truncated while in use")]
    {
        for placement in [Placement::smallest(&model.catalog), with_slots(&model, 9)] {
            let (mut weights, _) = model.load(&placement, fault);
            let outcomes = (0..3 * LAYERS).map(|step| {
                weights.cancel();
                model.visit(&mut weights, step % LAYERS, &[step, 18, 19], &[0])
            });
            let errors: Vec<_> = outcomes.filter_map(Result::err).collect();
            assert!(
                errors.len() > 2 * LAYERS
                    && errors.iter().all(|error| error.to_string().contains(cause))
            );
        }
    }
}

#[test]
fn a_fault_that_passes_leaves_no_trace() {
    let model = Model::new();
    let (mut weights, counters) = model.load(&with_slots(&model, 12), Fault::Passing);
    let all: Vec<_> = (0..EXPERTS).collect();
    assert!(model.visit(&mut weights, 0, &all, &[1, 2]).is_err());
    counters.mended.store(1, SeqCst);
    weights.cancel();
    (0..LAYERS).for_each(|layer| model.visit(&mut weights, layer, &all, &[]).unwrap());
}

#[test]
fn a_failed_prefetch_is_only_dropped() {
    let model = Model::new();
    let bad = Fault::BadByte(model.catalog.experts[1].expert(10)[2].offset as usize + 100);
    let (mut weights, counters) = model.load(&with_slots(&model, 12), bad);
    model.visit(&mut weights, 0, &[0], &[10]).unwrap();
    model.visit(&mut weights, 1, &[0, 19], &[]).unwrap();
    weights.cancel();
    let error = model.visit(&mut weights, 1, &[10], &[]).unwrap_err();
    assert!(error.to_string().contains("bad sector"));
    weights.cancel();
    counters.mended.store(1, SeqCst);
    model.visit(&mut weights, 1, &[10], &[]).unwrap();
}

#[test]
fn a_layer_s_misses_overlap() {
    let model = Model::new();
    let (mut weights, counters) = model.load(&with_slots(&model, 8), Fault::Slow);
    counters.most_in_flight.store(0, SeqCst);
    (0..LAYERS).for_each(|layer| model.visit(&mut weights, layer, &[1, 2, 3, 4], &[]).unwrap());
    assert!(counters.most_in_flight.load(SeqCst) > 3, "no two experts were read at once");
}

#[cfg(feature = "cuda")]
#[test]
fn the_gpu_and_the_cpu_get_their_experts_while_the_disk_still_reads() {
    let model = Model::new();
    let placement = with_slots(&model, 4);
    let (mut weights, counters) = model.load(&placement, Fault::Held);
    let expert = |index| Expert { layer: 0, index };
    model.visit(&mut weights, 0, &[1, 2, 3], &[]).unwrap();
    model.visit(&mut weights, 0, &[1, 4], &[]).unwrap();
    let tier = SizeClass::tier(SizeClass::buffers_for, &model.catalog.experts, &placement.classes);
    weights.cache.set_gpu_tier(tier);
    weights.cache.admit(expert(1)).unwrap();

    counters.held.store(1, SeqCst);
    let (before, mut wave) = (weights.traffic().experts, Wave::new(EXPERTS));
    weights.request(&model.catalog.experts[0], &[1, 2, 5], &[1, 2, 5], 3);
    weights.cache.start_reads();
    while counters.in_flight.load(SeqCst) == 0 {
        std::thread::yield_now();
    }
    weights.cache.next_wave(&mut wave).unwrap();
    let first = wave.finishing.clone();
    counters.held.store(0, SeqCst);
    assert_eq!(first, [2]);
    while weights.cache.next_wave(&mut wave).unwrap() {
        assert!(wave.finishing.iter().all(|&index| index == 5));
    }

    let after = weights.traffic().experts;
    assert_eq!((after.gpu_hits, after.hits - before.hits, after.misses - before.misses), (1, 2, 1));
    // The RAM gave up the most used expert, because the GPU has it.
    assert_eq!(
        [1, 2, 3, 4, 5].map(|it| weights.cache.is_on_host(expert(it))),
        [false, true, true, true, true]
    );
}

#[test]
fn a_cache_of_half_a_token_still_hits() {
    let model = Model::new();
    let (mut weights, _) = model.load(&with_slots(&model, 4), Fault::None);
    let mut random = fastrand::Rng::with_seed(2);
    for step in 0..20 * LAYERS {
        model
            .visit(
                &mut weights,
                step % LAYERS,
                &[0, 1, random.usize(2..10), random.usize(10..20)],
                &[],
            )
            .unwrap();
    }
    assert!(weights.traffic().experts.hits > 0);
}

#[test]
fn lent_memory_gives_hits_until_it_is_reclaimed() {
    let model = Model::new();
    let (mut weights, _) = model.load(&with_slots(&model, 2), Fault::None);
    let misses_of_a_token = |weights: &mut Weights| {
        let before = weights.traffic().experts.misses;
        (0..LAYERS).for_each(|layer| model.visit(weights, layer, &[0, 1, 2, 3], &[]).unwrap());
        weights.traffic().experts.misses - before
    };
    weights.lend(1 << 20).unwrap();
    assert_eq!([(); 2].map(|()| misses_of_a_token(&mut weights)), [16, 0]);
    weights.reclaim(1 << 20);
    assert_eq!(misses_of_a_token(&mut weights), 0);
    weights.reclaim(1000);
    assert!(misses_of_a_token(&mut weights) >= 12);
}

#[test]
fn lent_memory_spares_the_reads_of_dense_rows_until_it_is_reclaimed() {
    let model = Model::new();
    let (mut weights, _) = model.load(&Placement::smallest(&model.catalog), Fault::None);
    let streamed_by_ten_tokens = |weights: &mut Weights| {
        let before = weights.traffic().streamed_bytes;
        (0..10 * LAYERS).for_each(|step| model.visit(weights, step % LAYERS, &[0], &[]).unwrap());
        (weights.traffic().streamed_bytes - before) >> 20
    };
    weights.lend(3 << 20).unwrap();
    assert!((14..26).contains(&streamed_by_ten_tokens(&mut weights)));
    weights.reclaim(0);
    assert!(streamed_by_ten_tokens(&mut weights) >= 44);
}

#[test]
fn a_real_file_reads_the_same_on_disk_and_in_memory() {
    let mut model = Model::new();
    for folder in
        [std::env::temp_dir(), "/dev/shm".into()].into_iter().filter(|folder| folder.is_dir())
    {
        let file = tempfile::NamedTempFile::new_in(folder).unwrap();
        std::fs::write(&file, &model.bytes).unwrap();
        model.catalog.shards = vec![file.path().into()];
        for placement in [None, Some(Placement::smallest(&model.catalog))] {
            let mut weights = Weights::load(&model.catalog, placement.as_ref()).unwrap();
            (0..LAYERS).for_each(|layer| {
                model.visit(&mut weights, layer, &[0, EXPERTS - 1], &[]).unwrap()
            });
        }
    }
}
