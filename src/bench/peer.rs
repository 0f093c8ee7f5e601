//! Running another engine's `llama-bench` on the same file and settings.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde::Deserialize;

use super::Settings;
use crate::error::{Error, Result, fail};

#[derive(Deserialize)]
struct Row {
    n_prompt: usize,
    n_gen: usize,
    avg_ts: f64,
}

pub struct Peer {
    program: PathBuf,
    arguments: Vec<String>,
    /// ik_llama.cpp's has no `-d`.
    knows_depth: bool,
}

impl Peer {
    /// `command` is a program's path, or a program and its own flags separated by spaces.
    pub fn new(command: &str) -> Result<Self> {
        let words = if Path::new(command).is_file() {
            vec![command]
        } else {
            command.split_whitespace().collect()
        };
        let Some((program, arguments)) = words.split_first() else {
            fail!(InvalidInput, "--against needs a program");
        };
        let arguments = arguments.iter().map(|&word| word.into()).collect();
        let peer = Self { program: program.into(), arguments, knows_depth: false };
        let help = peer.call(|command| command.arg("--help"))?;
        Ok(Self {
            knows_depth: String::from_utf8_lossy(&help.stdout).contains("--n-depth"),
            ..peer
        })
    }

    fn call(&self, add: impl FnOnce(&mut Command) -> &mut Command) -> Result<Output> {
        let mut command = Command::new(&self.program);
        add(command.args(&self.arguments).stdin(Stdio::null()))
            .output()
            .map_err(Error::io("run", &self.program))
    }

    /// One run's prefill and decode rates. The peer does its own warm-up.
    pub fn run(&self, model: &Path, settings: &Settings) -> Result<[Option<f64>; 2]> {
        let &Settings { prompt_tokens: prompt, decode_tokens: steps, depth, threads, .. } =
            settings;
        let estimated = depth > 0 && !self.knows_depth;
        let mut flags = format!("-t {threads} -r 1 -o json ");
        flags += &match (estimated, depth) {
            (false, 0) => format!("-p {prompt} -n {steps}"),
            (false, _) => format!("-p {prompt} -n {steps} -d {depth}"),
            (true, _) if prompt == 0 => "-p 0 -n 0".into(),
            (true, _) => format!("-p {prompt},{} -n 0", depth + prompt),
        };
        if estimated && steps > 0 {
            flags += &format!(" -gp {depth},{steps}");
        }
        if let Some(kind) = settings.cache_type.as_deref().filter(|&kind| kind != "f16") {
            flags += &format!(" -ctk {kind} -ctv {kind}");
        }
        if let Some(batch) = settings.batch {
            flags += &format!(" -b {batch}");
        }
        let output = self.call(|command| command.arg("-m").arg(model).args(flags.split(' ')))?;
        let name = self.program.display();
        let Some(rows) = output.status.success().then(|| rows(&output.stdout)).flatten() else {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let last_line = stderr.lines().last().unwrap_or("it printed no error");
            fail!(InvalidInput, "{name} gave no llama-bench JSON ({}): {last_line}", output.status);
        };
        let rate = |prompt: usize, steps: usize| {
            let row = rows.iter().find(|row| (row.n_prompt, row.n_gen) == (prompt, steps));
            row.map(|row| row.avg_ts).ok_or_else(|| {
                Error::InvalidInput(format!("{name} gave no result for -p {prompt} -n {steps}"))
            })
        };
        let prefill = || match estimated {
            true => Ok(rate_at_depth(rate(prompt, 0)?, rate(depth + prompt, 0)?)),
            false => rate(prompt, 0),
        };
        let decode = || rate(if estimated { depth } else { 0 }, steps);
        Ok([(prompt > 0).then(prefill).transpose()?, (steps > 0).then(decode).transpose()?])
    }
}

/// The rate of a long prompt's last tokens, from that of as many first tokens and that of the whole.
///
/// A token's time grows in a line with its position, so the whole's mean lies halfway between the
/// two ends. Subtracting the times of two long prompts would mostly measure their noise.
fn rate_at_depth(first: f64, whole: f64) -> f64 {
    1.0 / (2.0 / whole - 1.0 / first).max(1.0 / whole)
}

/// The first JSON array of rows: some builds print a banner before it.
fn rows(stdout: &[u8]) -> Option<Vec<Row>> {
    let mut starts = (0..stdout.len()).filter(|&at| stdout[at] == b'[');
    starts
        .find_map(|at| serde_json::Deserializer::from_slice(&stdout[at..]).into_iter().next()?.ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_at_depth_follows_the_line_and_is_never_above_the_mean() {
        let rate = |tokens: std::ops::Range<u32>| {
            tokens.len() as f64 / tokens.map(|at| 0.004 + 3e-6 * f64::from(at)).sum::<f64>()
        };
        assert!((rate_at_depth(rate(0..512), rate(0..4608)) - rate(4096..4608)).abs() < 1e-6);
        assert_eq!(rate_at_depth(50.0, 128.0), 128.0);
    }
}
