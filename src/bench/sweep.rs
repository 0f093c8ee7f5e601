//! One benchmark: each budget in turn, interleaved with the peers.

use std::fs::File;
use std::path::PathBuf;

use super::peer::Peer;
use super::process::Process;
use super::receipt::{Comparison, Environment, Outcome, Receipt, Run, Settings, Spread};
use super::verdict::judge;
use super::worker::{Job, Report};
use super::{ceilings, model_file};
use crate::error::Result;
use crate::generate::{ModelSpec, Plan};
use crate::size::{MIB, Size};
use crate::sys;
use crate::weights::CacheStats;
use crate::weights::disk::file_bytes;

struct Sweep<'a> {
    spec: &'a ModelSpec,
    settings: &'a Settings,
    text: Option<&'a [u32]>,
    peers: Vec<Peer>,
    note: &'a dyn Fn(&str),
}

/// `text` is the tokens to use in place of random ones.
pub fn sweep(
    spec: &ModelSpec,
    mut settings: Settings,
    budgets: &[Option<u64>],
    text: Option<&[u32]>,
    note: &dyn Fn(&str),
) -> Result<Receipt> {
    // Outputs are compared between budgets, so the tightest chooses one device for all.
    let budget = budgets.iter().flatten().copied().min();
    let tightest = Job { settings: settings.clone(), budget }.plan(spec)?;
    tightest.note.as_deref().inspect(|text| note(text));
    settings.device = tightest.device_name();
    let gpu = tightest.gpu.and_then(|gpu| gpu.card);
    // Everything that can be refused is refused before the first long run.
    let jobs = budgets.iter().map(|&budget| Job { settings: settings.clone(), budget });
    let jobs: Vec<_> = jobs.map(|job| Ok((job.plan(spec)?, job))).collect::<Result<_>>()?;
    let peers = settings.against.iter().map(|command| Peer::new(command)).collect::<Result<_>>()?;
    let sweep = Sweep { spec, settings: &settings, text, peers, note };
    // The measuring itself stays within the largest budget.
    let most_memory = budgets.iter().map(|budget| budget.unwrap_or(u64::MAX)).max().unwrap_or(0);
    let spare = most_memory.saturating_sub(spec.idle_bytes()).max(MIB);
    let measure_limits = || ceilings::measure(&spec.catalog.shards, settings.threads, spare);

    // A shared machine has slow spells, so a ceiling is the best of several moments.
    note("measuring the ceilings");
    let (mut limits, mut results) = (measure_limits()?, Vec::new());
    for (plan, job) in &jobs {
        results.push(sweep.measure(plan, job)?);
        let now = measure_limits()?;
        limits.memory_bytes_per_second =
            limits.memory_bytes_per_second.max(now.memory_bytes_per_second);
        limits.disk_bytes_per_second = limits.disk_bytes_per_second.max(now.disk_bytes_per_second);
    }

    note("hashing the model");
    let bandwidth = gpu.as_ref().map_or(limits.memory_bytes_per_second, |gpu| gpu.bytes_per_second);
    judge(&mut results, &limits, spec.token_bytes() as f64 / bandwidth);
    Ok(Receipt {
        schema: 1,
        model: model_file::describe(spec)?,
        environment: Environment {
            version: env!("CARGO_PKG_VERSION"),
            commit: option_env!("NIBMUL_COMMIT"),
            system: format!("{} {}", std::env::consts::ARCH, std::env::consts::OS),
            cpu: sys::cpu_name(),
            cores: sys::cores(),
            memory_bytes: sys::total_memory(),
            kernels: jobs[0].0.kernels.name(),
            gpu,
        },
        settings,
        limits,
        all_passed: results.iter().all(|outcome| outcome.within_budget && outcome.output_matches),
        results,
    })
}

