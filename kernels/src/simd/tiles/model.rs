//! A scalar model of the matrix unit, so that any CPU with AVX2 can test the code that drives it.

use std::array::from_fn;

use bytemuck::cast;
use fastrand::Rng;

use super::{Config, RUN_TOKENS, SLAB_BYTES, Split, Tiles, matmul};
use crate::format::q4_k::Q4K;
use crate::format::q8_0::Q8_0;
use crate::format::with_block;
use crate::simd::{Simd, Unpack};
use crate::x86::{Avx2, Avx512};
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

/// How a test's problem differs from the plain one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    None,
    /// Picked tokens are gathered, while the others are mostly read in place.
    Picked,
    /// Infinite, invalid and huge factors stay. One of them hides the rest of its row.
    Damaged,
}

type Product<'a> = &'a dyn Fn(Matrix<'_>, Input<'_>, &mut Grid<'_>) -> usize;

fn product<B: Unpack>(
    s: impl Split,
    matrix: Matrix<'_>,
    input: Input<'_>,
    out: &mut Grid<'_>,
) -> usize {
    s.enter(
        #[inline(always)]
        || matmul::<_, Model, B>(s, (), matrix, input, out),
    )
}

/// Checks a format with eight lanes. Sixteen are what the unit takes, but each format is slow to
/// compile, so only one large and one small block get those too.
fn check(rng: &mut Rng, format: Format, columns: usize, tokens: usize, twist: Twist) {
    let Some(s) = Avx2::detect() else {
        return eprintln!("this CPU has no vector set to drive the tiles with");
    };
    let mut check = |product: Product<'_>| compare(rng, format, [columns, tokens], twist, product);
    with_block!(format, B =>
        float: unreachable!("{} is not quantized", std::any::type_name::<B>()),
        quantized: check(&|matrix, input, out| product::<B>(s, matrix, input, out))
    );
    match (Avx512::detect(), format) {
        (Some(s), Format::Q4_K) => {
            check(&|matrix, input, out| product::<Q4K>(s, matrix, input, out))
        }
        (Some(s), Format::Q8_0) => {
            check(&|matrix, input, out| product::<Q8_0>(s, matrix, input, out))
        }
        _ => {}
    }
}

/// Any bytes are a block, so random ones reach every code and scale.
fn compare(
    rng: &mut Rng,
    format: Format,
    [columns, tokens]: [usize; 2],
    twist: Twist,
    product: Product<'_>,
) {
    const ROWS: usize = 64;
    const DISTINCT: usize = 7;
    let encoding = format.encoding();
    let mut bytes: Vec<_> = (0..ROWS * format.bytes(columns)).map(|_| rng.u8(..)).collect();
    let mut values = vec![0.0; format.block_len()];
    for block in bytes.chunks_mut(format.block_bytes()) {
        while {
            format.dequantize(block, &mut values);
            twist != Twist::Damaged && !values.iter().all(|value| value.abs() < 1e12)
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

    let picks: Vec<_> = (0..tokens).map(|_| rng.u32(..DISTINCT as u32)).collect();
    let picked_from = |all: &[u32]| -> Vec<u32> {
        let len = all.len() / DISTINCT;
        picks.iter().flat_map(|&pick| &all[pick as usize * len..][..len]).copied().collect()
    };
    let copies = picked_from(&words);
    let input = match twist {
        Twist::Picked => distinct.pick(&picks),
        _ => Input::new(encoding, columns, &copies),
    };
    let (mut products, mut actual) = ([0.0; DISTINCT * ROWS], vec![f32::NAN; ROWS * tokens]);
    // Through `Kernels::matmul`, every set would be compiled a second time for this test.
    with_block!(format, B =>
        float: unreachable!("{} is not quantized", std::any::type_name::<B>()),
        quantized: scalar::matmul::matmul::<B>(matrix, distinct, Grid::new(&mut products, ROWS))
    );
    assert_eq!(product(matrix, input, &mut Grid::new(&mut actual, ROWS)), ROWS);
    assert!(twist == Twist::Damaged || products.iter().all(|x| x.is_finite()), "{format}");
    let bits = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
    let is_same = actual.into_iter().map(bits).eq(picked_from(&products.map(bits)));
    assert!(is_same, "{format}, {columns} columns, {tokens} tokens, {twist:?}");
}

/// The batches end inside the first tile of tokens, with it, inside the second, and in a later run.
#[test]
fn the_tiles_give_the_scalar_bits_for_every_format() {
    let rng = &mut Rng::with_seed(1);
    for &format in Format::ALL.iter().filter(|format| format.block_len() > 1) {
        for (tokens, twist) in [
            (33, Twist::None),
            (48, Twist::None),
            (61, Twist::Picked),
            (270, Twist::None),
            (17, Twist::Damaged),
        ] {
            check(rng, format, 512 + format.block_len() % 256, tokens, twist);
        }
    }
}

#[test]
fn totals_carry_over_from_one_slab_to_the_next() {
    let rng = &mut Rng::with_seed(2);
    for format in [Format::Q4_K, Format::Q8_0] {
        let columns = 21 * 256 + format.block_len() % 256;
        assert!(4 * format.encoding().words(columns) * RUN_TOKENS > SLAB_BYTES);
        check(rng, format, columns, RUN_TOKENS, Twist::None);
    }
}

/// The model takes its weights from plain code, and the real unit from AVX-512.
#[test]
fn avx512_prepares_the_weights_that_the_model_gets() {
    let (Some(wide), Some(plain)) = (Avx512::detect(), Avx2::detect()) else {
        return eprintln!("this CPU has no AVX-512");
    };
    for bias in [0, 4, 16, 32, 128] {
        for (code, scale) in
            (0..=255u8).flat_map(|code| (-128..128).map(move |scale| (code, scale)))
        {
            let codes: [u8; 32] = from_fn(|at| code.wrapping_add(37u8.wrapping_mul(at as u8)));
            let scales: [i32; 8] = from_fn(|lane| i32::from((scale + 29 * lane as i32) as i8));
            let [low, high] = plain.split(cast(codes), bias, cast(scales));
            let levels = plain.levels(cast(codes), bias);
            let (codes, scales) = (cast([codes; 2]), cast([scales; 2]));
            let actual = wide.enter(|| {
                let [low, high] = wide.split(codes, bias, scales);
                [low, high, wide.levels(codes, bias)]
            });
            let expected = [low, low, high, high, levels, levels];
            assert_eq!(cast::<_, [u8; 192]>(actual), cast::<_, [u8; 192]>(expected));
        }
    }
}
