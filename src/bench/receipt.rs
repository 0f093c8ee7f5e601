//! What a benchmark records. People keep these files: add fields, but never change one.

use serde::{Deserialize, Serialize};

use crate::generate::{Card, DraftCounts};
use crate::weights::CacheStats;

#[derive(Serialize)]
pub struct Receipt {
    pub schema: u32,
    pub model: ModelFile,
    pub environment: Environment,
    pub settings: Settings,
    pub limits: Limits,
    pub results: Vec<Outcome>,
    pub all_passed: bool,
}

#[derive(Serialize)]
pub struct ModelFile {
    pub path: String,
    /// Of all shards, end to end.
    pub bytes: u64,
    pub sha256: String,
    pub architecture: String,
    /// The weights that one token is multiplied by.
    pub token_bytes: u64,
}

#[derive(Serialize)]
pub struct Environment {
    pub version: &'static str,
    pub commit: Option<&'static str>,
    pub system: String,
    pub cpu: Option<String>,
    pub cores: usize,
    pub memory_bytes: Option<u64>,
    pub kernels: &'static str,
    pub gpu: Option<Card>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    pub depth: usize,
    pub runs: usize,
    pub threads: usize,
    pub context: usize,
    pub batch: Option<usize>,
    pub kernels: String,
    /// What `auto` came to, if that was asked for.
    pub device: String,
    pub gpu_memory_bytes: Option<u64>,
    pub draft: String,
    pub cache_type: Option<String>,
    pub cold: bool,
    pub prompt_file: Option<String>,
    pub against: Vec<String>,
}

#[derive(Serialize)]
pub struct Limits {
    pub memory_bytes_per_second: f64,
    /// The buffer that it was measured on. A budget makes it small, and then it may fit a cache.
    pub memory_test_bytes: u64,
    pub disk_bytes_per_second: f64,
    /// If false, the file system refused direct reads, and the disk's figure may be a cache's.
    pub direct_io: bool,
}

/// The result at one budget. A phase that was skipped is `None`.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub budget_bytes: Option<u64>,
    pub batch: usize,
    pub prefill_rate: Option<Spread>,
    pub decode_rate: Option<Spread>,
    pub ttft_seconds: Option<Spread>,
    pub load_seconds: f64,
    pub peak_rss_bytes: Option<u64>,
    /// The most of the GPU that was in use after any run, by this process or any other.
    pub peak_gpu_bytes: Option<u64>,
    pub swap_bytes: Option<u64>,
    pub rss_timeline: Vec<(f64, u64)>,
    /// The model's bytes in the page cache, before the process started and after it ended.
    pub page_cache_bytes: [Option<u64>; 2],
    /// Over the timed runs.
    pub experts: Option<CacheStats>,
    /// What the timed runs read, dense weights included: our count, and the kernel's.
    pub bytes_read: u64,
    pub kernel_bytes_read: Option<u64>,
    pub decode_disk_bytes_per_token: Option<f64>,
    /// Decode's reading of weights, as a share of the memory's ceiling: the GPU's, if one is used.
    pub bandwidth_share: Option<f64>,
    /// The larger of the resident time per token, and the disk's time for what a token needs.
    pub bound_seconds: Option<f64>,
    pub within_budget: bool,
    /// Whether every logit equals that of the run with the most memory.
    pub output_matches: bool,
    /// Whether this is that run, and so was compared with nothing else.
    pub is_reference: bool,
    pub warm_up: Run,
    pub runs: Vec<Run>,
    pub against: Vec<Comparison>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Run {
    pub prefill_rate: Option<f64>,
    pub decode_rate: Option<f64>,
    pub ttft_seconds: Option<f64>,
    /// The bytes that decode needed from the disk. Reading ahead in vain does not count.
    pub decode_disk_bytes: u64,
    /// With drafts, the hash has decode's tokens in place of its logits.
    pub drafts: Option<DraftCounts>,
    pub logits_hash: String,
}

/// A peer's rates, and our median over its median.
#[derive(Serialize)]
pub struct Comparison {
    pub program: String,
    pub prefill_rate: Option<Spread>,
    pub decode_rate: Option<Spread>,
    pub prefill_ratio: Option<f64>,
    pub decode_ratio: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub min: f64,
    pub median: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(samples: impl Iterator<Item = Option<f64>>) -> Option<Self> {
        let mut samples: Vec<_> = samples.flatten().collect();
        samples.sort_by(f64::total_cmp);
        let (min, max, len) = (*samples.first()?, *samples.last()?, samples.len());
        Some(Self { min, median: samples[(len - 1) / 2].midpoint(samples[len / 2]), max })
    }
}

impl Outcome {
    pub fn budget_name(&self) -> String {
        self.budget_bytes.map_or("none".into(), |bytes| crate::size::Size(bytes).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle() {
        let of = |samples: &[f64]| Spread::of(samples.iter().copied().map(Some));
        assert_eq!(of(&[9.0, 1.0, 2.0]), Some(Spread { min: 1.0, median: 2.0, max: 9.0 }));
        assert_eq!(of(&[9.0, 1.0, 2.0, 4.0]).unwrap().median, 3.0);
        assert_eq!(of(&[]), None);
    }
}
