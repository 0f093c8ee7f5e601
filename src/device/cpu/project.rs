//! Matrix products, shared between threads by rows.

use nibmul_kernels::{Activation, Encoding, Grid, Input, Kernels, Matrix};

use super::cores::run_tokens;
use super::{Activations, Cores, View};
use crate::device::{Glu, Pool};
use crate::error::Result;
use crate::sys::{Arena, Buffer};
use crate::weights::{Dense, Weights};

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
    /// Multiplies every output.
    pub scale: f32,
    pub input: Input<'a>,
    pub out: Grid<'a>,
}

impl<'a> Product<'a> {
    /// Fills the outputs, and returns them.
    fn evaluate(self, kernels: Kernels) -> Grid<'a> {
        let Self { matrix, scale, input, mut out } = self;
        kernels.matmul(matrix, input, out.reborrow());
        if scale != 1.0 {
            for token in 0..out.tokens() {
                out.token(token).iter_mut().for_each(|value| *value *= scale);
            }
        }
        out
    }
}

/// Work that can be cut between its rows.
pub(super) trait Rows: Send {
    /// The tokens, and the rows that are left.
    fn shape(&self) -> (usize, usize);
    /// The multiplications that one output takes.
    fn depth(&self) -> usize;
    fn take(&mut self, rows: usize) -> Self;
    fn compute(self, kernels: Kernels);
}

impl Rows for Product<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.out.tokens(), self.out.width())
    }

    fn depth(&self) -> usize {
        self.matrix.columns()
    }

    fn take(&mut self, rows: usize) -> Self {
        let matrix = self.matrix.slice(0..rows);
        self.matrix = self.matrix.slice(rows..self.out.width());
        Self { matrix, scale: self.scale, input: self.input, out: self.out.take_columns(rows) }
    }

    fn compute(self, kernels: Kernels) {
        self.evaluate(kernels);
    }
}

/// `up *= activation(gate)`, while both products are still in the cache of the core that made them.
pub(super) struct Gated<'a> {
    pub gate: Product<'a>,
    pub up: Product<'a>,
    pub activation: Activation,
}

impl Rows for Gated<'_> {
    fn shape(&self) -> (usize, usize) {
        self.up.shape()
    }

    fn depth(&self) -> usize {
        2 * self.up.depth()
    }

    fn take(&mut self, rows: usize) -> Self {
        Self { gate: self.gate.take(rows), up: self.up.take(rows), activation: self.activation }
    }

    fn compute(self, kernels: Kernels) {
        let [mut gates, mut ups] = [self.gate, self.up].map(|product| product.evaluate(kernels));
        for token in 0..ups.tokens() {
            kernels.gate(self.activation, gates.token(token), ups.token(token));
        }
    }
}

/// Cuts products of `outputs` values in all into claims for `threads`.
///
/// Claims come in rounds of one for each thread, and a round takes half of what is left. So a slow
/// thread is relieved by the others. Every claim starts its reading anew, which takes as long as a
/// small one's arithmetic, so the last round takes all that is too little to halve.
pub(super) fn claims<R: Rows>(
    threads: usize,
    mut outputs: usize,
    mut products: impl Iterator<Item = R> + Send,
) -> impl Iterator<Item = R> + Send {
    const SMALL_CLAIM: usize = 1 << 19; // Multiplications: about 20 µs from memory.
    let (mut share, mut round) = (0, 0);
    let mut current: Option<R> = None;
    std::iter::from_fn(move || {
        let has_rows = |product: &R| product.shape().1 > 0;
        let product = current.take().filter(has_rows).or_else(|| products.find(has_rows))?;
        let (tokens, left) = product.shape();
        // One token needs only one register of rows.
        let tile = if tokens == 1 { Kernels::ROW_TILE / 2 } else { Kernels::ROW_TILE };
        if round == 0 {
            let last = threads == 1 || outputs * product.depth() < 2 * threads * SMALL_CLAIM;
            share = outputs.div_ceil(if last { threads } else { 2 * threads });
            round = share * threads;
        }
        let rows = share.min(round).div_ceil(tokens).next_multiple_of(tile).min(left);
        outputs -= rows * tokens;
        round = round.saturating_sub(rows * tokens);
        Some(current.insert(product).take(rows))
    })
}

