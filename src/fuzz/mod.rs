//! What the targets in `fuzz/` run. They live here to reach the crate's private parts.
//!
//! Each has `seeds`, which are small valid inputs, and `run`, which takes an input and an empty
//! folder. An error is a good outcome. A panic, a hang or a large allocation is a finding.

#![allow(missing_docs, reason = "no part of the library's API")]

pub mod gguf;
pub mod model;
pub mod safetensors;
pub mod tokenizer;

use std::path::{Path, PathBuf};

use crate::gguf::{Metadata, TensorInfo, Writer};

/// A GGUF file in which every weight's byte is `fill`.
fn encode(metadata: &Metadata, tensors: &[TensorInfo], fill: u8) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, tensors).unwrap();
    tensors.iter().for_each(|tensor| writer.write(&vec![fill; tensor.bytes as usize]).unwrap());
    writer.finish().unwrap()
}

fn save(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder.join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// A seed that is refused would leave the fuzzer at the door.
#[cfg(test)]
mod every_seed_is_accepted {
    macro_rules! tests {
        ($($target:ident),*) => {$(
            #[test]
            fn $target() {
                for seed in super::$target::seeds() {
                    super::$target::run(&seed, tempfile::tempdir().unwrap().path()).unwrap();
                }
            }
        )*};
    }

    tests!(gguf, model, safetensors, tokenizer);
}
