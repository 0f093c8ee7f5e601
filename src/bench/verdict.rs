//! Whether each budget held, and how far its speed is from the machine's.

use super::receipt::{Limits, Outcome};

/// Fills in what depends on the ceilings or on the other budgets. A token's weights take
/// `memory_seconds` to read.
pub fn judge(results: &mut [Outcome], limits: &Limits, memory_seconds: f64) {
    let hashes = |outcome: &Outcome| -> Vec<_> {
        outcome.runs.iter().map(|run| run.logits_hash.clone()).collect()
    };
    let Some(reference) =
        results.iter().max_by_key(|outcome| outcome.budget_bytes.unwrap_or(u64::MAX))
    else {
        return;
    };
    let expected = hashes(reference);
    let resident_rate = reference.decode_rate.filter(|_| reference.bytes_read == 0);
    let resident_seconds = resident_rate.map_or(memory_seconds, |rate| 1.0 / rate.median);
    let reference_budget = reference.budget_bytes;
    for outcome in results {
        outcome.is_reference = outcome.budget_bytes == reference_budget;
        let held = outcome.peak_rss_bytes.unwrap_or(0) + outcome.swap_bytes.unwrap_or(0);
        outcome.within_budget = outcome.budget_bytes.is_none_or(|budget| held <= budget);
        outcome.output_matches = hashes(outcome) == expected;
        outcome.bandwidth_share = outcome.decode_rate.map(|rate| rate.median * memory_seconds);
        let disk_seconds =
            outcome.decode_disk_bytes_per_token.map(|bytes| bytes / limits.disk_bytes_per_second);
        outcome.bound_seconds = disk_seconds.map(|seconds| seconds.max(resident_seconds));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::receipt::{Run, Spread};

    fn outcome(
        budget_bytes: Option<u64>,
        peak: u64,
        hash: &str,
        rate: f64,
        disk_bytes: u64,
    ) -> Outcome {
        let run = Run {
            prefill_rate: None,
            decode_rate: Some(rate),
            ttft_seconds: None,
            decode_disk_bytes: disk_bytes,
            drafts: None,
            logits_hash: hash.into(),
        };
        Outcome {
            budget_bytes,
            decode_rate: Spread::of([Some(rate)].into_iter()),
            peak_rss_bytes: Some(peak),
            bytes_read: disk_bytes,
            decode_disk_bytes_per_token: Some(disk_bytes as f64),
            runs: vec![run],
            ..Outcome::default()
        }
    }

    #[test]
    fn an_overrun_or_another_output_fails() {
        let mut results = [
            outcome(Some(100), 101, "a", 2.0, 1),
            outcome(None, 900, "a", 4.0, 0),
            outcome(Some(50), 50, "b", 1.0, 5),
        ];
        let limits = Limits {
            memory_bytes_per_second: 800.0,
            disk_bytes_per_second: 10.0,
            direct_io: true,
            memory_test_bytes: 0,
        };
        judge(&mut results, &limits, 0.125);
        let verdicts =
            results.each_ref().map(|o| (o.within_budget, o.output_matches, o.bound_seconds));
        assert_eq!(
            verdicts,
            [(false, true, Some(0.25)), (true, true, Some(0.25)), (true, false, Some(0.5))]
        );
        assert_eq!(results[1].bandwidth_share, Some(0.5));
    }
}
