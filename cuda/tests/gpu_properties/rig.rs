//! Getting a problem onto the GPU, and its answer back.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use bytemuck::Pod;
use fastrand::Rng;
use nibmul_cuda::{Gpu, Matrix, Region, Scratch, ScratchSizes, Variant, Variants, scalar_product};
use nibmul_kernels::{Format, Kernels};

use crate::problems::weights;

pub const SCALAR: Kernels = Kernels::SCALAR;

/// The one GPU that all tests take turns on.
pub struct Rig(pub MutexGuard<'static, Gpu>);

impl Rig {
    pub fn new() -> Self {
        static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
        let gpu = GPU.get_or_init(|| Mutex::new(Gpu::open(0).unwrap()));
        let mut rig = Self(gpu.lock().unwrap_or_else(PoisonError::into_inner));
        rig.select(None);
        rig
    }

    /// Takes the kernels that the environment selects, and any `variant` besides.
    pub fn select(&mut self, variant: impl Into<Option<Variant>>) {
        let variants = Variants::from_environment().unwrap();
        self.0.select(variant.into().into_iter().fold(variants, Variants::with)).unwrap();
    }

    /// An allocation of its own, so that the emulator sees any access beyond it.
    pub fn put<T: Pod>(&mut self, values: &[T]) -> Region {
        let region = self.0.allocate(|arena| arena.take(size_of_val(values))).unwrap();
        self.0.upload(region, bytemuck::cast_slice(values)).unwrap();
        region
    }

    pub fn poison(&mut self, words: usize) -> Region {
        self.put(&vec![f32::NAN; words])
    }

    pub fn get<T: Pod>(&mut self, region: Region) -> Vec<T> {
        let mut values = vec![T::zeroed(); region.bytes() / size_of::<T>()];
        self.0.download(bytemuck::cast_slice_mut(&mut values), region).unwrap();
        values
    }

    pub fn scratch(&mut self, sizes: ScratchSizes<'_>) -> Scratch {
        let scratch = self.0.allocate(|arena| Scratch::new(arena, &sizes)).unwrap();
        self.0.prepare(&scratch).unwrap();
        scratch
    }

    pub fn matrix(&mut self, weights: &Weights) -> Matrix {
        let region = self.poison(weights.gpu_bytes() / 4);
        self.matrix_in(region, weights)
    }

    pub fn matrix_in(&mut self, region: Region, weights: &Weights) -> Matrix {
        let matrix = Matrix::new(weights.format, weights.rows, weights.columns, region);
        let staging = self.poison(weights.bytes.len().div_ceil(4));
        self.0.upload_matrix(&matrix, &weights.bytes, staging).unwrap();
        matrix
    }
}

/// A matrix as a file holds it.
pub struct Weights {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub bytes: Vec<u8>,
}

impl Weights {
    pub fn random(rng: &mut Rng, format: Format, rows: usize, columns: usize) -> Self {
        let bytes = (0..rows).flat_map(|_| weights(rng, format, columns)).collect();
        Self { format, rows, columns, bytes }
    }

    pub fn gpu_bytes(&self) -> usize {
        Matrix::bytes(self.format, self.rows, self.columns)
    }

    /// The scalar kernels' product with each token.
    pub fn times(&self, tokens: &[f32]) -> Vec<f32> {
        scalar_product(self.format, self.columns, &self.bytes, tokens)
    }
}

#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32]) {
    assert_same_bits_for("the result", actual, expected);
}

#[track_caller]
pub fn assert_same_bits_for(subject: impl Display, actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(a.to_bits(), e.to_bits(), "{subject}: value {i} is {a}, not {e}");
    }
}

/// No value is further off than `bound` times the largest expected one. A NaN never passes.
#[track_caller]
pub fn assert_within(actual: &[f32], expected: &[f32], bound: f32) {
    assert_eq!(actual.len(), expected.len());
    let largest = expected.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= bound * largest, "value {i} is {a}, not {e}");
    }
}
