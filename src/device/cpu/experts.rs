//! Routing, and running each chosen expert once on all of its tokens.
//!
//! Experts run in the order in which their weights arrive. Their outputs are kept apart and then
//! added in the router's order, so the disk's timing changes no bit.

use nibmul_kernels::{Grid, Input, Kernels, sigmoid};

use super::cores::run_tokens;
use super::project::{Gated, Product, Rows, claims};
use super::{Activations, Cores, View};
use crate::device::{Demands, Gating, Mixture, Pool};
use crate::error::Result;
use crate::sys::{Arena, Buffer};
use crate::weights::{Wave, Weights};

/// Where one expert's tokens are.
#[derive(Clone, Copy, Default)]
struct Places {
    count: usize,
    /// The first of them in `picks`, `hidden` and `outputs`.
    pick: usize,
    hidden: usize,
    output: usize,
}

/// A batch's choices, and the experts' intermediate values. A *row* is one token in one expert.
pub(super) struct Routing {
    tokens: usize,
    /// By token, then rank: the expert, its weight, and the token's place among the expert's.
    chosen: Buffer<u32>,
    weights: Buffer<f32>,
    places: Buffer<u32>,
    /// The tokens of each expert in turn.
    picks: Buffer<u32>,
    rows: Vec<Places>,
    distinct: Vec<usize>,
    wave: Wave,
    /// One token's choice, and the distinct experts of all, in a guess at the next layer.
    guess: (Vec<u32>, Vec<f32>),
    guessed: Vec<usize>,
    /// For a few experts at a time, so that they stay in cache.
    gates: Buffer<f32>,
    ups: Buffer<f32>,
    /// Every row's encoded input to its down matrix, and its output.
    hidden: Buffer<u32>,
    outputs: Buffer<f32>,
}

impl Routing {
    pub fn new(arena: &mut Arena, demands: &Demands, batch: usize) -> Self {
        let rows = batch * demands.experts_used;
        let rows_at_once = batch.max(rows.min(64));
        Self {
            tokens: 0,
            chosen: arena.take(rows),
            weights: arena.take(rows),
            places: arena.take(rows),
            picks: arena.take(rows),
            rows: vec![Places::default(); demands.experts],
            distinct: Vec::with_capacity(demands.experts),
            wave: Wave::new(demands.experts),
            guess: (vec![0; demands.experts_used], vec![0.0; demands.experts_used]),
            guessed: Vec::with_capacity(demands.experts),
            gates: arena.take(rows_at_once * demands.expert_hidden),
            ups: arena.take(rows_at_once * demands.expert_hidden),
            hidden: arena.take(rows * demands.expert_hidden_words),
            outputs: arena.take(rows * demands.width),
        }
    }

    /// Sorts the first `len` choices by expert.
    fn group(&mut self, len: usize, used: usize) {
        self.rows.fill(Places::default());
        for (&expert, place) in self.chosen[..len].iter().zip(&mut self.places[..]) {
            *place = self.rows[expert as usize].count as u32;
            self.rows[expert as usize].count += 1;
        }
        self.distinct.clear();
        let mut next = 0;
        for (expert, rows) in self.rows.iter_mut().enumerate().filter(|(_, rows)| rows.count > 0) {
            self.distinct.push(expert);
            rows.pick = next;
            next += rows.count;
        }
        for (index, (&expert, &place)) in
            self.chosen[..len].iter().zip(&self.places[..]).enumerate()
        {
            self.picks[self.rows[expert as usize].pick + place as usize] = (index / used) as u32;
        }
    }
}

/// Writes the experts with the largest logits, best first and ties by index, and their weights.
fn choose(
    kernels: Kernels,
    gating: Gating,
    logits: &[f32],
    chosen: &mut [u32],
    weights: &mut [f32],
) {
    for (expert, &logit) in logits.iter().enumerate() {
        let filled = expert.min(chosen.len());
        let rank =
            filled - weights[..filled].iter().rev().take_while(|&&kept| logit > kept).count();
        if rank < chosen.len() {
            let moved = rank..filled.min(chosen.len() - 1);
            chosen.copy_within(moved.clone(), rank + 1);
            weights.copy_within(moved, rank + 1);
            (chosen[rank], weights[rank]) = (expert as u32, logit);
        }
    }
    match gating {
        // A softmax over all, divided by the sum of the chosen, is a softmax over the chosen.
        Gating::Softmax => kernels.softmax(weights),
        Gating::Sigmoid => {
            weights.iter_mut().for_each(|weight| *weight = sigmoid(*weight));
            let sum = weights.iter().sum::<f32>().max(1.0 / 16_384.0);
            weights.iter_mut().for_each(|weight| *weight /= sum);
        }
    }
    // A NaN loses every comparison, and would otherwise vanish here.
    if logits.iter().any(|logit| logit.is_nan()) {
        weights.fill(f32::NAN);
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
        None => weights.start_reads(),
    });
}

impl Cores {
    /// Chooses each token's experts from the router's logits, and asks for them.
    pub fn route(&mut self, mixture: &Mixture, logits: View<'_>) {
        let (routing, used) = (&mut self.scratch.routing, mixture.used);
        routing.tokens = logits.tokens();
        let choices = routing.chosen.chunks_mut(used).zip(routing.weights.chunks_mut(used));
        for (logits, (chosen, weights)) in logits.values.chunks(logits.width).zip(choices) {
            choose(self.kernels, mixture.gating, logits, chosen, weights);
        }
        let len = routing.tokens * used;
        routing.group(len, used);
        self.weights.request(&mixture.bank, &routing.distinct, &routing.chosen[..len], used);
    }

