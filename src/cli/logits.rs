//! `logits`: the model's raw output, for comparing with other engines and other settings.

use std::path::PathBuf;

use clap::Args;

use super::load::{self, Load};
use super::out_file::OutFile;
use crate::error::Result;
use crate::generate::{Engine, ModelSpec};

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    load: Load,
    /// Receives float32 [tokens, vocabulary]
    #[arg(value_name = "OUT.npy")]
    out: PathBuf,
    /// The ids to run, as `tokenize` gives them
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', required = true)]
    tokens: Vec<u32>,
    /// With mtp, write the logits of the first draft at each position instead
    #[arg(long, default_value = "none", value_parser = load::DRAFTS)]
    draft: String,
}

impl Logits {
    pub fn execute(self) -> Result<()> {
        let (mut options, of_drafts) = (self.load.options()?, self.draft == "mtp");
        (options.mtp, options.sharing.scores_drafts) = (Some(of_drafts), of_drafts);
        let spec = ModelSpec::open(&self.load.resolve(|model| load::check_fits(model, &options))?)?;
        let plan = load::plan(&spec, &options, Some(self.tokens.len()))?;
        let width = spec.model.vocabulary_len();
        plan.check_prompt(&self.tokens, width)?;
        let mut file = OutFile::create(&self.out, &spec)?;
        file.write(&npy_header(self.tokens.len(), width))?;
        let mut engine = Engine::load(spec, plan)?;
        let write = |logits: &[f32]| file.write(bytemuck::cast_slice(logits));
        if of_drafts {
            engine.score_drafts(&self.tokens, write)
        } else {
            engine.score(&self.tokens, 0, write)
        }?;
        file.commit()
    }
}

/// Version 1.0 of NumPy's format, padded to 128 bytes as NumPy pads it.
fn npy_header(rows: usize, columns: usize) -> Vec<u8> {
    let fields =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{fields:<117}\n").as_bytes()].concat()
}
