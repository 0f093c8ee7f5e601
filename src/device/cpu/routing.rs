//! Top-k routing, and sorting a batch's choices by expert. A *choice* is one token's use of one expert.

use nibmul_kernels::{Kernels, sigmoid};

use super::buffers::{View, keep_outputs};
use crate::device::Batch;
use crate::program::{Gating, Moe, Program};
use crate::sys::{Arena, Buffer};
use crate::weights::Weights;

/// Writes the `used` experts of each token, and their weights.
pub(super) fn route(
    kernels: Kernels,
    gating: Gating,
    logits: View<'_>,
    used: usize,
    ids: &mut [u32],
    weights: &mut [f32],
) {
    let choices = ids.chunks_mut(used).zip(weights.chunks_mut(used));
    for (logits, (ids, weights)) in logits.values.chunks(logits.width).zip(choices) {
        top_k(kernels, gating, logits, ids, weights);
    }
}

/// Writes the experts with the largest logits, best first and ties by index, and their weights.
fn top_k(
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

/// The choices of the layer whose experts were last requested, sorted so that each expert can run
/// once on all of its tokens.
pub(super) struct Groups {
    /// For each choice, its expert, and its place among that expert's choices.
    ids: Buffer<u32>,
    places: Buffer<u32>,
    /// The tokens of each expert in turn, and for each expert, where its own start and how many they are.
    tokens: Buffer<u32>,
    spans: Vec<(usize, usize)>,
    /// The experts to ask for.
    distinct: Vec<usize>,
    /// One token's experts and weights, while the next layer's are forecast.
    forecast: (Vec<u32>, Vec<f32>),
}

impl Groups {
    pub fn new(arena: &mut Arena, program: &Program, batch: usize) -> Self {
        let used = program.largest_moe(|moe| moe.used);
        let experts = program.largest_moe(|moe| moe.weights.count);
        Self {
            ids: arena.take(batch * used),
            places: arena.take(batch * used),
            tokens: arena.take(batch * used),
            spans: vec![(0, 0); experts],
            distinct: Vec::with_capacity(experts),
            forecast: (vec![0; used], vec![0.0; used]),
        }
    }

    /// The tokens that chose `expert`, in ascending order.
    pub fn tokens_of(&self, expert: usize) -> &[u32] {
        let (start, count) = self.spans[expert];
        &self.tokens[start..][..count]
    }

    /// The expert of choice number `index`, and the place of its token among that expert's.
    pub fn choice(&self, index: usize) -> (usize, usize) {
        (self.ids[index] as usize, self.places[index] as usize)
    }

    /// Sorts the choices in `ids`, or only those of the `outputs_of` a batch, and asks for their experts.
    pub fn request(
        &mut self,
        weights: &mut Weights,
        moe: &Moe,
        ids: &[u32],
        outputs_of: Option<Batch<'_>>,
    ) {
        let kept = &mut self.ids[..ids.len()];
        kept.copy_from_slice(ids);
        let ids = match outputs_of {
            Some(batch) => keep_outputs(kept, moe.used, batch),
            None => kept,
        };

        self.spans.fill((0, 0));
        for (&expert, place) in ids.iter().zip(&mut self.places[..]) {
            let (_, count) = &mut self.spans[expert as usize];
            *place = *count as u32;
            *count += 1;
        }
        self.distinct.clear();
        let mut next = 0;
        for (expert, (start, count)) in self.spans.iter_mut().enumerate() {
            self.distinct.extend((*count > 0).then_some(expert));
            *start = next;
            next += *count;
        }
        for (index, (&expert, &place)) in ids.iter().zip(&self.places[..]).enumerate() {
            let (start, _) = self.spans[expert as usize];
            self.tokens[start + place as usize] = (index / moe.used) as u32;
        }
        weights.request(&moe.weights, &self.distinct, ids, moe.used);
    }

    /// Lets the cache read ahead the experts that these logits would choose.
    pub fn prefetch(
        &mut self,
        kernels: Kernels,
        weights: &mut Weights,
        moe: &Moe,
        gating: Gating,
        logits: View<'_>,
    ) {
        // The lower ranks are wrong too often to be worth their reads.
        let ranks = (5 * moe.used).div_ceil(8);
        let (ids, id_weights) = (&mut self.forecast.0[..ranks], &mut self.forecast.1[..ranks]);
        self.distinct.clear();
        for logits in logits.values.chunks(logits.width) {
            top_k(kernels, gating, logits, ids, id_weights);
            for &expert in &*ids {
                if !self.distinct.contains(&(expert as usize)) {
                    self.distinct.push(expert as usize);
                }
            }
        }
        weights.prefetch(&moe.weights, &self.distinct);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_expert() {
        let (mut chosen, mut weights) = ([0; 3], [0.0; 3]);
        top_k(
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
