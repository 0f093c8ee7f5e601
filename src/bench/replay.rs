//! Replaying real routing through cache policies, against Belady's optimum, and through rules for
//! what a GPU's tier uploads.

use crate::error::Result;
use crate::generate::Engine;
use crate::program::Moe;
use crate::weights::cache::{Expert, Policy, Tier, UPLOAD_MARGIN};

/// The experts that each layer chose for each token of a text.
pub struct Trace {
    /// By layer, then token, then rank.
    choices: Vec<Vec<u32>>,
    used: usize,
    experts: usize,
    /// Of one expert in each layer.
    bytes: Vec<u64>,
}

impl Trace {
    /// A batch routes exactly as single steps would. Each context's worth starts afresh.
    pub fn record(engine: &mut Engine, moes: &[Moe], tokens: &[u32]) -> Result<Option<Self>> {
        let (Some(first), Some(trace)) = (moes.first(), engine.device.trace()) else {
            return Ok(None);
        };
        *trace = vec![Vec::new(); moes.len()];
        // The last layer routes only the tokens whose logits are asked for.
        for sequence in tokens.chunks(engine.plan.workload.context) {
            engine.score(sequence, 0, |_| Ok(()))?;
        }
        let (used, experts) = (first.used, first.weights.count);
        let uniform = moes.iter().all(|moe| (moe.used, moe.weights.count) == (used, experts));
        let choices = engine.device.trace().map(std::mem::take).unwrap_or_default();
        let bytes = moes.iter().map(|moe| moe.weights.expert_bytes() as u64).collect();
        Ok(uniform.then_some(Self { choices, used, experts, bytes }))
    }

    fn tokens(&self) -> usize {
        self.choices[0].len() / self.used
    }

    /// The layer that runs at a step, and its choice.
    fn step(&self, step: usize) -> (usize, &[u32]) {
        let (token, layer) = (step / self.choices.len(), step % self.choices.len());
        (layer, &self.choices[layer][token * self.used..][..self.used])
    }

    /// The bytes that a token reads on average, from a cold start, with `share` of the experts cached.
    pub fn bytes_per_token(&self, rule: Rule, share: f64) -> f64 {
        let (layers, steps) = (self.choices.len(), self.tokens() * self.choices.len());
        let pools = if rule == Rule::PerLayerLru { layers } else { 1 };
        let capacity = (share * (layers * self.experts) as f64) as usize / pools;
        // The steps at which each expert is still to be used, the next one last.
        let mut future = vec![Vec::new(); layers * self.experts];
        for step in (0..steps).rev() {
            let (layer, chosen) = self.step(step);
            chosen
                .iter()
                .for_each(|&expert| future[layer * self.experts + expert as usize].push(step));
        }
        let (mut last_use, mut frequency) = (vec![0; future.len()], vec![0.0; future.len()]);
        let (mut policy, mut cached, mut read) =
            (Policy::new(layers, self.experts), vec![Vec::new(); pools], 0);
        for step in 0..steps {
            let (layer, chosen) = self.step(step);
            let wanted: Vec<_> =
                chosen.iter().map(|&expert| layer * self.experts + expert as usize).collect();
            policy.observe(layer, chosen);
            frequency[layer * self.experts..][..self.experts]
                .iter_mut()
                .for_each(|count| *count *= 0.97);
            for &key in &wanted {
                future[key].pop();
                (last_use[key], frequency[key]) = (step, frequency[key] + 1.0);
            }
            // The larger, the sooner an expert goes.
            let expendable = |key: usize| match rule {
                Rule::Lru | Rule::PerLayerLru => -(last_use[key] as f64),
                Rule::DecayedFrequency => -frequency[key],
                Rule::ExpectedWait => policy
                    .expected_wait(Expert { layer: key / self.experts, index: key % self.experts })
                    .into(),
                Rule::Belady => future[key].last().map_or(f64::INFINITY, |&step| step as f64),
            };
            let pool = &mut cached[layer % pools];
            for &key in &wanted {
                if pool.contains(&key) {
                    continue;
                }
                read += self.bytes[layer];
                let idle = (0..pool.len()).filter(|&slot| !wanted.contains(&pool[slot]));
                if pool.len() < capacity {
                    pool.push(key);
                } else if let Some((slot, _)) = idle
                    .map(|slot| (slot, expendable(pool[slot])))
                    .max_by(|a, b| a.1.total_cmp(&b.1))
                {
                    pool[slot] = key;
                }
            }
        }
        read as f64 / self.tokens() as f64
    }

