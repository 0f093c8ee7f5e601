//! How many drafts pay. That depends on the text, the machine and the budget, so it is measured.

use super::MOST_DRAFTS;

/// Until it is measured, each draft is taken to add this share to a pass.
const ASSUMED_COST: f64 = 0.2;
/// The weight of the latest pass, in the acceptance and in the time for its number of drafts.
const ACCEPTANCE_RATE: f64 = 1.0 / 24.0;
const TIME_RATE: f64 = 1.0 / 4.0;
/// A draft that is less likely to stand gains less than the noise in those times.
const LEAST_CHANCE: f64 = 0.1;
/// One pass in this many tries one draft more or less than seems best.
const PROBE_PERIOD: usize = 32;
/// The same while drafts keep failing. A pass with one draft can take half as long again.
const HOPELESS_PERIOD: usize = 4 * PROBE_PERIOD;
/// Below this chance, a plain pass is worth timing. The first failed draft brings it there.
const DOUBTFUL_CHANCE: f64 = 0.6;

pub struct Pace {
    /// Recent drafts that had their turn, and those that stood.
    tried: f64,
    accepted: f64,
    /// By its number of drafts, the time of a pass for so many `requests`.
    seconds: [Option<f64>; MOST_DRAFTS + 1],
    requests: usize,
    /// The most drafts that a pass has room for.
    most: usize,
    passes: usize,
    /// After such a pass, the next tries fewer again.
    found_fewer_better: bool,
}

impl Pace {
    pub fn new() -> Self {
        let (seconds, most) = ([None; _], MOST_DRAFTS);
        Self {
            tried: 2.0,
            accepted: 2.0,
            seconds,
            requests: 0,
            most,
            passes: 0,
            found_fewer_better: false,
        }
    }

    /// Notes what became of one request's drafts. Those after a failed one had no turn.
    pub fn note_drafts(&mut self, proposed: usize, accepted: usize) {
        self.tried = self.tried * (1.0 - ACCEPTANCE_RATE) + proposed.min(accepted + 1) as f64;
        self.accepted = self.accepted * (1.0 - ACCEPTANCE_RATE) + accepted as f64;
    }

    /// Notes the time for making and checking so many `drafts` for each of some `requests`.
    pub fn note_pass(&mut self, requests: usize, drafts: usize, seconds: f64) {
        if std::mem::replace(&mut self.requests, requests) != requests {
            self.seconds = [None; _];
        }
        let best = self.best();
        // Passes slow down as the context grows. While one number of drafts is in use, the others
        // are taken to slow down with it.
        match self.seconds[drafts] {
            Some(old) if drafts == best => {
                let factor = 1.0 + TIME_RATE * (seconds / old - 1.0);
                self.seconds.iter_mut().flatten().for_each(|seconds| *seconds *= factor);
            }
            // A slow pass may be noise, but a fast one is not.
            Some(old) if seconds > old => self.seconds[drafts] = Some(old.midpoint(seconds)),
            _ => self.seconds[drafts] = Some(seconds),
        }
        self.found_fewer_better = self.best() == drafts && drafts < best;
        self.passes += 1;
    }

    /// The drafts for the next pass, which has room for the `most`.
    pub fn drafts(&mut self, most: usize) -> usize {
        self.most = most;
        let (best, chance) = (self.best(), self.chance());
        if chance < DOUBTFUL_CHANCE && self.seconds[0].is_none() {
            return 0;
        }
        if self.found_fewer_better {
            return best.saturating_sub(1);
        }
        let period =
            if best == 0 && chance < ASSUMED_COST { HOPELESS_PERIOD } else { PROBE_PERIOD };
        let tries_fewer = best == most || (self.passes / PROBE_PERIOD % 2 == 1 && best > 0);
        match self.passes % period == period - 1 {
            true if tries_fewer => best.saturating_sub(1),
            true => best + 1,
            false => best,
        }
    }

    /// The chance that a draft stands, if it has its turn.
    fn chance(&self) -> f64 {
        self.accepted / (self.tried + 0.5)
    }

    fn best(&self) -> usize {
        let chance = self.chance();
        let assumed = |drafts: usize| 1.0 + ASSUMED_COST * drafts as f64;
        let rate = |drafts: usize| {
            let known = (0..=MOST_DRAFTS).filter_map(|other| Some((other, self.seconds[other]?)));
            let (other, seconds) =
                known.min_by_key(|(other, _)| other.abs_diff(drafts)).unwrap_or((0, 1.0));
            let tokens: f64 = (0..=drafts as i32).map(|standing| chance.powi(standing)).sum();
            tokens / (seconds * assumed(drafts) / assumed(other))
        };
        let likely = (0..=self.most).filter(|&drafts| chance.powi(drafts as i32) >= LEAST_CHANCE);
        likely.max_by(|&a, &b| rate(a).total_cmp(&rate(b))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gain(pace: &mut Pace, most: usize, chance: f64, cost: f64) -> f64 {
        gain_over(2000, pace, most, chance, cost)
    }

    /// The speed against that with no drafts.
    fn gain_over(passes: usize, pace: &mut Pace, most: usize, chance: f64, cost: f64) -> f64 {
        let (rng, mut tokens, mut time) = (&mut fastrand::Rng::with_seed(1), 0, 0.0);
        for _ in 0..passes {
            let drafts = pace.drafts(most);
            assert!(drafts <= most);
            let (accepted, seconds) = (
                (0..drafts).take_while(|_| rng.f64() < chance).count(),
                1.0 + cost * drafts as f64,
            );
            pace.note_drafts(drafts, accepted);
            pace.note_pass(1, drafts, seconds * (0.95 + 0.1 * rng.f64()));
            (tokens, time) = (tokens + 1 + accepted, time + seconds);
        }
        tokens as f64 / time
    }

    #[test]
    fn drafts_stop_when_they_fail_or_cost_too_much_and_start_again() {
        let mut pace = Pace::new();
        assert!(gain(&mut pace, 3, 0.0, 0.25) > 0.985);
        // Three drafts every time would give 2.27.
        assert!(gain(&mut pace, 3, 0.8, 0.1) > 2.1);
        assert!(gain(&mut pace, 3, 0.6, 0.9) > 0.95);
    }

    /// Each draft costs 0.4 of a plain step, as on a CPU that is bound by its arithmetic.
    #[test]
    fn failing_drafts_cost_little_even_in_a_short_answer() {
        let mut pace = Pace::new();
        assert!(gain_over(128, &mut pace, 3, 0.0, 0.4) > 0.975);
        assert!(gain(&mut pace, 3, 0.0, 0.4) > 0.995);
    }

    /// One draft every time would give 0.8.
    #[test]
    fn they_also_stop_when_many_requests_leave_room_for_only_one() {
        assert!(gain(&mut Pace::new(), 1, 0.6, 1.0) > 0.95);
        assert!(gain(&mut Pace::new(), 0, 0.6, 1.0) == 1.0);
    }
}
