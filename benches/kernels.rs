//! One core's speed with every kernel set that this CPU has.
//!
//! `matvec` reports bytes per second on weights far larger than the caches; set it against
//! `stream`, which only reads them. The others count multiply-adds, so Gelem/s means GMAC/s.

use std::hint::black_box;
use std::iter::repeat_with;
use std::time::Duration;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use nibmul_kernels::{Activation, Encoding, Format, Grid, Input, Kernels, KvHead, Matrix};

const COLUMNS: usize = 1024;
const UNCACHED_BYTES: usize = 256 << 20;

/// Random blocks, which reach all of a grid, without the denormal or invalid weights that would
/// slow a core down. The result has room for `len` bytes, in whole rows.
fn weights(format: Format, len: usize) -> Vec<u8> {
    let mut values = vec![0.0; format.block_len()];
    let is_ordinary = |block: &Vec<u8>| {
        format.dequantize(block, &mut values);
        values.iter().all(|weight| *weight == 0.0 || (1e-6..1e4).contains(&weight.abs()))
    };
    let draw = || (0..format.block_bytes()).map(|_| fastrand::u8(..)).collect::<Vec<_>>();
    let blocks = repeat_with(draw).filter(is_ordinary).take(64 * COLUMNS / format.block_len());
    let rows: Vec<_> = blocks.flatten().collect();
    rows.repeat(len.div_ceil(rows.len()))
}

fn floats(len: usize) -> Vec<f32> {
    (0..len).map(|_| fastrand::f32() - 0.5).collect()
}

fn product<'a>(kernels: Kernels, matrix: Matrix<'a>, tokens: usize) -> impl FnMut() + 'a {
    let encoding = matrix.format().encoding();
    // As in the engine, the activations start on a cache line.
    let len = encoding.words(tokens * COLUMNS);
    let mut words = vec![0u32; len + 16];
    let first = words.as_ptr().align_offset(64);
    kernels.encode(encoding, &floats(tokens * COLUMNS), &mut words[first..][..len]);
    let mut out = vec![0.0; tokens * matrix.rows()];
    move || {
        let input = Input::new(encoding, COLUMNS, &words[first..][..len]);
        kernels.matmul(matrix, input, Grid::new(black_box(&mut out), matrix.rows()));
    }
}

fn matvec(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matvec");
    group.throughput(Throughput::BytesDecimal(UNCACHED_BYTES as u64));
    let bytes = weights(Format::Q4_K, UNCACHED_BYTES);
    let bytes = &bytes[..UNCACHED_BYTES];
    group.bench_function("stream", |b| b.iter(|| Kernels::best().stream(black_box(bytes))));
    for &format in Format::ALL {
        let bytes = weights(format, UNCACHED_BYTES);
        let whole_rows = UNCACHED_BYTES - UNCACHED_BYTES % format.bytes(COLUMNS);
        let matrix = Matrix::new(format, COLUMNS, &bytes[..whole_rows]);
        for kernels in Kernels::supported() {
            let mut run = product(kernels, matrix, 1);
            group.bench_function(BenchmarkId::new(kernels.name(), format), |b| b.iter(&mut run));
        }
    }
}

/// One cached expert against as many tokens as it sees in decode and in prefill.
fn matmul(criterion: &mut Criterion) {
    const ROWS: usize = 512;
    let mut group = criterion.benchmark_group("matmul");
    for &format in Format::ALL {
        let bytes = weights(format, format.bytes(ROWS * COLUMNS));
        let matrix = Matrix::new(format, COLUMNS, &bytes);
        for tokens in [1, 4, 16, 128] {
            group.throughput(Throughput::Elements((ROWS * COLUMNS * tokens) as u64));
            for kernels in Kernels::supported() {
                let id = BenchmarkId::new(kernels.name(), format!("{format}/{tokens}"));
                let mut run = product(kernels, matrix, tokens);
                group.bench_function(id, |b| b.iter(&mut run));
            }
        }
    }
}

fn attention(criterion: &mut Criterion) {
    const SIZE: usize = 64;
    const POSITIONS: usize = 2048;
    let mut buffer = vec![0; KvHead::buffer_len(SIZE, POSITIONS)];
    for position in 0..POSITIONS {
        Kernels::SCALAR.remember(&mut buffer, position, &floats(SIZE), &floats(SIZE));
    }
    let mut group = criterion.benchmark_group("attention");
    for count in [2, KvHead::MAX_QUERIES] {
        let (queries, visible) = (floats(count * SIZE), vec![0..POSITIONS; count]);
        let (head, mut out) = (KvHead::new(&buffer, SIZE), queries.clone());
        group.throughput(Throughput::Elements((2 * count * SIZE * POSITIONS) as u64));
        for kernels in Kernels::supported() {
            group.bench_function(BenchmarkId::new(kernels.name(), count), |b| {
                b.iter(|| kernels.attend(head, &queries, &visible, 0.1, black_box(&mut out)));
            });
        }
    }
}

/// Here an element is one value, or one cell of the delta net's state.
fn vectors(criterion: &mut Criterion) {
    const LEN: usize = 128 * 128;
    let (x, mut words) = (floats(LEN), vec![0; Encoding::Q8x256.words(LEN)]);
    let mut group = criterion.benchmark_group("vector");
    group.throughput(Throughput::Elements(LEN as u64));
    for kernels in Kernels::supported() {
        let mut bench = |name: &str, run: &mut dyn FnMut(&mut [f32])| {
            group.bench_function(BenchmarkId::new(kernels.name(), name), |b| {
                b.iter_batched_ref(|| x.clone(), |y| run(y), BatchSize::PerIteration);
            });
        };
        bench("encode", &mut |y| kernels.encode(Encoding::Q8x256, y, &mut words));
        bench("norm", &mut |y| kernels.rms_norm(y, &x, 1e-6));
        bench("silu", &mut |y| kernels.gate(Activation::Silu, &x, y));
        bench("softmax", &mut |y| kernels.softmax(y));
        bench("delta", &mut |y| kernels.delta_step(y, [&x[..128]; 2], &mut [0.5; 128], 0.9, 0.5));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600));
    targets = matvec, matmul, attention, vectors
}
criterion_main!(benches);
