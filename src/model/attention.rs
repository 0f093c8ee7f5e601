//! Recording grouped-query attention (GQA) from the usual keys and tensors.

use nibmul_kernels::{KvHead, Pairing};

use super::recorder::Recorder;
use crate::error::{Result, fail};
use crate::program::{Attention, Compressor, Indexer, QkNorm, Rope, Temperature, Value};

impl Recorder<'_> {
    /// This layer's attention as the `attention.*` and `rope.*` keys describe it, with no QK-norm,
    /// sliding window or gate. An architecture then changes the fields in which it differs.
    pub fn attention_params(&self, pairing: Pairing) -> Result<Attention> {
        self.attention_params_with("", Rope { pairing, ..self.rope })
    }

    /// The same with another RoPE, and with a `suffix` on the keys for the size of a head.
    pub fn attention_params_with(&self, suffix: &str, rope: Rope) -> Result<Attention> {
        let heads = self.size("attention.head_count")?;
        let kv_heads = self.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        let head_size = self.optional_size(&format!("attention.key_length{suffix}"))?;
        let head_size = head_size.unwrap_or(self.width / heads);
        if !heads.is_multiple_of(kv_heads) {
            fail!(
                InvalidModel,
                "the model's {heads} query heads cannot share {kv_heads} key heads"
            );
        }
        check_head(head_size, KvHead::MAX_SIZE, Some(&rope))?;
        self.keys.expect(&format!("attention.value_length{suffix}"), &[head_size as f32])?;
        let scale = self.keys.factor("attention.scale", 1.0 / (head_size as f32).sqrt())?;
        Ok(Attention { rope: Some(rope), ..Attention::plain(heads, kv_heads, head_size, scale) })
    }

    /// This layer's sliding window, if it has one. The file's pattern is a flag for each layer, or
    /// a period whose last layer sees everything.
    pub fn sliding_window(&self, usual_period: u32) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(window) = self.optional_size("attention.sliding_window")? else { return Ok(None) };
        let is_local = if self.keys.per_layer(PATTERN).is_some() {
            self.keys.optional_flag(PATTERN, self.layer)? == Some(true)
        } else {
            // In llama.cpp, a period of 0 means that no layer is global.
            let period = self.keys.get::<u32>(PATTERN)?.unwrap_or(usual_period);
            !(self.layer + 1).is_multiple_of(period as usize)
        };
        Ok(is_local.then_some(window))
    }

    /// The growth of the queries with their position, whose period is in the key `period`.
    pub fn temperature(&self, period: &str) -> Result<Option<Temperature>> {
        let scale = self.keys.factor("attention.temperature_scale", 0.0)?;
        (scale > 0.0).then(|| Ok(Temperature { scale, period: self.size(period)? })).transpose()
    }

    /// The norms `attn_q_norm` and `attn_k_norm`, which all heads share.
    pub fn qk_norm(&mut self, attention: &Attention) -> Result<QkNorm> {
        let query = self.vector("attn_q_norm.weight", &[attention.head_size])?;
        let key = self.vector("attn_k_norm.weight", &[attention.head_size])?;
        Ok(QkNorm { query, key, values: false, epsilon: self.epsilon })
    }

    /// The projections `attn_q`, `attn_k` and `attn_v` of `x`, which may be merged in `attn_qkv`.
    pub fn qkv(&mut self, x: Value, attention: &Attention) -> Result<[Value; 3]> {
        let [q, k, v] = attention.qkv_widths();
        self.linears(x, "attn_qkv", [("attn_q", q), ("attn_k", k), ("attn_v", v)])
    }

    /// DeepSeek's lightning indexer, without its projections, for `top_blocks` of pooled keys.
    pub fn lightning_indexer_params(&self, top_blocks: usize) -> Result<Indexer> {
        let (heads, head_size) = (
            self.size("attention.indexer.head_count")?,
            self.size("attention.indexer.key_length")?,
        );
        check_head(head_size, KvHead::MAX_SIZE, None)?;
        Ok(Indexer { heads, head_size, top_blocks, norm: None, rope: None })
    }

    /// Pools blocks of `values` by the gates that `STEM_gate` projects from `x`.
    pub fn compress(
        &mut self,
        [x, values]: [Value; 2],
        stem: &str,
        ratio: usize,
        series: usize,
    ) -> Result<Value> {
        let gates = self.linear(x, &format!("{stem}_gate"), values.width)?;
        let biases = self.vector(&format!("{stem}_ape.weight"), &[values.width, ratio])?;
        Ok(self.ops.compress([values, gates], Compressor { ratio, series, biases }))
    }

    /// Applies any QK-norm and RoPE, appends to the KV cache, and attends to it.
    pub fn attention(&mut self, qkv: [Value; 3], attention: Attention) -> Value {
        self.ops.attention(qkv, attention, None)
    }
}

/// Refuses a size of head that the kernels cannot take, or that its RoPE does not fit in.
pub(super) fn check_head(size: usize, most: usize, rope: Option<&Rope>) -> Result<()> {
    let (step, rotated) = (KvHead::SIZE_STEP, rope.map_or(size, |rope| rope.dimensions));
    if !(1..=most).contains(&size) || !size.is_multiple_of(step) {
        fail!(
            Unsupported,
            "the model's heads have size {size}; nibmul needs a multiple of {step} up to {most}"
        );
    }
    if !(2..=size).contains(&rotated) || !rotated.is_multiple_of(2) {
        fail!(InvalidModel, "RoPE cannot rotate {rotated} dimensions of a head of {size}");
    }
    Ok(())
}
