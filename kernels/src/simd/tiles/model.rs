//! A scalar model of the matrix unit, so that any x86-64 CPU can test the code that drives it.

use std::array::from_fn;

use bytemuck::cast;
use fastrand::Rng;

use super::{Config, RUN_TOKENS, SLAB_BYTES, Split, Tiles, matmul};
use crate::format::with_block;
use crate::simd::Simd;
use crate::x86::{Amx, Avx2, Avx512, Unit};
use crate::{Format, Grid, Input, Kernels, Matrix, scalar};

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
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, unsigned: bool) {
        let ((rows, len), (_, depth)) = (self.shape(C), self.shape(A));
        // The hardware faults on tiles whose shapes do not fit.
        assert_eq!((self.shape(A).0, self.shape(B)), (rows, (depth / 4, len)));
        let [c, a, b] = self.tiles.get_disjoint_mut([C, A, B]).unwrap();
        for row in 0..rows {
            for (column, sum) in c[row][..len].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let product = |at: usize| {
                    let weight = b[at / 4][4 * column + at % 4];
                    let weight = if unsigned { weight.into() } else { i32::from(weight as i8) };
                    i32::from(a[row][at] as i8) * weight
                };
                *sum = i32::from_le_bytes(*sum)
                    .wrapping_add((0..depth).map(product).sum())
                    .to_le_bytes();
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

impl Split for Avx2 {
    fn levels(self, codes: Self::Int, bias: u8) -> Self::Int {
        cast(cast::<_, [u8; 32]>(codes).map(|code| code.wrapping_sub(bias)))
    }

    fn split(self, codes: Self::Int, bias: u8, scales: Self::Int) -> [Self::Int; 2] {
        let (codes, scales): ([u8; 32], [i32; Self::LANES]) = (cast(codes), cast(scales));
        let product = |at: usize| (i32::from(codes[at]) - i32::from(bias)) * scales[at / 4];
        [0, 1].map(|byte| cast(from_fn::<_, 32, _>(|at| product(at).to_le_bytes()[byte])))
    }
}

fn product<S: Split, T: Tiles>(
    s: S,
    proof: T::Proof,
    matrix: Matrix<'_>,
    input: Input<'_>,
    out: &mut [f32],
) {
    let mut out = Grid::new(out, matrix.rows());
    let rows = with_block!(matrix.format, B =>
        float: unreachable!("{} is not quantized", std::any::type_name::<B>()),
        quantized: s.enter(#[inline(always)] || matmul::<S, T, B>(s, proof, matrix, input, &mut out))
    );
    assert_eq!(rows, matrix.rows());
}

/// Any bytes are a block, so random ones reach every code and scale. Picked tokens are gathered,
/// and the others mostly read in place. A CPU with AMX also runs the real unit.
fn check(rng: &mut Rng, format: Format, columns: usize, tokens: usize, picked: bool) {
    const ROWS: usize = 64;
    const DISTINCT: usize = 7;
    let encoding = format.encoding();
    let mut bytes: Vec<_> = (0..ROWS * format.bytes(columns)).map(|_| rng.u8(..)).collect();
    let mut values = vec![0.0; format.block_len()];
    for block in bytes.chunks_mut(format.block_bytes()) {
        // One infinite factor would hide the rest of a long row.
        while {
            format.dequantize(block, &mut values);
            !values.iter().all(|value| value.abs() < 1e12)
        } {
            rng.fill(block);
        }
    }
    let x: Vec<_> =
        (0..DISTINCT * columns).map(|_| (4.0 * rng.f32() - 2.0).clamp(-1.0, 1.0)).collect();
    let mut words = vec![0; encoding.words(x.len())];
    Kernels::SCALAR.encode(encoding, &x, &mut words);
    let (matrix, distinct) =
        (Matrix::new(format, columns, &bytes), Input::new(encoding, columns, &words));
    let mut products = [0.0; DISTINCT * ROWS];
    // Through `Kernels::matmul`, every set would be compiled a second time for this test.
    with_block!(format, B =>
        float: unreachable!("{} is not quantized", std::any::type_name::<B>()),
        quantized: scalar::matmul::matmul::<B>(matrix, distinct, Grid::new(&mut products, ROWS))
    );
    assert!(products.iter().all(|x| x.is_finite()), "{format}");

    let picks: Vec<_> = (0..tokens).map(|_| rng.u32(..DISTINCT as u32)).collect();
    let picked_from = |all: &[u32]| -> Vec<u32> {
        let len = all.len() / DISTINCT;
        picks.iter().flat_map(|&pick| &all[pick as usize * len..][..len]).copied().collect()
    };
    let (expected, copies) = (picked_from(&products.map(f32::to_bits)), picked_from(&words));
    let input = if picked { distinct.pick(&picks) } else { Input::new(encoding, columns, &copies) };
    let compare = |name: &str, multiply: &dyn Fn(&mut [f32])| {
        let mut actual = vec![f32::NAN; ROWS * tokens];
        multiply(&mut actual);
        let is_same = bytemuck::cast_slice::<_, u32>(&actual) == expected;
        assert!(is_same, "{name}: {format}, {columns} columns, {tokens} tokens, picked: {picked}");
    };
    match (Avx512::detect(), Avx2::detect()) {
        (Some(s), _) => compare("model", &|out| product::<_, Model>(s, (), matrix, input, out)),
        (_, Some(s)) => compare("model", &|out| product::<_, Model>(s, (), matrix, input, out)),
        _ => eprintln!("this CPU has no vector set to drive the tiles with"),
    }
    if let Some(s) = Avx512::detect()
        && let Some(amx) = Amx::detect(s)
    {
        compare("amx", &|out| product::<_, Unit>(s, amx, matrix, input, out));
    }
}

/// The batches end inside the first tile of tokens, with it, inside the second, and in a later run.
#[test]
fn the_tiles_give_the_scalar_bits_for_every_format() {
    let rng = &mut Rng::with_seed(1);
    for &format in Format::ALL.iter().filter(|format| format.block_len() > 1) {
        for (tokens, picked) in [(33, false), (48, false), (61, true), (270, false)] {
            check(rng, format, 512 + format.block_len() % 256, tokens, picked);
        }
    }
}

#[test]
fn totals_carry_over_from_one_slab_to_the_next() {
    let rng = &mut Rng::with_seed(2);
    for format in [Format::Q4_K, Format::Q8_0] {
        let columns = 21 * 256 + format.block_len() % 256;
        assert!(4 * format.encoding().words(columns) * RUN_TOKENS > SLAB_BYTES);
        check(rng, format, columns, RUN_TOKENS, false);
    }
}
