use fastrand::Rng;
use nibmul_kernels::{Format, Grid, Input, Kernels, Matrix};
use proptest::prelude::*;

use crate::problems::{activations, same_everywhere, seeded, weights};

pub struct Problem {
    format: Format,
    columns: usize,
    /// The weights start at the second byte, so that they are misaligned.
    bytes: Vec<u8>,
    x: Vec<f32>,
}

impl Problem {
    fn new(seed: u64, format: Format, rows: usize, tokens: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let columns = format.block_len() * rng.usize(1..=(768 / format.block_len()).min(70));
        Self::with_columns(rng, format, [rows, columns], tokens)
    }

    pub fn with_columns(
        rng: &mut Rng,
        format: Format,
        [rows, columns]: [usize; 2],
        tokens: usize,
    ) -> Self {
        let bytes = std::iter::once(0)
            .chain((0..rows).flat_map(|_| weights(rng, format, columns)))
            .collect();
        let x = (0..tokens).flat_map(|_| activations(rng, columns)).collect();
        Self { format, columns, bytes, x }
    }

    pub fn weights(&self) -> &[u8] {
        &self.bytes[1..]
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.format, self.columns, self.weights())
    }

    fn product(&self, kernels: Kernels, picks: Option<&[u32]>) -> Vec<f32> {
        self.product_with(self.matrix(), kernels, picks)
    }

    pub fn product_with(
        &self,
        matrix: Matrix<'_>,
        kernels: Kernels,
        picks: Option<&[u32]>,
    ) -> Vec<f32> {
        let encoding = self.format.encoding();
        let mut words = vec![0; encoding.words(self.x.len())];
        kernels.encode(encoding, &self.x, &mut words);
        let all = Input::new(encoding, self.columns, &words);
        let (input, rows) = (picks.map_or(all, |picks| all.pick(picks)), matrix.rows());
        let mut out = vec![f32::NAN; input.tokens() * rows];
        kernels.matmul(matrix, input, Grid::new(&mut out, rows));
        out
    }
}

/// These lanes would be a multiple of 2 KiB apart, so the rows are covered in two walks.
#[test]
fn rows_that_take_several_walks_give_the_same_bits() {
    for tokens in [1, 3] {
        let problem = Problem::new(0, Format::Q4_K, 2048 + 3, tokens);
        same_everywhere(|kernels| problem.product(kernels, None));
    }
}

#[test]
fn encoding_writes_every_word() {
    let values: Vec<_> = (0..512).map(|index| index as f32).collect();
    for encoding in [Format::Q4_K, Format::Q8_0].map(Format::encoding) {
        for kernels in Kernels::supported() {
            let [over_zeros, over_ones] = [0, u32::MAX].map(|before| {
                let mut words = vec![before; encoding.words(values.len())];
                kernels.encode(encoding, &values, &mut words);
                words
            });
            assert_eq!(over_zeros, over_ones);
        }
    }
}

/// The batches fill every size of register tile, and the last takes two panels of tokens.
#[test]
fn a_token_does_not_depend_on_its_batch() {
    let rng = &mut Rng::with_seed(1);
    for &format in Format::ALL {
        let problem = Problem::new(rng.u64(..), format, 67, 5);
        let alone: Vec<_> =
            (0..5).map(|token| problem.product(Kernels::SCALAR, Some(&[token]))).collect();
        for batch in [2, 3, 4, 5, 13, 33, rng.usize(129..300)] {
            let picks: Vec<_> = (0..batch).map(|_| rng.u32(..5)).collect();
            let expected: Vec<_> =
                picks.iter().flat_map(|&token| alone[token as usize].clone()).collect();
            let actual = same_everywhere(|kernels| problem.product(kernels, Some(&picks)));
            assert_eq!(actual, expected, "{format}, {batch} tokens");
        }
    }
}