    /// Lets the cache read ahead the experts that these logits would choose.
    pub fn guess_route(&mut self, mixture: &Mixture, logits: View<'_>) {
        let Routing { guess, guessed, .. } = &mut self.scratch.routing;
        // The lower ranks are wrong too often to be worth their reads.
        let ranks = (5 * mixture.used).div_ceil(8);
        let (chosen, weights) = (&mut guess.0[..ranks], &mut guess.1[..ranks]);
        guessed.clear();
        for logits in logits.values.chunks(logits.width) {
            choose(self.kernels, mixture.gating, logits, chosen, weights);
            for &expert in &*chosen {
                if !guessed.contains(&(expert as usize)) {
                    guessed.push(expert as usize);
                }
            }
        }
        self.weights.guess(&mixture.bank, guessed);
    }

    /// Runs the experts that `route` chose on `x`. With `add`, their weighted sum is added to `out`.
    pub fn run_experts(
        &mut self,
        mixture: &Mixture,
        x: View<'_>,
        add: bool,
        out: &mut Activations,
    ) -> Result<()> {
        let [gate, up, _] = mixture.bank.first.map(|extent| extent.format.encoding());
        self.scratch
            .encoded
            .fill(&mut self.pool, self.kernels, x, |encoding| encoding == gate || encoding == up);
        let (mut hidden_rows, mut output_rows) = (0, 0);
        while self.weights.next_wave(&mut self.scratch.routing.wave)? {
            let mut started = 0;
            while started < self.scratch.routing.wave.starting.len() {
                started += self.start_experts(mixture, x, started, &mut hidden_rows);
            }
            self.finish_experts(mixture, &mut output_rows);
        }

        let (kernels, routing, width, run) =
            (self.kernels, &self.scratch.routing, x.width, run_tokens(x.width));
        self.pool.for_each(
            out.reshape(routing.tokens, width).chunks_mut(run * width).enumerate(),
            |(index, out)| {
                if !add {
                    out.fill(0.0);
                }
                for (token, out) in (index * run..).zip(out.chunks_mut(width)) {
                    for choice in token * mixture.used..(token + 1) * mixture.used {
                        let row = routing.rows[routing.chosen[choice] as usize].output
                            + routing.places[choice] as usize;
                        kernels.add_scaled(
                            out,
                            routing.weights[choice],
                            &routing.outputs[row * width..][..width],
                        );
                    }
                }
            },
        );
        Ok(())
    }

    /// Gate, up and activation for as many of the wave's starting experts as fit, from number
    /// `first`. Returns how many that was.
    fn start_experts(
        &mut self,
        mixture: &Mixture,
        x: View<'_>,
        first: usize,
        hidden_rows: &mut usize,
    ) -> usize {
        let Self { kernels, weights, pool, scratch, .. } = self;
        let Routing { wave, rows, picks, gates, ups, hidden, .. } = &mut scratch.routing;
        let down = mixture.bank.first[2];
        let (width, mut total, mut count) = (down.columns, 0, 0);
        for &expert in &wave.starting[first..] {
            if (total + rows[expert].count) * width > gates.len() {
                break;
            }
            rows[expert].hidden = *hidden_rows + total;
            (total, count) = (total + rows[expert].count, count + 1);
        }
        let (gates, ups) = (&mut gates[..total * width], &mut ups[..total * width]);

        let mut outs = [Grid::new(gates, width), Grid::new(ups, width)];
        let products = wave.starting[first..][..count].iter().map(|&expert| {
            let Places { pick, count, .. } = rows[expert];
            let [gate, up] = [0, 1].map(|part| {
                let matrix = weights.expert(&mixture.bank, expert, part);
                let input = scratch.encoded.input(x, matrix.format().encoding());
                let input = input.pick(&picks[pick..][..count]);
                let scale = weights.scale(mixture.bank.scales[part], expert);
                Product { matrix, scale, input, out: outs[part].take_tokens(count) }
            });
            Gated { gate, up, activation: mixture.activation }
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

    /// The down projections of the wave's finishing experts.
    fn finish_experts(&mut self, mixture: &Mixture, output_rows: &mut usize) {
        let Routing { wave, rows, hidden, outputs, .. } = &mut self.scratch.routing;
        let (down, first) = (mixture.bank.first[2], *output_rows);
        for &expert in &wave.finishing {
            rows[expert].output = *output_rows;
            *output_rows += rows[expert].count;
        }
        let outputs = &mut outputs[first * down.rows..*output_rows * down.rows];
        let (len, mut out) = (outputs.len(), Grid::new(outputs, down.rows));
        let stride = down.format.encoding().words(down.columns);
        let products = wave.finishing.iter().map(|&expert| {
            let words = &hidden[rows[expert].hidden * stride..][..rows[expert].count * stride];
            Product {
                matrix: self.weights.expert(&mixture.bank, expert, 2),
                scale: self.weights.scale(mixture.bank.scales[2], expert),
                input: Input::new(down.format.encoding(), down.columns, words),
                out: out.take_tokens(rows[expert].count),
            }
        });
        read_and_multiply(&mut self.pool, self.kernels, &self.weights, len, products);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_expert() {
        let (mut chosen, mut weights) = ([0; 3], [0.0; 3]);
        choose(
            Kernels::best(),
            Gating::Softmax,
            &[1.0, 5.0, 2.0, 5.0, 2.0, 0.0],
            &mut chosen,
            &mut weights,
        );
        assert_eq!(chosen, [1, 3, 2]);
        assert!(
            (weights[2] - 1.0 / (1.0 + 2.0 * 3f32.exp())).abs() < 1e-7 && weights[0] == weights[1]
        );
    }
}
