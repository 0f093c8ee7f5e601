//! What the targets in `fuzz/` run. They live here to reach the crate's private parts.
//!
//! Each has `seeds`, which are small valid inputs, and `run`, which takes an input and an empty
//! folder. An error is a good outcome. A panic, a hang or a large allocation is a finding.

#![allow(missing_docs, reason = "no part of the library's API")]

pub mod chat;
pub mod family;
pub mod gguf;
pub mod model;
mod presets;
pub mod reply;
pub mod safetensors;
pub mod tokenizer;

use std::path::{Path, PathBuf};

use crate::gguf::{Metadata, TensorInfo, Writer};
use crate::{Error, Options, Result, Session};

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

/// Opens a model with `spare` steps of 2 KiB above its smallest budget, or with none if that is 0.
fn open(path: &Path, mut options: Options, spare: u8) -> Result<Session> {
    if let Some(steps) = u64::from(spare).checked_sub(1) {
        options.memory = Some(0);
        match Session::open(path, &options).expect_err("nothing runs in no memory") {
            Error::BudgetTooSmall { minimum, .. } => options.memory = Some(minimum + (steps << 11)),
            error => return Err(error),
        }
    }
    let session = Session::open(path, &options);
    assert!(!matches!(session, Err(Error::BudgetTooSmall { .. })), "the minimum was refused");
    session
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

    tests!(chat, family, gguf, model, reply, safetensors, tokenizer);
}