/// A matrix unit reads whole tiles of unpicked tokens in place, and takes long rows in slabs.
#[test]
fn long_batches_in_place_give_the_scalar_bits() {
    let rng = &mut Rng::with_seed(3);
    let short = Format::ALL.iter().map(|&format| (format, 512, &[33, 48, 112, 157][..]));
    let long = [Format::Q4_K, Format::Q8_0].map(|format| (format, 21 * 256, &[128][..]));
    for (format, columns, batches) in short.chain(long) {
        let columns = columns + format.block_len() % 256;
        let mut problem = Problem::with_columns(rng, format, [64, columns], 7);
        let (x, products) = (problem.x.clone(), problem.product(Kernels::SCALAR, None));
        for &batch in batches {
            let picks: Vec<_> = (0..batch).map(|_| rng.usize(..7)).collect();
            let copies = |all: &[f32]| -> Vec<f32> {
                picks
                    .iter()
                    .flat_map(|&pick| all.chunks(all.len() / 7).nth(pick).unwrap())
                    .copied()
                    .collect()
            };
            problem.x = copies(&x);
            assert!(
                problem.product(Kernels::best(), None) == copies(&products),
                "{format}, {batch} tokens"
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_set_gives_the_same_bits(seed: u64, rows in 1..90usize, tokens in 2..16usize) {
        for &format in Format::ALL {
            for tokens in [1, tokens] {
                let problem = Problem::new(seed, format, rows, tokens);
                same_everywhere(|kernels| problem.product(kernels, None));
            }
        }
    }

    /// Rounding moves an activation by at most half a step, which is 1/254 of its block's largest.
    /// Each float operation then adds at most 2^-24 of the terms' magnitudes; a format with mins
    /// may cancel them, so its weights count as large as any in their block.
    #[test]
    fn scalar_is_within_the_rounding_bound_of_float64(seed: u64) {
        for &format in Format::ALL {
            let problem = Problem::new(seed, format, 8, 1);
            let (mut row, len) = (vec![0.0; problem.columns], format.block_len());
            for (index, actual) in problem.product(Kernels::SCALAR, None).into_iter().enumerate() {
                format.dequantize(problem.matrix().row(index), &mut row);
                let (mut exact, mut bound) = (0.0, 0.0);
                for (w, x) in row.chunks(len).zip(problem.x.chunks(len)) {
                    let largest = |values: &[f32]| values.iter().fold(0.0, |max, v| f64::from(v.abs()).max(max));
                    let half_step = if len == 1 { 0.0 } else { largest(x) / 254.0 };
                    let operations = (row.len() / len + 8) as f64;
                    exact += w.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>();
                    bound += half_step * w.iter().map(|w| f64::from(w.abs())).sum::<f64>();
                    bound += operations * 2f64.powi(-24) * len as f64 * largest(w) * largest(x);
                }
                prop_assert!((f64::from(actual) - exact).abs() <= bound, "{format}: {actual} vs {exact}");
            }
        }
    }
}

#[test]
fn a_nan_reaches_the_output() {
    for &format in Format::ALL {
        let mut problem = Problem::new(0, format, 33, 2);
        problem.x[0] = f32::NAN;
        for kernels in Kernels::supported() {
            let out = problem.product(kernels, None);
            assert!(
                out[..33].iter().all(|x| x.is_nan()) && out[33..].iter().all(|x| x.is_finite())
            );
        }
    }
}

/// Any bytes at all are a block. Invalid factors may spoil their own row, and do so on every set.
#[test]
fn a_damaged_block_spoils_only_its_own_row() {
    let numbers =
        |out: Vec<f32>| out.iter().map(|x| if x.is_nan() { f32::NAN } else { *x }).collect();
    for &format in Format::ALL {
        for tokens in [1, 3] {
            let (mut problem, rng) = (Problem::new(1, format, 600, tokens), &mut Rng::with_seed(2));
            let whole = problem.product(Kernels::best(), None);
            let rows = problem.bytes[1..].chunks_mut(format.bytes(problem.columns));
            for (byte, row) in rows.step_by(2).enumerate() {
                match u8::try_from(byte) {
                    Ok(byte) => row[..format.block_bytes()].fill(byte),
                    Err(_) => rng.fill(row),
                }
            }
            let damaged = same_everywhere(|kernels| numbers(problem.product(kernels, None)));
            let odd_rows = |out: &[f32]| out.iter().copied().skip(1).step_by(2).collect::<Vec<_>>();
            assert_eq!(odd_rows(&damaged), odd_rows(&whole), "{format}");
        }
    }
}
