//! Running each chosen expert once on all of its tokens. A *row* is one token in one expert.
//!
//! Experts run in the order in which their weights arrive. Their outputs are kept apart and then
//! added in the router's order, so the disk's timing changes no bit.

use nibmul_kernels::{Grid, Input, Kernels};

use super::buffers::View;
use super::cores::{Cores, run_tokens};
use super::matmul::{Encoded, Gated, Product, Rows, claims};
use super::routing::Groups;
use crate::device::Pool;
use crate::error::Result;
use crate::program::{Moe, Program};
use crate::sys::{Arena, Buffer};
use crate::weights::{ExpertPart, Wave, Weights};

/// The experts' intermediate values.
pub(super) struct ExpertScratch {
    wave: Wave,
    /// These hold only a few experts at a time, so that they stay in the CPU's cache.
    gates: Buffer<f32>,
    ups: Buffer<f32>,
    /// Every row's quantized input to its down matrix, and for each expert, its first row there.
    hidden: Buffer<u32>,
    first_hidden: Vec<usize>,
    /// The same for the outputs.
    pub outputs: Buffer<f32>,
    first_output: Vec<usize>,
}

impl ExpertScratch {
    pub fn new(arena: &mut Arena, program: &Program, batch: usize) -> Self {
        let experts = program.largest_moe(|moe| moe.weights.count);
        let at_once = program.largest_moe(|moe| {
            batch.max((batch * moe.used).min(64)) * moe.weights.down.first.columns
        });
        let hidden_words = program.largest_moe(|moe| {
            let down = moe.weights.down.first;
            moe.used * down.format.encoding().words(down.columns)
        });
        let outputs = program.largest_moe(|moe| moe.used * moe.weights.down.first.rows);
        Self {
            wave: Wave::new(experts),
            gates: arena.take(at_once),
            ups: arena.take(at_once),
            hidden: arena.take(batch * hidden_words),
            first_hidden: vec![0; experts],
            outputs: arena.take(batch * outputs),
            first_output: vec![0; experts],
        }
    }

    /// The row of the outputs that one choice has.
    pub fn row_of(&self, groups: &Groups, choice: usize) -> usize {
        let (expert, place) = groups.choice(choice);
        self.first_output[expert] + place
    }
}

/// Computes products with one barrier. One thread first starts the queued reads.
fn read_and_multiply<R: Rows>(
    pool: &mut Pool,
    kernels: Kernels,
    weights: &Weights,
    outputs: usize,
    products: impl Iterator<Item = R> + Send,
) {
    let claims = claims(pool.threads(), outputs, products).map(Some);
    pool.for_each(std::iter::once(None).chain(claims), |claim| match claim {
        Some(claim) => claim.compute(kernels),
        None => weights.cache.start_reads(),
    });
}

impl Cores {
    /// Runs the requested experts on `x`, and leaves their outputs in the `scratch`.
    pub fn run_experts(
        &mut self,
        moe: &Moe,
        groups: &Groups,
        scratch: &mut ExpertScratch,
        encoded: &mut Encoded,
        x: View<'_>,
    ) -> Result<()> {
        let needed = [moe.weights.gate, moe.weights.up].map(|part| part.first.format.encoding());
        encoded.fill(&mut self.pool, self.kernels, x, |encoding| needed.contains(&encoding));
        let (mut hidden_rows, mut output_rows) = (0, 0);
        while self.weights.cache.next_wave(&mut scratch.wave)? {
            let mut started = 0;
            while started < scratch.wave.starting.len() {
                started += self.start_experts(
                    moe,
                    groups,
                    scratch,
                    (encoded, x),
                    started,
                    &mut hidden_rows,
                );
            }
            self.finish_experts(moe, groups, scratch, &mut output_rows);
        }
        Ok(())
    }

