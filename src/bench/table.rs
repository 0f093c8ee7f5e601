//! A receipt as text.

use super::receipt::{Outcome, Receipt, Spread};
use crate::generate::DraftCounts;
use crate::size::Size;

/// A dash stands for what was not measured.
fn shown<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map_or("-".into(), show)
}

fn rate(spread: Option<Spread>) -> String {
    shown(spread, |Spread { min, median, max }| format!("{median:.1} ({min:.1}-{max:.1})"))
}

fn size(bytes: Option<u64>) -> String {
    shown(bytes, |bytes| Size(bytes).to_string())
}

fn verdict(passed: bool) -> String {
    if passed { "yes" } else { "NO" }.into()
}

type Measure = (&'static str, fn(&Outcome) -> String);

const MEASURES: &[Measure] = &[
    ("budget", Outcome::budget_name),
    ("prefill, t/s", |o| rate(o.prefill_rate)),
    ("decode, t/s", |o| rate(o.decode_rate)),
    ("  of memory's ceiling", |o| {
        shown(o.bandwidth_share, |share| format!("{:.0}%", 100.0 * share))
    }),
    ("  bound, t/s", |o| shown(o.bound_seconds, |seconds| format!("{:.1}", 1.0 / seconds))),
    ("  time over bound", |o| {
        shown(o.bound_seconds.zip(o.decode_rate), |(bound, rate)| {
            format!("{:.2}", 1.0 / rate.median / bound)
        })
    }),
    ("  from disk, a token", |o| size(o.decode_disk_bytes_per_token.map(|bytes| bytes as u64))),
    ("  drafts accepted", |o| {
        let sum = |count: fn(DraftCounts) -> usize| {
            o.runs.iter().map(|run| run.drafts.map(count)).sum::<Option<usize>>()
        };
        shown(sum(|it| it.accepted).zip(sum(|it| it.proposed)), |(some, all)| {
            format!("{some} of {all}")
        })
    }),
    ("first token, s", |o| shown(o.ttft_seconds, |seconds| format!("{:.3}", seconds.median))),
    ("load, s", |o| format!("{:.3}", o.load_seconds)),
    ("batch", |o| o.batch.to_string()),
    ("expert hits", |o| shown(o.experts, |experts| experts.hits.to_string())),
    ("expert misses", |o| shown(o.experts, |experts| experts.misses.to_string())),
    ("evictions", |o| shown(o.experts, |experts| experts.evictions.to_string())),
    ("read, our count", |o| size(Some(o.bytes_read))),
    ("read, kernel's count", |o| size(o.kernel_bytes_read)),
    ("page cache before", |o| size(o.page_cache_bytes[0])),
    ("page cache after", |o| size(o.page_cache_bytes[1])),
    ("swap", |o| size(o.swap_bytes)),
    ("peak memory", |o| size(o.peak_rss_bytes)),
    ("peak GPU memory", |o| size(o.peak_gpu_bytes)),
    ("within budget", |o| {
        shown(o.peak_rss_bytes.and(o.budget_bytes), |_| verdict(o.within_budget))
    }),
    (
        "same output",
        |o| if o.is_reference { "reference".into() } else { verdict(o.output_matches) },
    ),
];

impl Receipt {
    /// The model's file name, and the machine.
    pub(super) fn title(&self) -> String {
        let name = std::path::Path::new(&self.model.path)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let cpu = self.environment.cpu.as_deref().unwrap_or(&self.environment.system);
        let title = match &self.environment.gpu {
            Some(gpu) => format!(
                "{name} on {} ({:.0} GB/s), CUDA {}",
                gpu.name,
                gpu.bytes_per_second / 1e9,
                gpu.driver
            ),
            None => format!(
                "{name} on {cpu}, {}, {} threads",
                self.environment.kernels, self.settings.threads
            ),
        };
        // Neither a terminal nor XML takes these.
        title.replace(|c: char| c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}'), "?")
    }
}

pub fn table(receipt: &Receipt) -> String {
    let Receipt { model, settings, limits, results, .. } = receipt;
    let mut text = format!(
        "{}\nprompt {}, decode {}, depth {}; median (range) of {} runs\n\
         a token reads {}; {} of memory deliver {:.1} GB/s, and the disk {:.2} GB/s{}\n\n",
        receipt.title(),
        settings.prompt_tokens,
        settings.decode_tokens,
        settings.depth,
        settings.runs,
        Size(model.token_bytes),
        Size(limits.memory_test_bytes),
        limits.memory_bytes_per_second / 1e9,
        limits.disk_bytes_per_second / 1e9,
        if limits.direct_io { "" } else { " (without direct I/O)" },
    );
    for (name, cell) in MEASURES {
        text += &format!("{name:<22}");
        for outcome in results {
            let width = MEASURES.iter().map(|(_, cell)| cell(outcome).len()).max().unwrap_or(0);
            text += &format!("  {:>width$}", cell(outcome));
        }
        text += "\n";
    }
    for outcome in results {
        for peer in &outcome.against {
            text +=
                &format!("\nagainst {} (our budget: {})\n", peer.program, outcome.budget_name());
            let phases = [
                ("prefill", peer.prefill_rate, peer.prefill_ratio),
                ("decode", peer.decode_rate, peer.decode_ratio),
            ];
            for (phase, theirs, ratio) in phases {
                if let Some(ratio) = ratio {
                    text += &format!(
                        "  {phase:<8} theirs {} t/s, ours over theirs {ratio:.2}\n",
                        rate(theirs)
                    );
                }
            }
        }
    }
    text
}