impl Sweep<'_> {
    /// The context, the prompt and the decode steps of one run. Every run has its own, since
    /// repeating them would flatter the expert cache.
    fn tokens(&self, run: usize) -> [Vec<u32>; 3] {
        let &Settings { depth, prompt_tokens, decode_tokens, .. } = self.settings;
        let mut at = run * (depth + prompt_tokens + decode_tokens);
        let mut random = fastrand::Rng::with_seed(run as u64);
        let mut next = |_| {
            at += 1;
            let uniform = random.u32(..self.spec.model.vocabulary_len() as u32);
            self.text.map_or(uniform, |text| text[(at - 1) % text.len()])
        };
        [depth, prompt_tokens, decode_tokens].map(|len| (0..len).map(&mut next).collect())
    }

    fn page_cache_bytes(&self, drop_first: bool) -> Option<u64> {
        let cached = |path: &PathBuf| {
            let file = File::open(path).ok()?;
            if drop_first {
                // Pages that are not yet on the disk cannot be dropped.
                let _ = file.sync_data();
                sys::drop_cached(&file, 0, 0);
            }
            sys::cached_bytes(&file)
        };
        self.spec.catalog.shards.iter().map(cached).sum()
    }

    /// Adds one run to each peer's `rates`.
    fn run_peers(&self, rates: &mut [Vec<[Option<f64>; 2]>]) -> Result<()> {
        for (peer, rates) in self.peers.iter().zip(rates) {
            rates.push(peer.run(&self.spec.catalog.shards[0], self.settings)?);
        }
        Ok(())
    }

    fn measure(&self, plan: &Plan, job: &Job) -> Result<Outcome> {
        let (model, settings) = (&self.spec.catalog.shards[0], self.settings);
        let cached_before = self.page_cache_bytes(settings.cold);
        if settings.cold && cached_before != Some(0) {
            let left =
                cached_before.map_or("an unknown part".into(), |bytes| Size(bytes).to_string());
            (self.note)(&format!(
                "warning: not cold, because {left} of the model stays in the page cache"
            ));
        }
        let budget = job.budget.map_or("no budget".into(), |bytes| Size(bytes).to_string());
        // A peer is slowed if the memory that we hold keeps its model out of the page cache.
        let file_bytes =
            self.spec.catalog.shards.iter().map(|path| file_bytes(path)).sum::<Result<u64>>()?;
        let held = plan.budget.map_or(0, |_| plan.host.total());
        let is_crowded =
            sys::available_memory().is_some_and(|free| held > 0 && held + file_bytes > free);
        let in_each_process = if is_crowded && !self.peers.is_empty() { 1 } else { settings.runs };

        let (mut processes, mut peer_rates) = (Vec::new(), vec![Vec::new(); self.peers.len()]);
        let mut rss_timeline = Vec::new();
        for first_run in (1..=settings.runs).step_by(in_each_process) {
            (self.note)(&format!("{budget}: warming up"));
            let mut process = Process::start(model, job)?;
            let mut reports = vec![process.run(&self.tokens(0))?];
            for run in first_run..first_run + in_each_process {
                (self.note)(&format!("{budget}: run {run} of {}", settings.runs));
                reports.push(process.run(&self.tokens(run))?);
                if !is_crowded {
                    self.run_peers(&mut peer_rates)?;
                }
            }
            rss_timeline = process.finish()?;
            processes.push(reports);
            if is_crowded {
                self.run_peers(&mut peer_rates)?;
            }
        }

        // Each process's first report is that of its warm-up.
        let reports: Vec<_> = processes.iter().flat_map(|reports| &reports[1..]).collect();
        let (first, last) = (&processes[0][0], reports[reports.len() - 1]);
        let gained = |field: fn(&Report) -> u64| -> u64 {
            processes
                .iter()
                .map(|reports| field(&reports[reports.len() - 1]) - field(&reports[0]))
                .sum()
        };
        let runs: Vec<_> = reports.iter().map(|report| report.run.clone()).collect();
        let spread = |field: fn(&Run) -> Option<f64>| Spread::of(runs.iter().map(field));
        let ours = [spread(|run| run.prefill_rate), spread(|run| run.decode_rate)];
        let compare = |(program, rates): (&String, &Vec<[Option<f64>; 2]>)| {
            let theirs = [0, 1].map(|phase| Spread::of(rates.iter().map(|rates| rates[phase])));
            let [prefill_ratio, decode_ratio] =
                [0, 1].map(|phase| Some(ours[phase]?.median / theirs[phase]?.median));
            Comparison {
                program: program.clone(),
                prefill_rate: theirs[0],
                decode_rate: theirs[1],
                prefill_ratio,
                decode_ratio,
            }
        };
        let experts = CacheStats {
            hits: gained(|report| report.experts.hits),
            gpu_hits: gained(|report| report.experts.gpu_hits),
            misses: gained(|report| report.experts.misses),
            evictions: gained(|report| report.experts.evictions),
            bytes_read: gained(|report| report.experts.bytes_read),
        };
        let steps = (settings.runs * settings.decode_tokens) as f64;
        let disk_bytes: u64 = runs.iter().map(|run| run.decode_disk_bytes).sum();
        Ok(Outcome {
            budget_bytes: plan.budget,
            batch: plan.workload.batch,
            prefill_rate: ours[0],
            decode_rate: ours[1],
            ttft_seconds: spread(|run| run.ttft_seconds),
            load_seconds: last.load_seconds,
            peak_rss_bytes: reports.iter().filter_map(|report| report.peak_rss_bytes).max(),
            peak_gpu_bytes: reports.iter().filter_map(|report| report.gpu_bytes).max(),
            swap_bytes: reports.iter().filter_map(|report| report.swap_bytes).max(),
            rss_timeline,
            page_cache_bytes: [cached_before, self.page_cache_bytes(false)],
            experts: self.spec.model.program.moes().next().map(|_| experts),
            bytes_read: experts.bytes_read + gained(|report| report.streamed_bytes),
            kernel_bytes_read: last
                .kernel_bytes_read
                .map(|_| gained(|report| report.kernel_bytes_read.unwrap_or(0))),
            decode_disk_bytes_per_token: ours[1].map(|_| disk_bytes as f64 / steps),
            warm_up: first.run.clone(),
            against: settings.against.iter().zip(&peer_rates).map(compare).collect(),
            runs,
            ..Outcome::default()
        })
    }
}
