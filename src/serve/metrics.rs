//! What the server has done, and the same in Prometheus's text format.

use std::time::{Duration, SystemTime};

use super::Server;
use super::scheduler::Outcome;
use crate::sys;
use crate::weights::CacheStats;
use crate::weights::cache::ExpertMap;

#[derive(Clone, Default)]
pub struct Status {
    pub loaded: bool,
    pub expires: Option<SystemTime>,
    /// Whether the engine has failed in a way that the next request would meet too.
    pub is_broken: bool,
    /// Whether SIGTERM has come.
    pub is_closing: bool,
    pub running: usize,
    pub waiting: usize,
    pub steps: u64,
    pub experts: CacheStats,
    pub expert_map: ExpertMap,
    /// The tokens after each answer's first, and the time of their passes. Both grow with every pass.
    pub decoded: usize,
    pub decoding_time: Duration,
    evaluated: usize,
    reused: usize,
    generated: usize,
    prefill_time: Duration,
    decode_time: Duration,
}

impl Status {
    pub fn count(&mut self, outcome: &Outcome) {
        self.evaluated += outcome.evaluated();
        self.reused += outcome.answer.reused_tokens;
        self.generated += outcome.generated();
        self.prefill_time += outcome.answer.prefill_time;
        self.decode_time += outcome.answer.decode_time;
    }
}

/// What llama-server also counts has its name there, so that dashboards carry over.
pub fn text(server: &Server) -> String {
    let status = server.status().clone();
    let (experts, mut text) = (status.experts, String::new());
    let mut add = |name: &str, help: &str, value: f64| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n");
    };
    let (prefill, decode) = (status.prefill_time.as_secs_f64(), status.decode_time.as_secs_f64());
    add("llamacpp:prompt_tokens_total", "Prompt tokens not reused.", status.evaluated as f64);
    add("llamacpp:prompt_seconds_total", "Time on prompts.", prefill);
    add("llamacpp:tokens_predicted_total", "Tokens generated.", status.generated as f64);
    add("llamacpp:tokens_predicted_seconds_total", "Time generating.", decode);
    add("llamacpp:n_decode_total", "Batches run.", status.steps as f64);
    add("llamacpp:requests_processing", "Requests in a slot.", status.running as f64);
    add("llamacpp:requests_deferred", "Requests in the queue.", status.waiting as f64);
    add("nibmul_prompt_tokens_reused_total", "Prompt tokens reused.", status.reused as f64);
    add("nibmul_expert_hits_total", "Experts that were in memory.", experts.hits as f64);
    add("nibmul_expert_gpu_hits_total", "Those that were on the GPU.", experts.gpu_hits as f64);
    add("nibmul_expert_misses_total", "Experts that were read.", experts.misses as f64);
    add("nibmul_expert_evictions_total", "Experts that were dropped.", experts.evictions as f64);
    add("nibmul_expert_read_bytes_total", "Bytes of experts read.", experts.bytes_read as f64);
    if let Some(peak) = sys::peak_resident_bytes() {
        add("nibmul_peak_resident_bytes", "The most memory held so far.", peak as f64);
    }
    if let Some(budget) = server.plan.budget {
        add("nibmul_budget_bytes", "The memory budget.", budget as f64);
    }
    text
}
