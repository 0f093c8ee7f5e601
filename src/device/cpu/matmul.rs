//! Matrix products (GEMV for one token, GEMM for a batch), shared between threads by rows.

use nibmul_kernels::{Activation, Encoding, Grid, Input, Kernels, Matrix};

use super::buffers::View;
use super::cores::{self, Cores, run_tokens};
use crate::device::pool::{Pool, rows_of_node};
use crate::error::Result;
use crate::sys::{Arena, Buffer};
use crate::weights::{Dense, ExpertMatrices, Weights};

/// The most matrices that one input is multiplied by at once.
pub(super) const MOST_MATRICES: usize = 4;

/// One batch of activations, quantized in each way that matrices take them.
pub(super) struct Encoded {
    words: [(Encoding, Buffer<u32>); 2],
    /// For a stack of matrices, the index of each token's first group among all tokens' groups.
    first_groups: Buffer<u32>,
}

impl Encoded {
    pub fn new(arena: &mut Arena, batch: usize, columns: usize) -> Self {
        let encodings = [Encoding::Q8x32, Encoding::Q8x256];
        let words =
            encodings.map(|encoding| (encoding, arena.take(batch * encoding.words(columns))));
        Self { words, first_groups: arena.take(batch) }
    }

    /// Encodes `x` once in each way that is `needed`.
    pub fn fill(
        &mut self,
        pool: &mut Pool,
        kernels: Kernels,
        x: View<'_>,
        needed: impl Fn(Encoding) -> bool,
    ) {
        for (encoding, words) in self.words.iter_mut().filter(|(encoding, _)| needed(*encoding)) {
            let run = run_tokens(x.width) * x.width;
            let words = words[..encoding.words(x.values.len())].chunks_mut(encoding.words(run));
            pool.for_each(x.values.chunks(run).zip(words), |(values, words)| {
                kernels.encode(*encoding, values, words);
            });
        }
    }

    /// `x` in an encoding that `fill` was asked for.
    pub fn input<'a>(&'a self, x: View<'a>, encoding: Encoding) -> Input<'a> {
        Input::new(encoding, x.width, self.words_of(x, encoding))
    }

    fn words_of<'a>(&'a self, x: View<'a>, encoding: Encoding) -> &'a [u32] {
        match self.words.iter().find(|(quantized, _)| *quantized == encoding) {
            Some((_, words)) => &words[..encoding.words(x.values.len())],
            None => bytemuck::cast_slice(x.values),
        }
    }

    /// What one `group` of the rows of a matrix is multiplied by. Usually that is all of `x`.
    fn group_input<'a>(&'a self, x: View<'a>, dense: &Dense, group: usize) -> Input<'a> {
        let (encoding, columns) = (encoding(dense), dense.extent.columns);
        let words = &self.words_of(x, encoding)[group * encoding.words(columns)..];
        let input = Input::new(encoding, columns, words);
        if columns == x.width { input } else { input.pick(&self.first_groups[..x.tokens()]) }
    }
}

pub(super) struct Product<'a> {
    matrix: Matrix<'a>,
    /// Multiplies every output.
    scale: f32,
    /// After that, one number is added for each row.
    bias: Option<&'a [f32]>,
    limits: Option<[f32; 2]>,
    input: Input<'a>,
    out: Grid<'a>,
}

