//! Top-k routing, and sorting a batch's choices by expert. A *choice* is one token's use of one expert.

use nibmul_kernels::{Activation, Kernels, sigmoid};

use super::buffers::{View, keep_outputs};
use super::cores::softplus;
use crate::device::Batch;
use crate::program::{Balance, Gating, Moe, Op, Program, Router};
use crate::sys::{Arena, Buffer};
use crate::weights::Weights;

/// The room to rank one token's experts in.
pub(super) struct TopK {
    logits: Vec<f32>,
    scores: Vec<f32>,
    group_scores: Vec<f32>,
}

impl TopK {
    pub fn new(program: &Program) -> Self {
        let width = |op: &Op| if let Op::Route(route) = op { route.logits.width } else { 0 };
        let room = || Vec::with_capacity(program.ops().iter().map(width).max().unwrap_or(0));
        Self { logits: room(), scores: room(), group_scores: room() }
    }

    /// Writes one token's experts, best first and ties by index, and their weights.
    pub fn route(
        &mut self,
        (kernels, vectors): (Kernels, &Weights),
        router: &Router,
        (logits, counts): (&[f32], Option<&[f32]>),
        chosen: &mut [u32],
        weights: &mut [f32],
    ) {
        self.logits.clear();
        self.logits.extend(logits.iter().map(|logit| logit * router.logit_scale));
        let scores = match (counts, router.balance) {
            (Some(counts), _) => counts,
            (None, Some(balance)) => {
                self.balance(kernels, router.gating, &balance, vectors.vector(balance.bias))
            }
            (None, None) => &self.logits,
        };
        let is_damaged = scores.iter().any(|score| score.is_nan());
        select_largest(scores, chosen, weights);
        for (weight, &expert) in weights.iter_mut().zip(&*chosen) {
            *weight = self.logits[expert as usize];
        }
        let count = |rank: usize| counts.map_or(1.0, |counts| counts[chosen[rank] as usize]);
        normalize(kernels, router.gating, count, weights);
        // A NaN loses every comparison, and would otherwise vanish here.
        let factor = if is_damaged { f32::NAN } else { router.weight_sum };
        weights.iter_mut().for_each(|weight| *weight *= factor);
    }

    /// The experts' scores, which are minus infinity in the groups that lost.
    fn balance(
        &mut self,
        kernels: Kernels,
        gating: Gating,
        balance: &Balance,
        bias: &[f32],
    ) -> &[f32] {
        let Self { logits, scores, group_scores } = self;
        scores.clear();
        if gating == Gating::SqrtSoftplus {
            scores.extend(logits.iter().map(|&logit| softplus(logit).sqrt()));
        } else {
            scores.resize(logits.len(), 1.0);
            kernels.gate(Activation::Sigmoid, logits, scores);
        }
        kernels.add_scaled(scores, 1.0, bias);
        if balance.groups > 1 {
            let len = scores.len() / balance.groups;
            group_scores.clear();
            group_scores.extend(scores.chunks(len).map(|group| {
                let mut best = [0.0; 2];
                select_largest(group, &mut [0; 2], &mut best);
                best[0] + best[1]
            }));
            for (group, scores) in scores.chunks_mut(len).enumerate() {
                let beats = |&(other, &score): &(usize, &f32)| {
                    score > group_scores[group] || (score == group_scores[group] && other < group)
                };
                if group_scores.iter().enumerate().filter(beats).count() >= balance.groups_used {
                    // Adding, unlike filling, keeps a NaN.
                    scores.iter_mut().for_each(|score| *score += f32::NEG_INFINITY);
                }
            }
        }
        scores
    }
}

/// Writes the indices of the largest `scores`, best first and ties by index, and those scores.
fn select_largest(scores: &[f32], indices: &mut [u32], largest: &mut [f32]) {
    for (index, &score) in scores.iter().enumerate() {
        let filled = index.min(indices.len());
        let rank =
            filled - largest[..filled].iter().rev().take_while(|&&kept| score > kept).count();
        if rank < indices.len() {
            let moved = rank..filled.min(indices.len() - 1);
            indices.copy_within(moved.clone(), rank + 1);
            largest.copy_within(moved, rank + 1);
            (indices[rank], largest[rank]) = (index as u32, score);
        }
    }
}

/// Turns the chosen experts' logits into weights that sum to 1. Each rank may `count` several times,
/// but not under a softmax.
fn normalize(kernels: Kernels, gating: Gating, count: impl Fn(usize) -> f32, weights: &mut [f32]) {
    let weigh = match gating {
        // A softmax over all, divided by the sum of the chosen, is a softmax over the chosen.
        Gating::Softmax => return kernels.softmax(weights),
        Gating::Sigmoid => sigmoid,
        Gating::SqrtSoftplus => |logit| softplus(logit).sqrt(),
    };
    weights
        .iter_mut()
        .enumerate()
        .for_each(|(rank, weight)| *weight = count(rank) * weigh(*weight));
    let sum = weights.iter().sum::<f32>().max(1.0 / 16_384.0);
    weights.iter_mut().for_each(|weight| *weight /= sum);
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
        (top_k, router): (&mut TopK, &Router),
        logits: View<'_>,
    ) {
        // The lower ranks are wrong too often to be worth their reads.
        let ranks = (5 * moe.used).div_ceil(8);
        let (ids, id_weights) = (&mut self.forecast.0[..ranks], &mut self.forecast.1[..ranks]);
        self.distinct.clear();
        for logits in logits.values.chunks(logits.width) {
            top_k.route((kernels, weights), router, (logits, None), ids, id_weights);
            for &expert in &*ids {
                if !self.distinct.contains(&(expert as usize)) {
                    self.distinct.push(expert as usize);
                }
            }
        }
        weights.cache.prefetch(moe.weights.layer, &self.distinct);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_expert() {
        let (mut chosen, mut weights) = ([0; 3], [0.0; 3]);
        select_largest(&[1.0, 5.0, 2.0, 5.0, 2.0, 0.0], &mut chosen, &mut weights);
        normalize(Kernels::best(), Gating::Softmax, |_| 1.0, &mut weights);
        assert_eq!(chosen, [1, 3, 2]);
        assert!(
            (weights[2] - 1.0 / (1.0 + 2.0 * 3f32.exp())).abs() < 1e-7 && weights[0] == weights[1]
        );
    }
}
