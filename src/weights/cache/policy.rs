//! Which expert to evict: the one whose next use is expected to be furthest away.
//!
//! That is Belady's rule, with a forecast in place of the future. A token visits the layers in a
//! cycle, so the forecast counts both the layers until an expert's turn and the whole tokens that
//! will probably pass it over.

use super::Expert;

/// Each expert's share of recent tokens is averaged at these rates, and the averages are mixed
/// with these weights. The first is simply the last token. Tuned on Granite's routing; see
/// `notes/memory.md`.
const RATES: [f32; 3] = [1.0, 1.0 / 32.0, 1.0 / 256.0];
const WEIGHTS: [f32; 3] = [0.1, 0.48, 0.42];

pub struct Policy {
    layers: usize,
    experts: usize,
    /// By layer, then expert.
    shares: Vec<[f32; RATES.len()]>,
    current_layer: usize,
}

impl Policy {
    pub fn new(layers: usize, experts: usize) -> Self {
        let shares = vec![[1.0 / experts as f32; _]; layers * experts];
        Self { layers, experts, shares, current_layer: 0 }
    }

    /// Records one token's choice in one layer.
    pub fn observe(&mut self, layer: usize, chosen: &[u32]) {
        // Keeps an unused expert's shares from decaying into slow denormal numbers.
        const FLOOR: f32 = 1e-9;
        self.current_layer = layer;
        let shares = &mut self.shares[layer * self.experts..][..self.experts];
        for shares in shares.iter_mut() {
            *shares = std::array::from_fn(|i| shares[i] * (1.0 - RATES[i]) + FLOOR);
        }
        for &expert in chosen {
            let shares = &mut shares[expert as usize];
            *shares = std::array::from_fn(|i| shares[i] + RATES[i]);
        }
    }

    /// The expected time until this expert is next used, in tokens.
    pub fn expected_wait(&self, Expert { layer, index }: Expert) -> f32 {
        let shares = self.shares[layer * self.experts + index];
        let chance: f32 = shares.iter().zip(WEIGHTS).map(|(share, weight)| share * weight).sum();
        let turn = if layer > self.current_layer { layer } else { layer + self.layers };
        (turn - self.current_layer) as f32 / self.layers as f32 + 1.0 / chance - 1.0
    }

    /// The chance that a token chooses this expert, over the many tokens that repay an upload.
    pub fn lasting_chance(&self, Expert { layer, index }: Expert) -> f32 {
        let [_, recent, old] = self.shares[layer * self.experts + index];
        (recent + old) / 2.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rare_experts_and_distant_layers_wait_longest() {
        let mut policy = Policy::new(3, 4);
        for token in 0..2000 {
            (0..3).for_each(|layer| policy.observe(layer, &[0, 1 + u32::from(token % 4 == 0)]));
        }
        let waits = [0, 1, 2, 3].map(|index| policy.expected_wait(Expert { layer: 0, index }));
        assert!(waits.is_sorted_by(|a, b| a < b), "{waits:?}");
        // The last layer has just run, and expert 0 is always chosen.
        for (layer, turn) in [(0, 1.0 / 3.0), (1, 2.0 / 3.0), (2, 1.0)] {
            assert!((policy.expected_wait(Expert { layer, index: 0 }) - turn).abs() < 0.01);
        }
    }
}