impl<'a> Product<'a> {
    /// The product with the rows of `dense` that `matrix` holds, from `first_row` on.
    fn of_dense(
        weights: &'a Weights,
        dense: &Dense,
        (matrix, first_row): (Matrix<'a>, usize),
        input: Input<'a>,
        out: Grid<'a>,
    ) -> Self {
        let bias = dense.bias.map(|bias| &weights.vector(bias)[first_row..][..matrix.rows()]);
        Self {
            matrix,
            scale: weights.scale(dense.scale, 0),
            bias,
            limits: dense.limits,
            input,
            out,
        }
    }

    /// The same, cut where the rows of one group of a stack end.
    fn of_groups(
        weights: &'a Weights,
        dense: &'a Dense,
        (matrix, first_row): (Matrix<'a>, usize),
        (encoded, x): (&'a Encoded, View<'a>),
        mut out: Grid<'a>,
    ) -> impl Iterator<Item = Self> + Send {
        let group_rows = dense.extent.rows / (x.width / dense.extent.columns);
        std::iter::from_fn(move || {
            let done = matrix.rows() - out.width();
            let (row, left) = (first_row + done, Some(out.width()).filter(|&left| left > 0)?);
            let rows = left.min(group_rows - row % group_rows);
            let (part, input) =
                (matrix.slice(done..done + rows), encoded.group_input(x, dense, row / group_rows));
            Some(Self::of_dense(weights, dense, (part, row), input, out.take_columns(rows)))
        })
    }

    /// The product with one of a layer's `experts`, whose weights are in `matrix`.
    pub fn of_expert(
        weights: &'a Weights,
        experts: &ExpertMatrices,
        (matrix, expert): (Matrix<'a>, usize),
        input: Input<'a>,
        out: Grid<'a>,
    ) -> Self {
        let rows = matrix.rows();
        let bias = experts.biases.map(|biases| &weights.vector(biases)[expert * rows..][..rows]);
        Self {
            matrix,
            scale: weights.scale(experts.scales, expert),
            bias,
            limits: experts.limits,
            input,
            out,
        }
    }

    /// Fills the outputs, and returns them.
    fn evaluate(self, kernels: Kernels) -> Grid<'a> {
        let Self { matrix, scale, bias, limits, input, mut out } = self;
        kernels.matmul(matrix, input, out.reborrow());
        if scale != 1.0 {
            (0..out.tokens()).for_each(|token| cores::scale(out.token(token), scale));
        }
        if let Some(bias) = bias {
            (0..out.tokens()).for_each(|token| kernels.add_scaled(out.token(token), 1.0, bias));
        }
        if let Some([lowest, highest]) = limits {
            for token in 0..out.tokens() {
                out.token(token).iter_mut().for_each(|value| *value = value.clamp(lowest, highest));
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
        let bias = self.bias.as_mut().and_then(|bias| bias.split_off(..rows));
        Self {
            matrix,
            scale: self.scale,
            bias,
            limits: self.limits,
            input: self.input,
            out: self.out.take_columns(rows),
        }
    }

    fn compute(self, kernels: Kernels) {
        self.evaluate(kernels);
    }
}

/// `up *= activation(gate)`, while both products are still in the cache of the core that made them.
pub(super) struct Gated<'a> {
    /// Without this, `up` becomes the square of its ReLU.
    pub gate: Option<Product<'a>>,
    pub up: Product<'a>,
    pub activation: Activation,
}

impl Rows for Gated<'_> {
    fn shape(&self) -> (usize, usize) {
        self.up.shape()
    }

    fn depth(&self) -> usize {
        self.up.depth() + self.gate.as_ref().map_or(0, Product::depth)
    }

    fn take(&mut self, rows: usize) -> Self {
        let gate = self.gate.as_mut().map(|gate| gate.take(rows));
        Self { gate, up: self.up.take(rows), activation: self.activation }
    }

    fn compute(self, kernels: Kernels) {
        let (mut gates, mut ups) =
            (self.gate.map(|gate| gate.evaluate(kernels)), self.up.evaluate(kernels));
        for token in 0..ups.tokens() {
            let ups = ups.token(token);
            match &mut gates {
                Some(gates) => kernels.gate(self.activation, gates.token(token), ups),
                None => {
                    ups.iter_mut().for_each(|up| *up = if *up <= 0.0 { 0.0 } else { *up * *up })
                }
            }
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

/// The same for whole matrices. The threads of each NUMA node start with the rows that are there.
fn multiply_whole<R: Rows, const N: usize>(
    pool: &mut Pool,
    kernels: Kernels,
    mut products: [Option<R>; N],
) {
    let (threads, nodes) = (pool.threads(), pool.nodes().len().max(1));
    let mut products =
        products.each_mut().map(|it| it.as_mut().map(|product| (product.shape().1, product)));
    let claims_of = |node| {
        let take = |(rows, product): &mut (usize, &mut R)| {
            product.take(rows_of_node(*rows, node, nodes).len())
        };
        let parts = products.each_mut().map(|product| product.as_mut().map(take));
        let outputs = parts.iter().flatten().map(|part| part.shape().0 * part.shape().1).sum();
        claims(threads.div_ceil(nodes), outputs, parts.into_iter().flatten())
    };
    pool.for_each_by_node(claims_of, |claim| claim.compute(kernels));
}

impl Cores {
    /// Leaves `activation(gate x) * up x` in the buffer beside the up matrix.
    pub fn glu(
        &mut self,
        encoded: &mut Encoded,
        x: View<'_>,
        [(gate, gates), (up, out)]: [(&Dense, &mut [f32]); 2],
        activation: Activation,
    ) -> Result<()> {
        let rows = up.extent.rows;
        // Streamed rows of the two matrices do not arrive together.
        if x.tokens() == 0 || !self.weights.is_resident(gate) || !self.weights.is_resident(up) {
            self.linears(encoded, x, [(gate, &mut *gates), (up, &mut *out)])?;
            self.gate(activation, View { values: gates, width: rows }, out);
            return Ok(());
        }
        let Self { kernels, weights, pool } = self;
        let needed = [gate, up].map(encoding);
        encoded.fill(pool, *kernels, x, |kind| needed.contains(&kind));
        let [gate, up] = [(gate, gates), (up, out)].map(|(dense, out)| {
            let (matrix, input) = (weights.resident_rows(dense), encoded.input(x, encoding(dense)));
            Product::of_dense(weights, dense, (matrix, 0), input, Grid::new(out, rows))
        });
        multiply_whole(pool, *kernels, [Some(Gated { gate: Some(gate), up, activation })]);
        Ok(())
    }

    /// Multiplies `x` by each of up to [`MOST_MATRICES`], into the buffer beside it. They must have
    /// the same number of columns.
    pub fn linears<'a>(
        &mut self,
        encoded: &mut Encoded,
        x: View<'_>,
        targets: impl IntoIterator<Item = (&'a Dense, &'a mut [f32])>,
    ) -> Result<()> {
        if x.tokens() == 0 {
            return Ok(());
        }
        let Self { kernels, weights, pool } = self;
        let mut grids =
            targets.into_iter().map(|(dense, out)| (dense, Grid::new(out, dense.extent.rows)));
        let mut targets: [_; MOST_MATRICES] = std::array::from_fn(|_| grids.next());
        let needed = |kind| targets.iter().flatten().any(|(dense, _)| encoding(dense) == kind);
        encoded.fill(pool, *kernels, x, needed);
        let groups = targets[0].as_ref().map_or(1, |(dense, _)| x.width / dense.extent.columns);
        let firsts = encoded.first_groups[..x.tokens()].iter_mut().zip((0..).step_by(groups));
        firsts.for_each(|(first, index)| *first = index);
        let input = (&*encoded, x);

        let resident = targets
            .each_mut()
            .map(|target| target.take_if(|(dense, _)| weights.is_resident(dense)));
        let rows: usize = resident.iter().flatten().map(|(_, out)| out.width()).sum();
        let by_group = |(dense, out)| {
            Product::of_groups(weights, dense, (weights.resident_rows(dense), 0), input, out)
        };
        if groups == 1 {
            multiply_whole(pool, *kernels, resident.map(|target| by_group(target?).next()));
        } else {
            multiply(
                pool,
                *kernels,
                rows * x.tokens(),
                resident.into_iter().flatten().flat_map(by_group),
            );
        }

        for (dense, out) in targets.into_iter().flatten() {
            multiply_streamed(pool, *kernels, weights, dense, input, out)?;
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
    input: (&Encoded, View<'_>),
    mut out: Grid<'_>,
) -> Result<()> {
    let mut resident_out = out.take_columns(weights.resident_rows(dense).rows());
    let mut chunk = 0;
    while out.width() > 0 {
        weights.wait_for_chunk(dense, chunk)?;
        let (resident, streamed) = (weights.resident_rows(dense), weights.streamed_rows());
        let (left, done) = (resident_out.width(), resident.rows() - resident_out.width());
        let share = left.div_ceil(out.width().div_ceil(streamed.rows()));
        let share = share.next_multiple_of(Kernels::ROW_TILE).min(left);
        let outputs = (streamed.rows() + share) * out.tokens();
        let parts = [
            (streamed, dense.extent.rows - out.width(), &mut out),
            (resident.slice(done..done + share), done, &mut resident_out),
        ];
        let products = parts.map(|(matrix, first_row, out)| {
            let out = out.take_columns(matrix.rows());
            Product::of_groups(weights, dense, (matrix, first_row), input, out)
        });
        multiply(pool, kernels, outputs, products.into_iter().flatten());
        chunk += 1;
    }
    Ok(())
}

fn encoding(dense: &Dense) -> Encoding {
    dense.extent.format.encoding()
}
