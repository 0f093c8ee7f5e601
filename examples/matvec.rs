//! Multiplies a model's largest Q4_K matrix on every kernel set, and prints the speed of each.
//!
//!     cargo run --release --example matvec -- MODEL.gguf

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use nibmul::GgufFile;
use nibmul::kernels::{Format, Grid, Input, Kernels, Matrix};

/// One token is decode's GEMV, and a batch is prefill's GEMM.
const TOKENS: [usize; 2] = [1, 64];

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: matvec MODEL.gguf")?;
    let file = GgufFile::open(path)?;
    let is_candidate = |tensor: &&nibmul::Tensor| {
        tensor.format == Some(Format::Q4_K) && tensor.shape.len() == 2 && !tensor.shape.contains(&0)
    };
    let candidates = file.tensors().iter().filter(is_candidate);
    let tensor = candidates
        .max_by_key(|tensor| tensor.shape[0] * tensor.shape[1])
        .ok_or("the file has no Q4_K matrix")?;
    let bytes = file.read(&tensor.name)?;
    let matrix = Matrix::new(Format::Q4_K, tensor.shape[0] as usize, &bytes);
    let (rows, columns) = (matrix.rows(), matrix.columns());
    println!("{:?}: {rows} rows of {columns}, on one thread", tensor.name);

    for tokens in TOKENS {
        println!("\n{tokens} at once");
        let x: Vec<f32> = (0..tokens * columns).map(|index| (index as f32).sin()).collect();
        let expected = multiply(Kernels::SCALAR, matrix, &x);
        for kernels in Kernels::supported() {
            let actual = multiply(kernels, matrix, &x);
            if !actual.iter().zip(&expected).all(|(a, e)| a.to_bits() == e.to_bits()) {
                return Err(format!("{} differs from the scalar kernels", kernels.name()).into());
            }
            let seconds = fastest(|| drop(black_box(multiply(kernels, matrix, &x))));
            println!(
                "  {:<14}{:>9.2} GB/s of weights{:>9.1} GFLOP/s",
                kernels.name(),
                bytes.len() as f64 / seconds / 1e9,
                (2 * tokens * rows * columns) as f64 / seconds / 1e9
            );
        }
    }
    Ok(())
}

/// Quantizes the activations to bytes, as the format needs, and multiplies.
fn multiply(kernels: Kernels, matrix: Matrix<'_>, x: &[f32]) -> Vec<f32> {
    let encoding = matrix.format().encoding();
    let mut words = vec![0; encoding.words(x.len())];
    kernels.encode(encoding, x, &mut words);
    let mut out = vec![0.0; x.len() / matrix.columns() * matrix.rows()];
    let input = Input::new(encoding, matrix.columns(), &words);
    kernels.matmul(matrix, input, Grid::new(&mut out, matrix.rows()));
    out
}

/// The seconds of the fastest run in half a second.
fn fastest(mut work: impl FnMut()) -> f64 {
    let (started, mut best) = (Instant::now(), Duration::MAX);
    while started.elapsed() < Duration::from_millis(500) {
        let run = Instant::now();
        work();
        best = best.min(run.elapsed());
    }
    best.as_secs_f64()
}
