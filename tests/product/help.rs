//! What the command says about itself.

use std::process::Command;

use crate::program::program;

fn stdout(arguments: &[&str]) -> String {
    let output = Command::new(program()).args(arguments).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_gives_its_version_and_examples() {
    assert_eq!(stdout(&["--version"]), format!("nibmul {}\n", env!("CARGO_PKG_VERSION")));
    assert!(stdout(&["--help"]).contains("Examples:\n  nibmul run hf:"));
    assert!(stdout(&["help", "pull"]).contains("Examples:\n  nibmul pull hf:"));
}

#[test]
fn completions_offer_only_what_the_help_shows() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = stdout(&["completions", shell]);
        assert!(script.contains("perplexity") && script.contains("gpu-memory"), "{shell}");
        assert!(!script.contains("worker") && !script.contains("replay"), "{shell}");
    }
}
