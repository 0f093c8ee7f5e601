//! Running the command on a model in a folder of its own.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

use crate::gguf::File;

/// `cuda/verify` runs these tests away from where they were built, from a folder that it names.
fn moved(name: &str) -> Option<PathBuf> {
    std::env::var_os("NIBMUL_TEST_FOLDER").map(|folder| PathBuf::from(folder).join(name))
}

pub fn scratch_folder() -> PathBuf {
    moved("scratch").unwrap_or(env!("CARGO_TARGET_TMPDIR").into())
}

pub fn program() -> PathBuf {
    moved("nibmul").unwrap_or(env!("CARGO_BIN_EXE_nibmul").into())
}

pub struct Fixture {
    folder: tempfile::TempDir,
    pub model: PathBuf,
    /// For the environment of every command.
    pub variables: Vec<(&'static str, OsString)>,
}

impl Fixture {
    /// The model's name has spaces, several scripts and no extension.
    pub fn new(file: &File) -> Self {
        let folder = tempfile::tempdir_in(scratch_folder()).unwrap();
        let model = folder.path().join("mon modèle 模型");
        file.write(&model);
        Self { folder, model, variables: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The first word of `line` is the subcommand, and the model's path goes after it.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(program());
        // A test that names no device is about the CPU, even on a machine with a GPU.
        if !line.contains("--device") {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        command
            .arg(words.next().unwrap())
            .arg(&self.model)
            .args(words)
            .current_dir(self.folder.path());
        command
            .env_remove("NIBMUL_MEMORY")
            .envs(self.variables.clone())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn pipe(&self, line: &str, stdin: &[u8]) -> Output {
        let mut child = self.command(line).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(stdin);
        child.wait_with_output().unwrap()
    }

    pub fn stdout(&self, line: &str) -> String {
        let output = self.pipe(line, b"");
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// What a command that succeeds says on stderr.
    pub fn stderr(&self, line: &str) -> String {
        let output = self.pipe(line, b"");
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{line}: {said}");
        said
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.stdout(&format!("{line} --json"))).unwrap()
    }

    /// Asserts a clean failure whose message holds `expected`, and returns the message.
    pub fn refuses(&self, line: &str, expected: &str) -> String {
        let Output { status, stdout, stderr } = self.pipe(line, b"");
        let message = String::from_utf8(stderr).unwrap();
        assert!(message.starts_with("error: ") && message.contains(expected), "{line}: {message}");
        assert_eq!((status.code(), stdout.len()), (Some(1), 0), "{line}");
        message
    }

    /// The smallest budget for these flags.
    pub fn minimum(&self, flags: &str) -> u64 {
        self.json(&format!("inspect {flags}"))["minimum_memory_bytes"].as_u64().unwrap()
    }

    /// The `.npy` file of the logits after each token.
    pub fn logits(&self, tokens: &[u32], flags: &str) -> Vec<u8> {
        let tokens: Vec<_> = tokens.iter().map(u32::to_string).collect();
        self.stdout(&format!("logits out.npy --tokens {} {flags}", tokens.join(",")));
        std::fs::read(self.path("out.npy")).unwrap()
    }
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}
