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
/// After so many failures in a row, probes come more seldom, since one can cost 1.5 plain passes.
const HOPELESS_FAILURES: usize = 3;
const HOPELESS_PERIOD: usize = 4 * PROBE_PERIOD;
/// Below this chance, drafts may not pay, so a plain pass is timed at once.
const DOUBTFUL_CHANCE: f64 = 0.6;
/// Passes for this many requests or more share their times.
const MANY_REQUESTS: usize = 16;

pub struct Pace {
    /// Recent drafts that had their turn, and those that stood.
    tried: f64,
    accepted: f64,
    /// The latest tries in a row in which no draft stood.
    failures: usize,
    /// The time of a pass, by its number of requests and then by its number of drafts.
    seconds: [[Option<f64>; MOST_DRAFTS + 1]; MANY_REQUESTS + 1],
    requests: usize,
    /// The most drafts that a pass has room for.
    most: usize,
    passes: usize,
    /// Whether the last pass showed fewer drafts to be better. The next then tries fewer still.
    found_fewer_better: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            tried: 2.0,
            accepted: 2.0,
            failures: 0,
            seconds: [[None; _]; _],
            requests: 0,
            most: MOST_DRAFTS,
            passes: 0,
            found_fewer_better: false,
        }
    }

    /// Notes what became of one request's drafts. Those after a failed one had no turn.
    pub fn note_drafts(&mut self, proposed: usize, accepted: usize) {
        self.tried = self.tried * (1.0 - ACCEPTANCE_RATE) + proposed.min(accepted + 1) as f64;
        self.accepted = self.accepted * (1.0 - ACCEPTANCE_RATE) + accepted as f64;
        self.failures = if accepted > 0 { 0 } else { self.failures + proposed.min(1) };
    }

    /// Notes the time for making and checking so many `drafts` for each of some `requests`.
    pub fn note_pass(&mut self, requests: usize, drafts: usize, seconds: f64) {
        self.requests = requests.min(MANY_REQUESTS);
        let best = self.best();
        let known = &mut self.seconds[self.requests];
        match known[drafts] {
            // Passes slow down as the context grows. While one number of drafts is in use, the
            // others are taken to slow down with it.
            Some(old) if drafts == best => {
                let factor = 1.0 + TIME_RATE * (seconds / old - 1.0);
                known.iter_mut().flatten().for_each(|seconds| *seconds *= factor);
            }
            // Noise mostly slows a pass, so a slow probe is only half believed.
            Some(old) if seconds > old => known[drafts] = Some(old.midpoint(seconds)),
            _ => known[drafts] = Some(seconds),
        }
        self.found_fewer_better = self.best() == drafts && drafts < best;
    }

    /// The drafts for the next pass, which has room for the `most`.
    pub fn drafts(&mut self, most: usize) -> usize {
        (self.most, self.passes) = (most, self.passes + 1);
        let best = self.best();
        if std::mem::take(&mut self.found_fewer_better) {
            return best.saturating_sub(1);
        }
        if self.chance() < DOUBTFUL_CHANCE && self.seconds[self.requests][0].is_none() {
            return 0;
        }
        let is_hopeless = best == 0 && self.failures >= HOPELESS_FAILURES;
        let period = if is_hopeless { HOPELESS_PERIOD } else { PROBE_PERIOD };
        let tries_fewer = best == most || (self.passes / PROBE_PERIOD % 2 == 1 && best > 0);
        match self.passes.is_multiple_of(period) {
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
        let (chance, times) = (self.chance(), self.seconds[self.requests]);
        let assumed = |drafts: usize| 1.0 + ASSUMED_COST * drafts as f64;
        let rate = |drafts: usize| {
            let known = (0..=MOST_DRAFTS).filter_map(|other| Some((other, times[other]?)));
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

    #[test]
    fn a_time_with_no_room_for_drafts_is_no_failure() {
        let mut pace = Pace::new();
        gain_over(128, &mut pace, 0, 1.0, 0.1);
        assert!(gain_over(100, &mut pace, 3, 1.0, 0.1) > 2.0);
    }

    #[test]
    fn their_cost_is_remembered_while_requests_come_and_go() {
        let mut pace = Pace::new();
        gain(&mut pace, 3, 0.7, 0.9);
        for _ in 0..100 {
            pace.note_drafts(1, 1);
            pace.note_drafts(2, 1);
        }
        pace.note_pass(2, 0, 1.5);
        pace.note_pass(1, 1, 1.9);
        assert_eq!(pace.best(), 0);
    }

    /// One draft every time would give 0.8.
    #[test]
    fn they_also_stop_when_many_requests_leave_room_for_only_one() {
        assert!(gain(&mut Pace::new(), 1, 0.6, 1.0) > 0.95);
        assert!(gain(&mut Pace::new(), 0, 0.6, 1.0) == 1.0);
    }
}
