//! Matrix products, shared between threads by rows.

use nibmul_kernels::{Encoding, Grid, Input, Kernels, Matrix};

use super::cores::run_tokens;
use super::{Activations, Cores, View};
use crate::device::Pool;
use crate::error::Result;
use crate::sys::{Arena, Buffer};
use crate::weights::Dense;

/// One batch in each quantized encoding.
pub(super) struct Encoded([(Encoding, Buffer<u32>); 2]);

impl Encoded {
    pub fn new(arena: &mut Arena, batch: usize, columns: usize) -> Self {
        let encodings = [Encoding::Q8x32, Encoding::Q8x256];
        Self(encodings.map(|encoding| (encoding, arena.take(batch * encoding.words(columns)))))
    }

    /// Encodes `x` once in each way that is `needed`.
    pub fn fill(
        &mut self,
        pool: &mut Pool,
        kernels: Kernels,
        x: View<'_>,
        needed: impl Fn(Encoding) -> bool,
    ) {
        for (encoding, words) in self.0.iter_mut().filter(|(encoding, _)| needed(*encoding)) {
            let run = run_tokens(x.width) * x.width;
            let words = words[..encoding.words(x.values.len())].chunks_mut(encoding.words(run));
            pool.for_each(x.values.chunks(run).zip(words), |(values, words)| {
                kernels.encode(*encoding, values, words);
            });
        }
    }

    /// `x` in an encoding that `fill` was asked for.
    pub fn input<'a>(&'a self, x: View<'a>, encoding: Encoding) -> Input<'a> {
        let words = match self.0.iter().find(|(quantized, _)| *quantized == encoding) {
            Some((_, words)) => &words[..encoding.words(x.values.len())],
            None => bytemuck::cast_slice(x.values),
        };
        Input::new(encoding, x.width, words)
    }
}

pub(super) struct Product<'a> {
    pub matrix: Matrix<'a>,
    pub input: Input<'a>,
    pub out: Grid<'a>,
}

/// Computes products of `outputs` values in all, with one barrier.
///
/// Each claim takes a share of what is left. Long runs of rows keep the prefetcher ahead, and the
/// short ones at the end let the threads finish together.
pub(super) fn multiply<'a>(
    pool: &mut Pool,
    kernels: Kernels,
    mut outputs: usize,
    mut products: impl Iterator<Item = Product<'a>> + Send,
) {
    let shares = if pool.threads() == 1 { 1 } else { 2 * pool.threads() };
    let mut current: Option<Product<'a>> = None;
    let claims = std::iter::from_fn(move || {
        let unfinished = current.take().filter(|product| product.out.width() > 0);
        let product = unfinished.or_else(|| products.find(|product| product.out.width() > 0))?;
        let Product { matrix, input, out } = current.insert(product);
        let share = (outputs / shares / out.tokens()).max(1).next_multiple_of(Kernels::ROW_TILE);
        let (rows, left) = (share.min(out.width()), out.width());
        outputs -= rows * out.tokens();
        let claim =
            Product { matrix: matrix.slice(0..rows), input: *input, out: out.take_columns(rows) };
        *matrix = matrix.slice(rows..left);
        Some(claim)
    });
    pool.for_each(claims, |Product { matrix, input, out }| kernels.matmul(matrix, input, out));
}

impl Cores {
    /// Multiplies `x` by each of up to four matrices, into the activations beside it.
    pub fn project<'a>(
        &mut self,
        x: View<'_>,
        targets: impl IntoIterator<Item = (&'a Dense, &'a mut Activations)>,
    ) -> Result<()> {
        let Self { kernels, weights, pool, scratch, .. } = self;
        let mut grids = targets
            .into_iter()
            .map(|(dense, out)| (dense, out.grid(x.tokens(), dense.extent.rows)));
        let mut targets: [_; 4] = std::array::from_fn(|_| grids.next());
        if x.tokens() == 0 {
            return Ok(());
        }
        let encoding = |dense: &Dense| dense.extent.format.encoding();
        let needed = |kind| targets.iter().flatten().any(|(dense, _)| encoding(dense) == kind);
        scratch.encoded.fill(pool, *kernels, x, needed);
        let input = |dense: &Dense| scratch.encoded.input(x, encoding(dense));

        let rows: usize =
            targets.iter().flatten().map(|(dense, _)| weights.resident_rows(dense).rows()).sum();
        let resident = targets.iter_mut().flatten().map(|(dense, out)| {
            let matrix = weights.resident_rows(dense);
            Product { matrix, input: input(dense), out: out.take_columns(matrix.rows()) }
        });
        multiply(pool, *kernels, rows * x.tokens(), resident);

        for (dense, mut out) in targets.into_iter().flatten() {
            for chunk in 0.. {
                if out.width() == 0 {
                    break;
                }
                let matrix = weights.streamed_rows(dense, chunk)?;
                let product =
                    Product { matrix, input: input(dense), out: out.take_columns(matrix.rows()) };
                multiply(pool, *kernels, matrix.rows() * x.tokens(), std::iter::once(product));
            }
        }
        Ok(())
    }
}
