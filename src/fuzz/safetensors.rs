//! Conversion of a folder. The input is the `FILES`, with a NUL after each but the last.

use std::path::Path;

use serde_json::json;

use super::save;
use crate::Result;
use crate::convert::test_support::{Recorder, TinyModel};
use crate::convert::{Target, convert};
use crate::gguf::Gguf;
use crate::text::Tokenizer;
use crate::transfer::Limits;

const FILES: [&str; 5] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "model.safetensors",
];

pub fn run(input: &[u8], folder: &Path) -> Result<()> {
    for (name, bytes) in FILES.iter().zip(input.splitn(FILES.len(), |&byte| byte == 0)) {
        save(folder, name, bytes);
    }
    let (out, limits) = (folder.join("out.gguf"), Limits { memory: None, threads: 1 });
    convert(folder, &out, Target::Q8_0, &limits, &Recorder::default())?;
    let mut gguf = Gguf::open(&out).expect("what was converted can be read");
    Tokenizer::new(&mut gguf.metadata).map(drop)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let rope = json!({"rope_scaling": {
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    }});
    let frame = json!({"post_processor": {
        "type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
    }});
    let sampling =
        json!({"do_sample": true, "temperature": 0.5, "top_k": 3, "eos_token_id": [4, 5]});
    let models = [
        TinyModel::new(1, 2, 2, None).with("config.json", rope).with("tokenizer.json", frame),
        TinyModel::new(1, 2, 2, Some(2)),
    ];
    let input = |model: TinyModel| {
        let files = model.with("generation_config.json", sampling.clone()).files();
        FILES.map(|name| &files[name][..]).join(&0)
    };
    models.map(input).into()
}