    /// Writes the sum of those outputs by their `weights`, or with `add`, adds it to `out`.
    pub fn combine_experts(
        &mut self,
        groups: &Groups,
        scratch: &ExpertScratch,
        weights: View<'_>,
        add: bool,
        out: &mut [f32],
    ) {
        let Some(width) = out.len().checked_div(weights.tokens()) else { return };
        let (kernels, used, run) = (self.kernels, weights.width, run_tokens(width));
        self.pool.for_each(out.chunks_mut(run * width).enumerate(), |(index, out)| {
            if !add {
                out.fill(0.0);
            }
            for (token, out) in (index * run..).zip(out.chunks_mut(width)) {
                for choice in token * used..(token + 1) * used {
                    let output = &scratch.outputs[scratch.row_of(groups, choice) * width..];
                    kernels.add_scaled(out, weights.values[choice], &output[..width]);
                }
            }
        });
    }

    /// Runs gate, up and the activation for as many of the wave's starting experts as fit, from
    /// number `first`. Returns how many that was.
    fn start_experts(
        &mut self,
        moe: &Moe,
        groups: &Groups,
        scratch: &mut ExpertScratch,
        (encoded, x): (&Encoded, View<'_>),
        first: usize,
        hidden_rows: &mut usize,
    ) -> usize {
        let Self { kernels, weights, pool } = self;
        let ExpertScratch { wave, gates, ups, hidden, first_hidden, .. } = scratch;
        let down = moe.weights.down.first;
        let (width, mut total, mut count) = (down.columns, 0, 0);
        for &expert in &wave.starting[first..] {
            let rows = groups.tokens_of(expert).len();
            if (total + rows) * width > gates.len() {
                break;
            }
            first_hidden[expert] = *hidden_rows + total;
            (total, count) = (total + rows, count + 1);
        }
        let (gates, ups) = (&mut gates[..total * width], &mut ups[..total * width]);

        let (mut gate_rows, mut up_rows) = (Grid::new(gates, width), Grid::new(ups, width));
        let products = wave.starting[first..][..count].iter().map(|&expert| {
            let tokens = groups.tokens_of(expert);
            let product = |part, out| {
                let matrix = weights.expert(&moe.weights, expert, part);
                let input = encoded.input(x, matrix.format().encoding()).pick(tokens);
                Product::of_expert(weights, moe.weights.part(part), (matrix, expert), input, out)
            };
            let gate = moe
                .weights
                .has_gate()
                .then(|| product(ExpertPart::Gate, gate_rows.take_tokens(tokens.len())));
            Gated {
                gate,
                up: product(ExpertPart::Up, up_rows.take_tokens(tokens.len())),
                activation: moe.activation,
            }
        });
        read_and_multiply(pool, *kernels, weights, total * width, products);

        let (encoding, run) = (down.format.encoding(), run_tokens(width));
        let stride = encoding.words(width);
        let hidden = hidden[*hidden_rows * stride..][..total * stride].chunks_mut(run * stride);
        pool.for_each(ups.chunks(run * width).zip(hidden), |(values, words)| {
            kernels.encode(encoding, values, words);
        });
        *hidden_rows += total;
        count
    }

    /// Runs the down projections of the wave's finishing experts.
    fn finish_experts(
        &mut self,
        moe: &Moe,
        groups: &Groups,
        scratch: &mut ExpertScratch,
        output_rows: &mut usize,
    ) {
        let ExpertScratch { wave, hidden, first_hidden, outputs, first_output, .. } = scratch;
        let (down, first) = (moe.weights.down.first, *output_rows);
        for &expert in &wave.finishing {
            first_output[expert] = *output_rows;
            *output_rows += groups.tokens_of(expert).len();
        }
        let outputs = &mut outputs[first * down.rows..*output_rows * down.rows];
        let (len, mut out) = (outputs.len(), Grid::new(outputs, down.rows));
        let (encoding, stride) =
            (down.format.encoding(), down.format.encoding().words(down.columns));
        let products = wave.finishing.iter().map(|&expert| {
            let rows = groups.tokens_of(expert).len();
            let words = &hidden[first_hidden[expert] * stride..][..rows * stride];
            let matrix = self.weights.expert(&moe.weights, expert, ExpertPart::Down);
            let (input, out) = (Input::new(encoding, down.columns, words), out.take_tokens(rows));
            Product::of_expert(&self.weights, &moe.weights.down, (matrix, expert), input, out)
        });
        read_and_multiply(&mut self.pool, self.kernels, &self.weights, len, products);
    }
}
