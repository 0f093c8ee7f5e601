//! A scalar model of the matrix unit, so that any x86-64 CPU can test the code that drives it.

use fastrand::Rng;

use super::{Config, Tiles, matmul};
use crate::format::with_block;
use crate::simd::dot::Dot;
use crate::x86::{Avx2, Avx512};
use crate::{Format, Grid, Input, Kernels, Matrix};

struct Model {
    config: Config,
    tiles: [[[u8; 64]; 16]; 8],
}

impl Model {
    fn shape(&self, tile: usize) -> (usize, usize) {
        (self.config.rows[tile].into(), self.config.row_bytes[tile].into())
    }
}

impl Tiles for Model {
    type Proof = ();

    fn configure((): (), config: Config) -> Self {
        Self { config, tiles: [[[0; 64]; 16]; 8] }
    }

    fn zero<const T: usize>(&mut self) {
        self.tiles[T] = [[0; 64]; 16];
    }

    #[inline(never)]
    fn load<const T: usize>(&mut self, bytes: &[u8], stride: usize) {
        let (rows, len) = self.shape(T);
        (0..rows).for_each(|row| {
            self.tiles[T][row][..len].copy_from_slice(&bytes[row * stride..][..len])
        });
    }

    #[inline(never)]
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self) {
        let ((rows, len), (_, depth)) = (self.shape(C), self.shape(A));
        // The hardware faults on tiles whose shapes do not fit.
        assert_eq!((self.shape(A).0, self.shape(B)), (rows, (depth / 4, len)));
        let [c, a, b] = self.tiles.get_disjoint_mut([C, A, B]).unwrap();
        for row in 0..rows {
            for (column, sum) in c[row][..len].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let product = |at: usize| {
                    i32::from(a[row][at] as i8) * i32::from(b[at / 4][4 * column + at % 4] as i8)
                };
                *sum =
                    (i32::from_le_bytes(*sum) + (0..depth).map(product).sum::<i32>()).to_le_bytes();
            }
        }
    }

    #[inline(never)]
    fn store<const T: usize>(&mut self, bytes: &mut [u8], stride: usize) {
        let (rows, len) = self.shape(T);
        (0..rows).for_each(|row| {
            bytes[row * stride..][..len].copy_from_slice(&self.tiles[T][row][..len])
        });
    }
}

fn product<S: Dot>(s: S, matrix: Matrix<'_>, input: Input<'_>, out: &mut [f32]) {
    let mut out = Grid::new(out, matrix.rows());
    let rows = with_block!(matrix.format, B =>
        float: unreachable!("{} is not quantized", std::any::type_name::<B>()),
        quantized: s.enter(#[inline(always)] || matmul::<S, Model, B>(s, (), matrix, input, &mut out))
    );
    assert_eq!(rows, matrix.rows());
}

/// Any bytes are a block, so random ones reach every code and scale. The batches end inside the
/// first tile of tokens, inside the second, and in a second run.
#[test]
fn the_tiles_give_the_scalar_bits_for_every_format() {
    let rng = &mut Rng::with_seed(1);
    for &format in Format::ALL.iter().filter(|format| format.block_len() > 1) {
        let (encoding, columns) = (format.encoding(), 512 + format.block_len() % 256);
        let bytes: Vec<_> = (0..64 * format.bytes(columns)).map(|_| rng.u8(..)).collect();
        let x: Vec<_> =
            (0..7 * columns).map(|_| (4.0 * rng.f32() - 2.0).clamp(-1.0, 1.0)).collect();
        let mut words = vec![0; encoding.words(x.len())];
        Kernels::SCALAR.encode(encoding, &x, &mut words);
        for tokens in [33, 61, 270] {
            let picks: Vec<_> = (0..tokens).map(|_| rng.u32(..7)).collect();
            let (matrix, input) = (
                Matrix::new(format, columns, &bytes),
                Input::new(encoding, columns, &words).pick(&picks),
            );
            let (mut expected, mut actual) = (vec![0.0; 64 * tokens], vec![0.0; 64 * tokens]);
            Kernels::SCALAR.matmul(matrix, input, Grid::new(&mut expected, 64));
            assert!(expected.iter().filter(|x| x.is_finite()).count() > 8 * tokens, "{format}");
            match (Avx512::detect(), Avx2::detect()) {
                (Some(s), _) => product(s, matrix, input, &mut actual),
                (_, Some(s)) => product(s, matrix, input, &mut actual),
                _ => return eprintln!("this CPU has no vector set to drive the tiles with"),
            }
            let is_same =
                |(a, e): (&f32, &f32)| a.to_bits() == e.to_bits() || (a.is_nan() && e.is_nan());
            assert!(actual.iter().zip(&expected).all(is_same), "{format}, {tokens} tokens");
        }
    }
}
