//! Embeddings: a text's last hidden states, normed as for the head and pooled into one vector.

use std::sync::Arc;

use crate::error::{Result, fail};
use crate::program::Program;
use crate::sys::{Arena, Pages};
use crate::weights::Catalog;
use crate::weights::disk::{self, Disk};

/// The tokens whose states make the vector.
#[derive(Clone, Copy)]
pub enum Pooling {
    Mean,
    First,
    Last,
}

/// The RMSNorm before a model's head, for the host to apply to its hidden states.
pub struct FinalNorm {
    pub weights: Vec<f32>,
    pub epsilon: f32,
}

impl FinalNorm {
    /// `None` if the hidden state is several streams.
    pub fn read(program: &Program, catalog: &Catalog) -> Result<Option<Self>> {
        let Some(norm) = program.final_norm() else { return Ok(None) };
        let weights = catalog.vectors[norm.weight.0].load(|extent, values| {
            let bytes = disk::buffer_bytes(extent.bytes());
            let mut buffer = Arena::allocate(Pages::Small, |arena| arena.take(bytes))?;
            Disk::open(&catalog.shards[extent.shard])?.read_values(&mut buffer, extent, values)
        })?;
        Ok(Some(Self { weights, epsilon: norm.epsilon }))
    }
}

pub struct Embedder {
    pooling: Pooling,
    norm: FinalNorm,
}

impl Embedder {
    pub fn new(program: &Program, catalog: &Catalog, pooling: Pooling) -> Result<Self> {
        let Some(norm) = FinalNorm::read(program, catalog)? else {
            fail!(Unsupported, "nibmul does not implement embeddings for this architecture");
        };
        Ok(Self { pooling, norm })
    }

    pub fn width(&self) -> usize {
        self.norm.weights.len()
    }
}

/// One text's vector as it grows. The states are added in order, so batches change no bit.
pub struct Pooler {
    embedder: Arc<Embedder>,
    sum: Vec<f64>,
    count: usize,
}

impl Pooler {
    pub fn new(embedder: Arc<Embedder>) -> Self {
        Self { sum: vec![0.0; embedder.width()], count: 0, embedder }
    }

    /// Whether the state at `position` counts, in a text of `len` tokens.
    pub fn wants(&self, position: usize, len: usize) -> bool {
        match self.embedder.pooling {
            Pooling::Mean => true,
            Pooling::First => position == 0,
            Pooling::Last => position + 1 == len,
        }
    }

    pub fn add(&mut self, hidden: &[f32]) {
        let squares: f64 = hidden.iter().map(|&x| f64::from(x) * f64::from(x)).sum();
        let rms = (squares / hidden.len() as f64 + f64::from(self.embedder.norm.epsilon)).sqrt();
        self.sum.iter_mut().zip(hidden).for_each(|(sum, &x)| *sum += f64::from(x) / rms);
        self.count += 1;
    }

    pub fn finish(self) -> Vec<f32> {
        let pooled = |(sum, &weight)| (sum / self.count as f64 * f64::from(weight)) as f32;
        self.sum.iter().zip(&self.embedder.norm.weights).map(pooled).collect()
    }
}
