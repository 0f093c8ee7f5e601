//! All that is known of a model before any weight is read.

use std::path::Path;
use std::sync::Arc;

use super::vocabulary::Vocabulary;
use super::{Penalties, Sampling};
use crate::error::{Error, Result};
use crate::gguf::Gguf;
use crate::model::{Model, MtpBlock};
use crate::setting::Setting;
use crate::text::Tokenizer;
use crate::weights::Catalog;

pub struct ModelSpec {
    pub model: Model,
    pub catalog: Catalog,
    /// The MTP block with the whole head and with a quarter of it, or why the model cannot draft so.
    pub mtp: Result<[Arc<MtpBlock>; 2], String>,
    pub vocabulary: Vocabulary,
    /// The file's own defaults.
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// The most memory that the header and the tokenizer take.
    pub header_bytes: u64,
}

impl ModelSpec {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Gguf::open(path)?)
    }

    pub fn new(gguf: Gguf) -> Result<Self> {
        Self::or_obstacles(gguf).map_err(|mut obstacles| obstacles.swap_remove(0))
    }

    /// On failure, the first fault of each part: the model, the tokenizer and the sampling.
    pub fn or_obstacles(Gguf { mut metadata, tensors, shards }: Gguf) -> Result<Self, Vec<Error>> {
        // A tensor's name, shape and handles in all the lists that hold them, and its share of the
        // program and of a device's steps.
        const PER_TENSOR: usize = 1536;
        let header_bytes =
            metadata.heap_bytes() + Tokenizer::peak_bytes(&metadata) + PER_TENSOR * tensors.len();
        let block = |head_share| {
            let catalog = Catalog::new(MtpBlock::tensors(&tensors), shards.clone());
            MtpBlock::new(&metadata, catalog, head_share).map(Arc::new).map_err(|it| it.to_string())
        };
        let mtp = block(1).and_then(|whole| Ok([whole, block(4)?]));
        let mut catalog = Catalog::new(tensors, shards);
        let (model, vocabulary, (sampling, penalties)) = match (
            Model::new(&metadata, &mut catalog),
            Vocabulary::new(&mut metadata),
            Sampling::of_model(&metadata).and_then(|it| Ok((it, Penalties::of_model(&metadata)?))),
        ) {
            (Ok(model), Ok(vocabulary), Ok(sampling)) => (model, vocabulary, sampling),
            (model, vocabulary, sampling) => {
                return Err([model.err(), vocabulary.err(), sampling.err()]
                    .into_iter()
                    .flatten()
                    .collect());
            }
        };
        let (tokens, rows) = (vocabulary.tokenizer.vocabulary_len(), model.vocabulary_len());
        if tokens != rows {
            let problem = format!("the model has {tokens} tokens but {rows} embeddings");
            return Err(vec![Error::InvalidModel(problem)]);
        }
        Ok(Self {
            model,
            catalog,
            mtp,
            vocabulary,
            sampling,
            penalties,
            header_bytes: header_bytes as u64,
        })
    }

    /// All that could make the answers wrong with this `context`. Each is one line.
    pub fn warnings(&self, context: usize) -> Vec<String> {
        let mut warnings =
            [&self.model.warnings[..], self.vocabulary.tokenizer.warnings()].concat();
        if context > self.model.context {
            warnings.push(format!(
                "the context is {context} tokens, but the model was trained for {}, so its answers \
                 may get worse beyond that: see {}",
                self.model.context,
                Setting::Context
            ));
        }
        warnings
    }

    /// The most that the process holds before anything is loaded.
    pub fn idle_bytes(&self) -> u64 {
        super::plan::PROGRAM_BYTES + self.header_bytes
    }

    /// The bytes of the experts that one token uses.
    pub fn expert_bytes(&self) -> u64 {
        self.model.program.moes().map(|moe| (moe.used * moe.weights.expert_bytes()) as u64).sum()
    }

    /// The bytes of all the matrices that one token is multiplied by.
    pub fn token_bytes(&self) -> u64 {
        self.catalog.dense.iter().map(|matrix| matrix.bytes() as u64).sum::<u64>()
            + self.expert_bytes()
    }
}
