//! Making a trial's inputs, getting them onto the GPU, and judging what comes back.

use bytemuck::Pod;
use nibmul_kernels::{Format, Grid, Input, Kernels, KvHead};

use super::{Trial, attention, experts, products};
use crate::{Error, Gpu, GpuArena, KvShape, Matrix, Region, Result, Scratch, ScratchSizes, Span};

pub const CPU: Kernels = Kernels::SCALAR;
pub const EPSILON: f32 = 1e-5;
/// Bounds on an error, as shares of the largest result. The last is for values that are rounded to halves or bytes.
pub const EXACT: f32 = 0.0;
pub const FLOATS: f32 = 1e-4;
pub const ROUNDED: f32 = 1e-2;
/// Room for any one trial.
const POOL_BYTES: usize = 2 << 20;

pub struct Rig<'a> {
    pub gpu: &'a mut Gpu,
    pub scratch: Scratch,
    pool: Region,
    used: usize,
    trial: Trial,
    random: u64,
}

/// A matrix as a file holds it.
pub struct Weights {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    bytes: Vec<u8>,
}

impl Weights {
    pub fn times(&self, tokens: &[f32]) -> Vec<f32> {
        scalar_product(self.format, self.columns, &self.bytes, tokens)
    }
}

/// The product of a file's matrix with each token, on the kernels that define the right result.
pub fn scalar_product(format: Format, columns: usize, bytes: &[u8], tokens: &[f32]) -> Vec<f32> {
    let (matrix, encoding) =
        (nibmul_kernels::Matrix::new(format, columns, bytes), format.encoding());
    let mut words = vec![0; encoding.words(tokens.len())];
    CPU.encode(encoding, tokens, &mut words);
    let mut out = vec![0.0; tokens.len() / columns * matrix.rows()];
    CPU.matmul(matrix, Input::new(encoding, columns, &words), Grid::new(&mut out, matrix.rows()));
    out
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl<'a> Rig<'a> {
    pub fn new(gpu: &'a mut Gpu) -> Result<Self> {
        let widest = KvShape { size: KvHead::MAX_SIZE, ..attention::SHAPE };
        let sizes = ScratchSizes {
            formats: None,
            tokens: products::BATCH,
            columns: products::COLUMNS,
            normed_columns: products::COLUMNS,
            experts: experts::EXPERTS,
            experts_used: experts::USED,
            expert_hidden: experts::COLUMNS,
            attention: &[widest],
            ranked_blocks: attention::INDEXED_TOKENS,
        };
        let (scratch, pool) =
            gpu.allocate(|arena| (Scratch::new(arena, &sizes), arena.take(POOL_BYTES)))?;
        gpu.prepare(&scratch)?;
        Ok(Self { gpu, scratch, pool, used: 0, trial: Trial::Rows, random: 0 })
    }

    /// A trial's inputs do not depend on the trials before it.
    pub fn begin(&mut self, trial: Trial) {
        (self.used, self.trial, self.random) = (0, trial, 1);
    }

    /// The high bits of a linear congruential generator.
    fn bits(&mut self) -> u32 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 32) as u32
    }

    /// Numbers from -1 to 1.
    pub fn noise(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bits() as i32 as f32 / i32::MAX as f32).collect()
    }

    /// The same, and their copy on the GPU.
    pub fn input(&mut self, len: usize) -> Result<(Vec<f32>, Region)> {
        let values = self.noise(len);
        self.put(&values).map(|region| (values, region))
    }

    /// Random blocks. Of those, only the ones with weights of a usual size are kept, which needs no format's details.
    pub fn weights(&mut self, format: Format, rows: usize, columns: usize) -> Weights {
        const BLOCKS: usize = 16;
        let (mut blocks, mut weights) = (Vec::new(), vec![0.0; format.block_len()]);
        while blocks.len() < BLOCKS {
            let block = Vec::from_iter((0..format.block_bytes()).map(|_| self.bits() as u8));
            format.dequantize(&block, &mut weights);
            let mean_square = dot(&weights, &weights) / weights.len() as f32;
            blocks.extend((1e-3..10.0).contains(&mean_square).then_some(block));
        }
        let mut bytes = Vec::new();
        for _ in 0..rows * columns / format.block_len() {
            bytes.extend_from_slice(&blocks[self.bits() as usize % BLOCKS]);
        }
        Weights { format, rows, columns, bytes }
    }

    fn take(&mut self, bytes: usize) -> Region {
        let start = self.used.next_multiple_of(GpuArena::ALIGNMENT);
        self.used = start + bytes;
        self.pool.slice(start..self.used)
    }

    pub fn put<T: Pod>(&mut self, values: &[T]) -> Result<Region> {
        let region = self.take(size_of_val(values));
        self.gpu.upload(region, bytemuck::cast_slice(values)).map(|()| region)
    }

    pub fn zeros(&mut self, words: usize) -> Result<Region> {
        let region = self.take(4 * words);
        self.gpu.zero(region).map(|()| region)
    }

    /// It starts as NaNs, so that a kernel that writes nothing is caught.
    pub fn output(&mut self, words: usize) -> Result<Region> {
        let region = self.take(4 * words);
        self.gpu.fill(region, 0xff).map(|()| region)
    }

    pub fn matrix(&mut self, weights: &Weights) -> Result<Matrix> {
        let region =
            self.output(Matrix::bytes(weights.format, weights.rows, weights.columns) / 4)?;
        self.matrix_in(region, weights)
    }

    pub fn matrix_in(&mut self, region: Region, weights: &Weights) -> Result<Matrix> {
        let matrix = Matrix::new(weights.format, weights.rows, weights.columns, region);
        let staging = self.take(weights.bytes.len());
        self.gpu.upload_matrix(&matrix, &weights.bytes, staging).map(|()| matrix)
    }

    /// The operations that follow get so many tokens of one sequence.
    pub fn span(&mut self, position: usize, tokens: usize) -> Result<()> {
        let span = Span { first: 0, tokens: tokens as u32, position: position as u32, sequence: 0 };
        self.gpu.set_spans([&[span], &[]])
    }

    fn get<T: Pod>(&mut self, region: Region, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        self.gpu.download(bytemuck::cast_slice_mut(&mut values), region).map(|()| values)
    }

    /// Fails if the start of `region` is further from what is `expected` than `bound` allows.
    pub fn expect(&mut self, region: Region, expected: &[f32], bound: f32) -> Result<()> {
        let allowed = bound * expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
        let actual = self.get::<f32>(region, expected.len())?;
        self.judge(&actual, expected, |a, e| (a - e).abs() <= allowed)
    }

    pub fn expect_integers(&mut self, region: Region, expected: &[u32]) -> Result<()> {
        let actual = self.get::<u32>(region, expected.len())?;
        self.judge(&actual, expected, |a, e| a == e)
    }

    fn judge<T: Copy + std::fmt::Debug>(
        &self,
        actual: &[T],
        expected: &[T],
        agree: impl Fn(T, T) -> bool,
    ) -> Result<()> {
        let Some((actual, expected)) = actual.iter().zip(expected).find(|(a, e)| !agree(**a, **e))
        else {
            return Ok(());
        };
        Err(Error::new(format!(
            "the {} (CUDA {}) failed the self-test of {}: it gave {actual:?} where the CPU gives {expected:?}",
            self.gpu.info.name, self.gpu.info.driver, self.trial
        )))
    }
}
