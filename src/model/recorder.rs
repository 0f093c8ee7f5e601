//! What an architecture writes its forward pass with.
//!
//! A [`Recorder`] finds tensors by name, checks their shapes, and appends operations to the
//! program. `attention.rs`, `delta_net.rs` and `feed_forward.rs` add the blocks that families share.

use super::keys::Keys;
use crate::error::Result;
use crate::program::{Norm, Program, ProgramBuilder, Rope, Value};
use crate::weights::{Catalog, Extent, Found, Vector};

/// A forward pass, from the embeddings to the logits that it returns.
pub type Forward = fn(&mut Recorder<'_>) -> Result<Value>;

/// Inside [`Recorder::layers`], tensors are named without `blk.N.`, and a key that has a value for
/// each layer gives this layer's.
pub struct Recorder<'a> {
    pub keys: &'a Keys<'a>,
    /// Records the operations that need no tensor, or whose tensors were found already.
    pub ops: ProgramBuilder,
    /// The width of the residual, which llama.cpp calls `n_embd`.
    pub width: usize,
    pub layer_count: usize,
    /// The layer that is being recorded, counted from 0.
    pub layer: usize,
    /// That of every RMSNorm.
    pub epsilon: f32,
    /// Whether the keys `swiglu_clamp_*` limit the gate and the up projection, as in DeepSeek-V4.
    pub clamps_swiglu: bool,
    pub(super) catalog: &'a mut Catalog,
    /// As the `rope.*` keys describe it.
    pub rope: Rope,
    prefix: String,
    residual_scale: f32,
    pub(super) embeddings: Extent,
}

impl<'a> Recorder<'a> {
    pub(super) fn record(
        keys: &'a Keys<'a>,
        catalog: &'a mut Catalog,
        layer_count: usize,
        rope: Rope,
        forward: impl FnOnce(&mut Recorder<'_>) -> Result<Value>,
    ) -> Result<Program> {
        let width = keys.size("embedding_length", 0)?;
        // Nemotron's files give their RMSNorms' epsilon under the name of a LayerNorm's.
        let names = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
        let is_given = |key: &&str| keys.metadata.value(&keys.name(key)).is_some();
        let epsilon_key = names.into_iter().find(is_given).unwrap_or(names[0]);
        let mut recorder = Self {
            keys,
            ops: ProgramBuilder::default(),
            width,
            layer_count,
            layer: 0,
            epsilon: keys.required_factor(epsilon_key, 0.0)?,
            embeddings: catalog.embeddings("token_embd.weight", width)?,
            clamps_swiglu: false,
            catalog,
            rope,
            prefix: String::new(),
            residual_scale: keys.factor("residual_scale", 1.0)?,
        };
        let logits = forward(&mut recorder)?;
        Ok(recorder.ops.finish(logits))
    }

    /// A key that must be a positive integer.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.keys.size(key, self.layer)
    }

