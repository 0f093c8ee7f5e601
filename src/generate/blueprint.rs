//! All that is known of a model before any weight is read.

use std::path::Path;

use super::Sampling;
use super::vocabulary::Vocabulary;
use crate::error::{Result, fail};
use crate::gguf::Gguf;
use crate::model::Model;
use crate::text::Tokenizer;
use crate::weights::Catalog;

pub struct Blueprint {
    pub model: Model,
    pub catalog: Catalog,
    pub vocabulary: Vocabulary,
    /// The file's own defaults.
    pub sampling: Sampling,
    /// The most memory that the header and the tokenizer take.
    pub header_bytes: u64,
}

impl Blueprint {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Gguf::open(path)?)
    }

    pub fn new(Gguf { mut metadata, tensors, shards }: Gguf) -> Result<Self> {
        // A tensor's name, shape and handles, in all the lists that hold them.
        const PER_TENSOR: usize = 768;
        let header_bytes =
            metadata.heap_bytes() + Tokenizer::peak_bytes(&metadata) + PER_TENSOR * tensors.len();
        let mut catalog = Catalog::new(tensors, shards);
        let model = Model::new(&metadata, &mut catalog)?;
        let vocabulary = Vocabulary::new(&mut metadata)?;
        let (tokens, rows) = (vocabulary.tokenizer.vocabulary_len(), model.vocabulary_len());
        if tokens != rows {
            fail!(InvalidModel, "the model has {tokens} tokens but {rows} embeddings");
        }
        Ok(Self {
            model,
            catalog,
            vocabulary,
            sampling: Sampling::of_model(&metadata)?,
            header_bytes: header_bytes as u64,
        })
    }

    /// The most that the process holds before anything is loaded.
    pub fn idle_bytes(&self) -> u64 {
        super::plan::PROGRAM_BYTES + self.header_bytes
    }

    /// The bytes of the experts that one token uses.
    pub fn expert_bytes(&self) -> u64 {
        self.model
            .mixtures()
            .map(|mixture| (mixture.used * mixture.bank.expert_bytes()) as u64)
            .sum()
    }

    /// The bytes of all the matrices that one token is multiplied by.
    pub fn token_bytes(&self) -> u64 {
        self.catalog.dense.iter().map(|matrix| matrix.bytes() as u64).sum::<u64>()
            + self.expert_bytes()
    }
}
