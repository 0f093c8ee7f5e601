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
        let by_difference = depth > 0 && !self.knows_depth;
        let mut flags = format!("-t {threads} -r 1 -o json ");
        flags += &match (by_difference, depth) {
            (false, 0) => format!("-p {prompt} -n {steps}"),
            (false, _) => format!("-p {prompt} -n {steps} -d {depth}"),
            (true, _) if prompt == 0 => "-p 0 -n 0".into(),
            (true, _) => format!("-p {depth},{} -n 0", depth + prompt),
        };
        if by_difference && steps > 0 {
            flags += &format!(" -gp {depth},{steps}");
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
        let seconds = |tokens: usize| rate(tokens, 0).map(|rate| tokens as f64 / rate);
        let prefill = || match by_difference {
            true => Ok(prompt as f64 / (seconds(depth + prompt)? - seconds(depth)?)),
            false => rate(prompt, 0),
        };
        let decode = || rate(if by_difference { depth } else { 0 }, steps);
        Ok([(prompt > 0).then(prefill).transpose()?, (steps > 0).then(decode).transpose()?])
    }
}

/// The first JSON array of rows: some builds print a banner before it.
fn rows(stdout: &[u8]) -> Option<Vec<Row>> {
    let mut starts = (0..stdout.len()).filter(|&at| stdout[at] == b'[');
    starts
        .find_map(|at| serde_json::Deserializer::from_slice(&stdout[at..]).into_iter().next()?.ok())
}