    /// The same, where zero and absence are both `None`.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.keys.optional_size(key, self.layer)
    }

    /// The name that a tensor has in the file.
    pub(super) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Whether the file has a tensor, such as `ffn_gate_inp.weight`, that nothing has used yet.
    pub fn has(&self, name: &str) -> bool {
        self.catalog.contains(&self.full_name(name))
    }

    /// Lets the file have a tensor that plays no part in the model.
    pub fn skip(&mut self, name: &str) {
        self.catalog.skip(&self.full_name(name));
    }

    /// A table whose rows are `width` wide, for [`ProgramBuilder::lookup`].
    pub fn table(&mut self, name: &str, width: usize) -> Result<Extent> {
        self.catalog.table(&self.full_name(name), width)
    }

    pub fn vocabulary_len(&self) -> usize {
        self.embeddings.rows
    }

    /// A small tensor, such as `ssm_norm.weight`. Its `shape` starts with the length of a row.
    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        self.catalog.vector(&self.full_name(name), shape)
    }

    /// The RMSNorm whose weights are `STEM.weight`, for an operation that has one built in.
    pub fn norm(&mut self, stem: &str, width: usize) -> Result<Norm> {
        Ok(Norm {
            weight: self.vector(&format!("{stem}.weight"), &[width])?,
            epsilon: self.epsilon,
        })
    }

    /// Each token's embedding, times `scale`. The key `embedding_scale` overrides that.
    pub fn embed(&mut self, scale: f32) -> Result<Value> {
        Ok(self.ops.embed(self.embeddings, self.keys.factor("embedding_scale", scale)?))
    }

    /// Passes the residual through every layer in turn.
    pub fn layers(
        &mut self,
        mut residual: Value,
        mut layer: impl FnMut(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.layer_count {
            self.enter_layer(index);
            residual = layer(self, residual)?;
        }
        (self.layer, self.prefix) = (0, String::new());
        Ok(residual)
    }

    pub(super) fn enter_layer(&mut self, index: usize) {
        (self.layer, self.prefix) = (index, format!("blk.{index}."));
    }

    /// Records something of a layer with tensors that belong to the whole model.
    pub fn outside_layers<R>(&mut self, record: impl FnOnce(&mut Self) -> R) -> R {
        let prefix = std::mem::take(&mut self.prefix);
        let result = record(self);
        self.prefix = prefix;
        result
    }

    /// `x / rms(x) * STEM.weight`.
    pub fn rms_norm(&mut self, x: Value, stem: &str) -> Result<Value> {
        self.grouped_rms_norm(x, stem, 1)
    }

    /// The same, where each of some equal `groups` of `x` has its own root mean square.
    pub fn grouped_rms_norm(&mut self, x: Value, stem: &str, groups: usize) -> Result<Value> {
        let norm = self.norm(stem, x.width)?;
        Ok(self.ops.rms_norm(x, norm, groups))
    }

    /// The same for groups that are as wide as the weights, which they share.
    pub fn rms_norm_by_head(&mut self, x: Value, stem: &str, heads: usize) -> Result<Value> {
        let norm = self.norm(stem, x.width / heads)?;
        Ok(self.ops.rms_norm(x, norm, heads))
    }

    /// The same without weights.
    pub fn unweighted_rms_norm(&mut self, x: Value, groups: usize) -> Value {
        let norm = Norm { weight: self.catalog.ones(x.width / groups), epsilon: self.epsilon };
        self.ops.rms_norm(x, norm, groups)
    }

    /// `STEM.weight * x`, plus `STEM.bias` if the file has one. The result is `width` wide.
    pub fn linear(&mut self, x: Value, stem: &str, width: usize) -> Result<Value> {
        self.split_linear(x, stem, [width]).map(|[product]| product)
    }

    /// Multiplies each of the `heads` of `x` by its own matrix in `STEM.weight`, which gives a head
    /// of `size`.
    pub fn linear_by_head(
        &mut self,
        x: Value,
        stem: &str,
        heads: usize,
        size: usize,
    ) -> Result<Value> {
        let stack = self.matrix(stem, &[x.width / heads, size, heads])?;
        Ok(self.multiply(x, stack))
    }

    /// Finds `STEM.weight` without using it yet. Its `shape` starts with the length of a row.
    pub fn matrix(&mut self, stem: &str, shape: &[usize]) -> Result<Found> {
        self.catalog.find_unbiased(&self.full_name(stem), shape)
    }

    /// A [`Self::linear`] of `x` whose result is cut into parts of these `widths`.
    pub fn split_linear<const N: usize>(
        &mut self,
        x: Value,
        stem: &str,
        widths: [usize; N],
    ) -> Result<[Value; N]> {
        let matrices = self.catalog.find(&self.full_name(stem), x.width, widths)?;
        Ok(matrices.map(|matrix| self.multiply(x, matrix)))
    }

    /// A [`Self::linear`] of `x` for each stem and width in `parts`. A file may instead hold all
    /// their rows, in that order, in the one tensor `merged`.
    pub fn linears<const N: usize>(
        &mut self,
        x: Value,
        merged: &str,
        parts: [(&str, usize); N],
    ) -> Result<[Value; N]> {
        if self.has(&format!("{merged}.weight")) {
            return self.split_linear(x, merged, parts.map(|(_, width)| width));
        }
        let mut products = [x; N];
        for (product, (stem, width)) in products.iter_mut().zip(parts) {
            *product = self.linear(x, stem, width)?;
        }
        Ok(products)
    }

    /// The matrix takes its place in the order of weight streaming as it takes one in the program.
    pub fn multiply(&mut self, x: Value, matrix: Found) -> Value {
        self.ops.linear(x, self.catalog.add_dense(matrix))
    }

    /// `residual + branch`. The key `residual_scale` multiplies the branch.
    pub fn add(&mut self, residual: Value, branch: Value) -> Value {
        self.ops.add(residual, branch, self.residual_scale)
    }

    /// The final norm and the [`Self::logits`].
    pub fn lm_head(&mut self, residual: Value) -> Result<Value> {
        self.ops.start_head(residual);
        let x = self.rms_norm(residual, "output_norm")?;
        self.logits(x)
    }

    /// Applies any `final_logit_softcapping`.
    pub fn soft_cap_logits(&mut self, logits: Value) -> Result<Value> {
        let cap = self.keys.factor("final_logit_softcapping", 0.0)?;
        Ok(if cap > 0.0 { self.ops.soft_cap(logits, cap) } else { logits })
    }

    /// The logits, which the key `logit_scale` divides. A file without `output.weight` has tied
    /// embeddings, which serve as that matrix too.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        let logits = match self.has("output.weight") {
            true => self.linear(x, "output", self.embeddings.rows)?,
            false => self.multiply(x, self.embeddings.into()),
        };
        Ok(self.ops.scale(logits, 1.0 / self.keys.factor("logit_scale", 1.0)?))
    }
}
