//! Records the commit, for benchmark receipts.

use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(fuzzing)");
    println!("cargo::rerun-if-changed=src");
    if std::path::Path::new(".git").exists() {
        println!("cargo::rerun-if-changed=kernels/src");
        let git =
            Command::new("git").args(["describe", "--always", "--dirty", "--abbrev=12"]).output();
        if let Some(output) = git.ok().filter(|output| output.status.success()) {
            println!(
                "cargo::rustc-env=NIBMUL_COMMIT={}",
                String::from_utf8_lossy(&output.stdout).trim()
            );
        }
    }
}
