//! Joins libFuzzer to the targets in `nibmul::fuzz`.

use std::fs;
use std::path::Path;

/// Defines the fuzz target for the module of this name.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(stringify!($name), nibmul::fuzz::$name::seeds()),
            |input: &[u8]| {
                let folder = tempfile::tempdir().unwrap();
                _ = nibmul::fuzz::$name::run(input, folder.path());
            }
        );
    };
}

/// Puts the seeds where `cargo fuzz run` looks for its corpus.
pub fn sow(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}