    /// The seconds that a token's misses and uploads take, from a cold start, with `share` of the
    /// experts on the GPU and the rest in RAM. Hits are taken to be free, and nothing to overlap.
    pub fn seconds_per_token(&self, rule: UploadRule, share: f64, speeds: Speeds) -> f64 {
        let (layers, steps) = (self.choices.len(), self.tokens() * self.choices.len());
        let (mut policy, mut tier) =
            (Policy::new(layers, self.experts), Tier::new((0..layers).map(|_| (0, self.experts))));
        tier.add_slots(0, (share * (layers * self.experts) as f64) as usize);
        let (mut misses, mut seconds) = (0, 0.0);
        for (layer, chosen) in (0..steps).map(|step| self.step(step)) {
            policy.observe(layer, chosen);
            let experts = chosen.iter().map(|&index| Expert { layer, index: index as usize });
            for expert in Vec::from_iter(experts.filter(|&expert| tier.slot_of(expert).is_none())) {
                misses += 1;
                let margin =
                    if let UploadRule::Margin(margin) = rule { margin } else { f32::INFINITY };
                let mut is_uploaded = tier.admit(&policy, expert, margin).is_some();
                if !is_uploaded && matches!(rule, UploadRule::OneIn(period) if misses % period == 0)
                {
                    let victim = tier.victim(layer, |_| true, |owner| policy.expected_wait(owner));
                    is_uploaded = victim.map(|slot| tier.assign(slot, expert)).is_some();
                }
                let upload = if is_uploaded { 1.0 / speeds.link } else { 0.0 };
                seconds += self.bytes[layer] as f64 * (1.0 / speeds.cpu + upload);
            }
        }
        seconds / self.tokens() as f64
    }
}

/// The bytes of weights a second that the link to a GPU carries, and that the CPU multiplies by.
#[derive(Clone, Copy)]
pub struct Speeds {
    pub link: f64,
    pub cpu: f64,
}

/// Which misses are uploaded once the GPU's slots are full.
#[derive(Clone, Copy, Debug)]
pub enum UploadRule {
    Never,
    OneIn(usize),
    /// The cache's own kind.
    Margin(f32),
}

impl UploadRule {
    pub const ALL: [Self; 7] = [
        Self::Never,
        Self::OneIn(1),
        Self::OneIn(20),
        Self::OneIn(100),
        Self::Margin(UPLOAD_MARGIN / 2.0),
        Self::Margin(UPLOAD_MARGIN),
        Self::Margin(UPLOAD_MARGIN * 2.0),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Lru,
    PerLayerLru,
    DecayedFrequency,
    /// The cache's own.
    ExpectedWait,
    Belady,
}

impl Rule {
    pub const ALL: [Self; 5] =
        [Self::Lru, Self::PerLayerLru, Self::DecayedFrequency, Self::ExpectedWait, Self::Belady];
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four layers always choose expert 0, and the cache holds two of the four.
    #[test]
    fn a_cycle_defeats_lru_but_not_a_forecast() {
        let trace =
            Trace { choices: vec![vec![0; 300]; 4], used: 1, experts: 2, bytes: vec![1; 4] };
        let [lru, ours, best] = [Rule::Lru, Rule::ExpectedWait, Rule::Belady]
            .map(|rule| trace.bytes_per_token(rule, 0.25));
        assert_eq!(lru, 4.0);
        assert!((best - 8.0 / 3.0).abs() < 0.01 && (best..2.8).contains(&ours), "{ours} {best}");
    }

    /// The one slot is first taken by an expert that is never chosen again.
    #[test]
    fn a_margin_follows_a_change_of_subject_and_ignores_a_rare_expert() {
        let choices =
            (0..400).map(|token| if token == 0 { 0 } else { 1 + u32::from(token % 10 == 0) });
        let trace =
            Trace { choices: vec![choices.collect()], used: 1, experts: 4, bytes: vec![400] };
        let [never, always, ours] =
            [UploadRule::Never, UploadRule::OneIn(1), UploadRule::Margin(0.1)]
                .map(|rule| trace.seconds_per_token(rule, 0.25, Speeds { link: 0.5, cpu: 1.0 }));
        assert_eq!([never, always].map(f64::round), [402.0, 3.0 * 80.0]);
        assert!((40.0..60.0).contains(&ours), "{ours}");
    }
}
