//! Multi-token prediction (MTP): one more layer, which guesses the token after the next.
//!
//! Its row for a position takes that position's token, and the hidden state of the position before.
//! A first draft gets the model's state after its final norm, and a later draft the block's own.

use super::keys::Keys;
use super::recorder::Recorder;
use super::{architectures, count_blocks, rope};
use crate::error::{Result, fail};
use crate::gguf::{Metadata, TensorInfo};
use crate::program::{Norm, Program, Value};
use crate::weights::Catalog;

/// A file's MTP block, as a program of its own.
pub struct MtpBlock {
    pub program: Program,
    pub catalog: Catalog,
}

impl std::fmt::Debug for MtpBlock {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "MtpBlock with {} logits", self.program.logits.width)
    }
}

impl MtpBlock {
    /// The tensors that a block could use: none, unless the file has one.
    pub fn tensors(all: &[TensorInfo]) -> Vec<TensorInfo> {
        let blocks = all.iter().filter_map(|it| it.name.strip_suffix("nextn.eh_proj.weight"));
        // A draft uses only the first block, and real files have at most a few.
        let blocks: Vec<_> = blocks.take(8).collect();
        let is_used =
            |name: &str| !name.starts_with("blk.") || blocks.iter().any(|it| name.starts_with(it));
        all.iter().filter(|it| !blocks.is_empty() && is_used(&it.name)).cloned().collect()
    }

    /// Its head has only the first part in so many of the vocabulary.
    pub fn new(metadata: &Metadata, mut catalog: Catalog, head_share: usize) -> Result<Self> {
        let (architecture, _) = architectures::find(metadata)?;
        let keys = Keys::new(metadata, architecture);
        let (layers, after) = count_blocks(&keys, &catalog)?;
        let is_there =
            !after.is_empty() && catalog.contains(&format!("blk.{layers}.nextn.eh_proj.weight"));
        let Some(forward) = architectures::find_mtp(architecture).filter(|_| is_there) else {
            fail!(Unsupported, "the model has no MTP block to draft with");
        };
        let context =
            keys.get::<u32>("context_length")?.filter(|&tokens| tokens > 0).unwrap_or(u32::MAX);
        let rope = rope::read_rope(&keys, &mut catalog, layers, context as usize, &mut Vec::new())?;
        let program = Recorder::record(&keys, &mut catalog, layers, rope, |p| {
            p.enter_layer(layers);
            let x = forward(p)?;
            p.mtp_logits(x, head_share)
        })?;
        if program.recurrent_ops().next().is_some() {
            fail!(Unsupported, "nibmul cannot draft with an MTP block that has a recurrent state");
        }
        Ok(Self { program, catalog })
    }
}

impl Recorder<'_> {
    /// Whether the layer that is being recorded is an MTP block.
    pub fn is_mtp(&self) -> bool {
        self.layer >= self.layer_count
    }

    /// The block's residual: a projection of its token's embedding beside the hidden state. If that
    /// is several `streams`, each is projected by itself.
    pub fn mtp_input(&mut self, streams: usize) -> Result<Value> {
        const OWN_TABLE: &str = "nextn.embed_tokens.weight";
        let embeddings = match self.has(OWN_TABLE) {
            true => {
                let table = self.catalog.embeddings(&self.full_name(OWN_TABLE), self.width)?;
                if table.rows != self.vocabulary_len() {
                    fail!(
                        InvalidModel,
                        "tensor {} has {} rows",
                        self.full_name(OWN_TABLE),
                        table.rows
                    );
                }
                self.ops.embed(table, 1.0)
            }
            false => self.embed(1.0)?,
        };
        let hidden = self.ops.input(streams * self.width);
        let embeddings = self.rms_norm(embeddings, "nextn.enorm")?;
        // The streams share the norm's weights or each has its own, in a tensor of any shape.
        let name = self.full_name("nextn.hnorm.weight");
        let fits =
            |shape: &Vec<usize>| [self.width, hidden.width].contains(&shape.iter().product());
        let shape = self.catalog.shape_of(&name).filter(fits).unwrap_or(vec![self.width]);
        let norm = Norm { weight: self.catalog.vector(&name, &shape)?, epsilon: self.epsilon };
        let hidden = self.ops.rms_norm(hidden, norm, streams);

        let matrix = self.matrix("nextn.eh_proj", &[2 * self.width, self.width])?;
        let (matrix, mut residual) = (self.catalog.add_dense(matrix), None);
        for start in (0..hidden.width).step_by(self.width) {
            let both = self.ops.concat(
                1,
                embeddings.columns(0, self.width),
                hidden.columns(start, self.width),
            );
            let stream = self.ops.linear(both, matrix);
            residual = Some(residual.map_or(stream, |others| self.ops.join(others, stream)));
        }
        Ok(residual.expect("there is a stream"))
    }

    /// The block's last norm, which is the model's if it has none of its own.
    pub fn mtp_norm(&mut self, x: Value) -> Result<Value> {
        if self.has("nextn.shared_head_norm.weight") {
            return self.rms_norm(x, "nextn.shared_head_norm");
        }
        self.outside_layers(|p| p.rms_norm(x, "output_norm"))
    }

    /// The usual block: one `layer`, whose normed output both the head and the next draft take.
    pub fn mtp_block(&mut self, layer: fn(&mut Self, Value) -> Result<Value>) -> Result<Value> {
        let residual = self.mtp_input(1)?;
        let residual = layer(self, residual)?;
        let x = self.mtp_norm(residual)?;
        self.ops.start_head(x);
        Ok(x)
    }

    fn mtp_logits(&mut self, x: Value, head_share: usize) -> Result<Value> {
        let shape = [self.width, self.vocabulary_len()];
        let head = match (
            self.has("nextn.shared_head_head.weight"),
            self.catalog.contains("output.weight"),
        ) {
            (true, _) => self.matrix("nextn.shared_head_head", &shape)?,
            (false, true) => self.catalog.find_unbiased("output", &shape)?,
            (false, false) => self.embeddings.into(),
        };
        Ok(self.multiply(x, head.slice(0, shape[1].div_ceil(head_share))))
    }
}
