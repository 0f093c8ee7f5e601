//! The GPU's matrix products and attention, at the sizes of a 27B model.
//!
//! Decode's throughput is in bytes, to set against the bandwidth that is printed first. Prefill's
//! is in multiply-adds.

use criterion::{Criterion, Throughput};
use nibmul_cuda::{
    Attention, AttentionInputs, Effect, Gpu, GpuArena, Heads, KvShape, Matrix, Product, Region,
    Scratch, ScratchSizes, Source, Span,
};
use nibmul_kernels::{Format, Pairing};

struct Sizes {
    width: usize,
    hidden: usize,
    batch: usize,
    depth: usize,
    /// A pass goes through this many bytes of weights or of cache, so that L2 cannot hold them.
    pass_bytes: usize,
}

const REAL: Sizes =
    Sizes { width: 5120, hidden: 17_408, batch: 512, depth: 8192, pass_bytes: 512 << 20 };
/// For a run without `--bench`, which only shows that each benchmark works.
const TINY: Sizes = Sizes { width: 256, hidden: 256, batch: 9, depth: 256, pass_bytes: 1 };

/// Random bytes whose every half and float is finite and small.
fn noise(bytes: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..bytes).map(|at| rng.u8(..) & if at % 2 == 1 { 0xb3 } else { 0xff }).collect()
}

fn filled(gpu: &mut Gpu, bytes: usize) -> Region {
    let region = gpu.allocate(|arena| arena.take(bytes)).unwrap();
    gpu.upload(region, &noise(bytes)).unwrap();
    region
}

fn scratch(gpu: &mut Gpu, sizes: &ScratchSizes<'_>) -> Scratch {
    let scratch = gpu.allocate(|arena| Scratch::new(arena, sizes)).unwrap();
    gpu.prepare(&scratch).unwrap();
    scratch
}

/// Times one graph of whatever `record` launches.
fn time(
    criterion: &mut Criterion,
    gpu: &mut Gpu,
    name: String,
    work: Throughput,
    record: impl Fn(&mut Gpu),
) {
    criterion.benchmark_group("gpu").throughput(work).bench_function(name, |bencher| {
        bencher.iter(|| {
            record(gpu);
            gpu.start_as_graph().and_then(|()| gpu.finish()).unwrap();
        });
    });
}

fn products(criterion: &mut Criterion, gpu: &mut Gpu, sizes: &Sizes) {
    let &Sizes { width, hidden, batch, pass_bytes, .. } = sizes;
    let largest = Matrix::bytes(Format::F32, hidden, width);
    let [weights, staging, values, out] =
        [pass_bytes + largest, largest, 4 * batch * hidden, 4 * batch * hidden]
            .map(|bytes| filled(gpu, bytes));
    let blocks = noise(largest);
    let scratch =
        scratch(gpu, &ScratchSizes { tokens: batch, columns: hidden, ..Default::default() });
    for &format in Format::ALL {
        for (name, rows, columns) in [("up", hidden, width), ("down", width, hidden)] {
            let bytes = Matrix::bytes(format, rows, columns).next_multiple_of(GpuArena::ALIGNMENT);
            let place =
                |start| Matrix::new(format, rows, columns, weights.slice(start..start + bytes));
            let matrices: Vec<_> = (0..pass_bytes).step_by(bytes).map(place).collect();
            for matrix in &matrices {
                gpu.upload_matrix(matrix, &blocks[..rows * format.bytes(columns)], staging)
                    .unwrap();
            }
            for tokens in [1, 4, 8, batch] {
                let work = match tokens == batch {
                    true => Throughput::Elements((matrices.len() * rows * columns * tokens) as u64),
                    false => Throughput::BytesDecimal((matrices.len() * bytes) as u64),
                };
                let source = Source { values, rows: tokens, columns, norm: None };
                time(criterion, gpu, format!("{format} {name} x{tokens}"), work, |gpu| {
                    for &matrix in &matrices {
                        let product = Product::new(matrix, Effect::Store(1.0), out);
                        gpu.multiply(&scratch, &source, &[product], None);
                    }
                });
            }
        }
    }
}

fn attention(
    criterion: &mut Criterion,
    gpu: &mut Gpu,
    &Sizes { batch, depth, pass_bytes, .. }: &Sizes,
) {
    let shape = KvShape {
        query_heads: 24,
        kv_heads: 4,
        size: 256,
        latent: None,
        positions: depth,
        entries: 0,
    };
    let layers = pass_bytes.div_ceil(shape.cache_bytes());
    let caches: Vec<_> = (0..layers).map(|_| filled(gpu, shape.cache_bytes())).collect();
    let [values, out] = [(); 2].map(|()| filled(gpu, 4 * batch * 24 * 256));
    let scratch =
        scratch(gpu, &ScratchSizes { tokens: batch, attention: &[shape], ..Default::default() });
    let inputs = AttentionInputs {
        compressed: None,
        queries: values,
        keys: Some(values),
        values: Some(values),
        blocks: None,
        rotations: values,
    };
    for tokens in [1, batch] {
        let span = Span {
            first: 0,
            tokens: tokens as u32,
            position: (depth - tokens) as u32,
            sequence: 0,
        };
        gpu.set_spans([&[span], &[]]).unwrap();
        let work = match tokens {
            1 => Throughput::BytesDecimal((layers * shape.cache_bytes()) as u64),
            _ => {
                Throughput::Elements((layers * tokens * 24 * 2 * 256 * (depth - tokens / 2)) as u64)
            }
        };
        time(criterion, gpu, format!("attention x{tokens}"), work, |gpu| {
            for &cache in &caches {
                let attention = Attention {
                    shape,
                    cache,
                    scale: 0.0625,
                    window: None,
                    heads: Heads {
                        norms: None,
                        epsilon: 1e-6,
                        rotated: 64,
                        pairing: Pairing::Halves,
                    },
                    norms_values: false,
                    temperature: None,
                    sinks: None,
                    gated: false,
                };
                gpu.attend(&scratch, &attention, &inputs, out);
            }
        });
    }
}

fn main() -> nibmul_cuda::Result<()> {
    let sizes = if std::env::args().any(|argument| argument == "--bench") { REAL } else { TINY };
    let mut gpu = Gpu::open(0)?;
    println!("{}: {:.0} GB/s at most", gpu.info().name, gpu.info().bytes_per_second / 1e9);
    let mut criterion = Criterion::default().configure_from_args();
    products(&mut criterion, &mut gpu, &sizes);
    attention(&mut criterion, &mut gpu, &sizes);
    Ok(())
}
