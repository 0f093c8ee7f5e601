//! The process that is measured. Each budget gets its own, so that its peak is its own.
//!
//! It reads a [`Job`] from stdin, and then the tokens of one run on each line. It answers each line
//! with a [`Report`]. Between runs it sleeps, so that a peer can have the machine.

use std::io::{BufRead, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::receipt::{Run, Settings};
use crate::error::{Error, Result};
use crate::generate::{Answer, Engine, ModelSpec, Options, Plan, Request};
use crate::sys;
use crate::weights::CacheStats;

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub settings: Settings,
    pub budget: Option<u64>,
}

impl Job {
    pub fn plan(&self, spec: &ModelSpec) -> Result<Plan> {
        let Settings { threads, context, batch, ref kernels, .. } = self.settings;
        let (threads, context, kernels) = (Some(threads), Some(context), Some(kernels.clone()));
        let mut options = Options {
            cache_type: self.settings.cache_type.clone(),
            memory: self.budget,
            device: Some(self.settings.device.clone()),
            gpu_memory: self.settings.gpu_memory_bytes,
            threads,
            context,
            batch,
            kernels,
            ..Options::default()
        };
        options.set_drafts(&self.settings.draft);
        Plan::new(spec, &options, Some(self.settings.prompt_tokens.max(self.settings.depth)))
    }
}

/// One run, and the process's totals so far.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub run: Run,
    pub load_seconds: f64,
    pub experts: CacheStats,
    pub streamed_bytes: u64,
    pub kernel_bytes_read: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    pub gpu_bytes: Option<u64>,
    pub swap_bytes: Option<u64>,
}

pub(super) fn pipe_error(cause: impl Into<std::io::Error>) -> Error {
    Error::Io {
        action: "talk to the benchmark's other process".into(),
        cause: std::io::Error::other(cause.into()),
    }
}

pub fn serve(model: &Path) -> Result<()> {
    let mut lines = std::io::stdin().lock().lines().map_while(std::io::Result::ok);
    let job: Job = serde_json::from_str(&lines.next().unwrap_or_default()).map_err(pipe_error)?;
    let started = Instant::now();
    let spec = ModelSpec::open(model)?;
    let plan = job.plan(&spec)?;
    let mut engine = Engine::load(spec, plan)?;
    let load_seconds = started.elapsed().as_secs_f64();
    for line in lines {
        let tokens: [Vec<u32>; 3] = serde_json::from_str(&line).map_err(pipe_error)?;
        let run = run(&mut engine, &tokens, job.settings.draft != "none")?;
        let traffic = engine.device.traffic();
        let report = Report {
            run,
            load_seconds,
            experts: traffic.experts,
            streamed_bytes: traffic.streamed_bytes,
            kernel_bytes_read: sys::bytes_read_from_disk(),
            peak_rss_bytes: sys::peak_resident_bytes(),
            gpu_bytes: engine.device.gpu_bytes_in_use(),
            swap_bytes: sys::swapped_bytes(),
        };
        writeln!(std::io::stdout(), "{}", serde_json::json!(report)).map_err(pipe_error)?;
    }
    Ok(())
}

fn run(engine: &mut Engine, [depth, prompt, steps]: &[Vec<u32>; 3], samples: bool) -> Result<Run> {
    let mut hash = 0;
    // Appends to the `history`, and times that up to its logits. Hashing them is not part of inference.
    let mut time = |engine: &mut Engine, history: &mut Vec<u32>, tokens: &[u32]| {
        history.extend_from_slice(tokens);
        let (started, mut elapsed) = (Instant::now(), Duration::ZERO);
        engine.score(history, history.len() - 1, |logits| {
            elapsed = started.elapsed();
            hash = logits.iter().map(|logit| logit.to_bits()).fold(hash, mix);
            Ok(())
        })?;
        Ok(elapsed)
    };
    let start_over = |engine: &mut Engine| -> Result<Vec<u32>> {
        engine.reset()?;
        if !depth.is_empty() {
            engine.score(depth, depth.len(), |_| Ok(()))?;
        }
        Ok(depth.clone())
    };

    let mut ttft_seconds = None;
    if !prompt.is_empty() {
        let history = &mut start_over(engine)?;
        ttft_seconds = Some(time(engine, history, prompt)?.as_secs_f64());
    }
    let (mut decode_rate, mut decode_disk_bytes, mut drafts) = (None, 0, None);
    if !steps.is_empty() {
        let (before, elapsed);
        if samples {
            let answer;
            (answer, before) = sample(engine, &[depth, &steps[..1]].concat(), steps.len())?;
            (elapsed, drafts) = (answer.decode_time, Some(answer.drafts));
            hash = answer.tokens.into_iter().fold(hash, mix);
        } else {
            let history = &mut start_over(engine)?;
            before = disk_bytes(engine);
            elapsed =
                steps.iter().map(|&token| time(engine, history, &[token])).sum::<Result<_>>()?;
        }
        decode_rate = Some(steps.len() as f64 / elapsed.as_secs_f64());
        decode_disk_bytes = disk_bytes(engine) - before;
    }
    let prefill_rate = ttft_seconds.map(|seconds| prompt.len() as f64 / seconds);
    Ok(Run {
        prefill_rate,
        decode_rate,
        ttft_seconds,
        decode_disk_bytes,
        drafts,
        logits_hash: format!("{hash:016x}"),
    })
}

fn mix(hash: u64, word: u32) -> u64 {
    (hash.rotate_left(5) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn disk_bytes(engine: &Engine) -> u64 {
    let traffic = engine.device.traffic();
    traffic.missed_bytes + traffic.streamed_bytes
}

/// Decodes so many greedy `steps` after a prompt. Also returns what was read before the first.
fn sample(engine: &mut Engine, prompt: &[u32], steps: usize) -> Result<(Answer, u64)> {
    let mut request =
        Request { max_tokens: Some(steps + 1), ignore_eos: true, ..Request::default() };
    request.sampling.temperature = 0.0;
    let slot = engine
        .start(prompt, crate::generate::Job { request, fresh: true, ..Default::default() })?;
    let (mut has_begun, mut before) = (false, None);
    while !engine.is_over(slot) {
        engine.step(|_, _| {
            has_begun = true;
            ControlFlow::Continue(())
        })?;
        before = before.or(has_begun.then(|| disk_bytes(engine)));
    }
    Ok((engine.finish(slot)?, before.unwrap_or(0)))
}