/// Computes such products with one barrier.
fn multiply<R: Rows>(
    pool: &mut Pool,
    kernels: Kernels,
    outputs: usize,
    products: impl Iterator<Item = R> + Send,
) {
    pool.for_each(claims(pool.threads(), outputs, products), |claim| claim.compute(kernels));
}

impl Cores {
    /// `out = activation(gate x) * up x`.
    pub fn gate(
        &mut self,
        glu: &Glu,
        x: View<'_>,
        gates: &mut Activations,
        out: &mut Activations,
    ) -> Result<()> {
        let (rows, parts) = (glu.up.extent.rows, [(&glu.gate, gates), (&glu.up, out)]);
        // Streamed rows of the two matrices do not arrive together.
        if x.tokens() == 0 || parts.iter().any(|(dense, _)| !self.weights.is_resident(dense)) {
            let [(_, gates), (_, out)] = parts;
            self.project(x, [(&glu.gate, &mut *gates), (&glu.up, &mut *out)])?;
            self.update(out, gates, |kernels, ups, gates| kernels.gate(glu.activation, gates, ups));
            return Ok(());
        }
        let Self { kernels, weights, pool, scratch, .. } = self;
        let needed = [&glu.gate, &glu.up].map(encoding);
        scratch.encoded.fill(pool, *kernels, x, |kind| needed.contains(&kind));
        let [gate, up] = parts.map(|(dense, out)| Product {
            matrix: weights.resident_rows(dense),
            scale: weights.scale(dense.scale, 0),
            input: scratch.encoded.input(x, encoding(dense)),
            out: out.grid(x.tokens(), rows),
        });
        let gated = Gated { gate, up, activation: glu.activation };
        multiply(pool, *kernels, rows * x.tokens(), std::iter::once(gated));
        Ok(())
    }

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
        let needed = |kind| targets.iter().flatten().any(|(dense, _)| encoding(dense) == kind);
        scratch.encoded.fill(pool, *kernels, x, needed);
        let input = |dense: &Dense| scratch.encoded.input(x, encoding(dense));

        let resident = targets.each_mut().map(|target| {
            let (dense, out) = target.take_if(|(dense, _)| weights.is_resident(dense))?;
            let (matrix, scale) = (weights.resident_rows(dense), weights.scale(dense.scale, 0));
            Some(Product { matrix, scale, input: input(dense), out })
        });
        let rows: usize = resident.iter().flatten().map(|product| product.out.width()).sum();
        multiply(pool, *kernels, rows * x.tokens(), resident.into_iter().flatten());

        for (dense, out) in targets.into_iter().flatten() {
            multiply_streamed(pool, *kernels, weights, dense, input(dense), out)?;
        }
        Ok(())
    }
}

/// Multiplies by a matrix whose later rows come from the disk. Each chunk goes with its share of
/// the resident rows: were those done at once, the ring would fill up and the disk would idle.
fn multiply_streamed(
    pool: &mut Pool,
    kernels: Kernels,
    weights: &mut Weights,
    dense: &Dense,
    input: Input<'_>,
    mut out: Grid<'_>,
) -> Result<()> {
    let mut resident_out = out.take_columns(weights.resident_rows(dense).rows());
    let (scale, mut chunk) = (weights.scale(dense.scale, 0), 0);
    while out.width() > 0 {
        let [resident, streamed] = weights.streamed_rows(dense, chunk)?;
        let (left, done) = (resident_out.width(), resident.rows() - resident_out.width());
        let share = left.div_ceil(out.width().div_ceil(streamed.rows()));
        let share = share.next_multiple_of(Kernels::ROW_TILE).min(left);
        let outputs = (streamed.rows() + share) * out.tokens();
        let parts = [(streamed, &mut out), (resident.slice(done..done + share), &mut resident_out)];
        let products = parts.map(|(matrix, out)| Product {
            matrix,
            scale,
            input,
            out: out.take_columns(matrix.rows()),
        });
        multiply(pool, kernels, outputs, products.into_iter());
        chunk += 1;
    }
    Ok(())
}

fn encoding(dense: &Dense) -> Encoding {
    dense.extent.format.encoding()
}
