//! Recording grouped-query attention (GQA) from the usual keys and tensors.

use nibmul_kernels::{KvHead, Pairing};

use super::recorder::Recorder;
use crate::error::{Result, fail};
use crate::program::{Attention, QkNorm, Rope, Value};

impl Recorder<'_> {
    /// This layer's attention as the `attention.*` and `rope.*` keys describe it, with no QK-norm,
    /// sliding window or gate. An architecture then changes the fields in which it differs.
    pub fn attention_params(&self, pairing: Pairing) -> Result<Attention> {
        let heads = self.size("attention.head_count")?;
        let kv_heads = self.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        let head_size = self.optional_size("attention.key_length")?.unwrap_or(self.width / heads);
        if !heads.is_multiple_of(kv_heads) {
            fail!(
                InvalidModel,
                "the model's {heads} query heads cannot share {kv_heads} key heads"
            );
        }
        let (step, most) = (KvHead::SIZE_STEP, KvHead::MAX_SIZE);
        if !(1..=most).contains(&head_size) || !head_size.is_multiple_of(step) {
            fail!(
                Unsupported,
                "the model's heads have size {head_size}; nibmul needs a multiple of {step} up to {most}"
            );
        }
        self.keys.expect("attention.value_length", &[head_size as f32])?;
        let rotated = self.rope.dimensions;
        if !(2..=head_size).contains(&rotated) || !rotated.is_multiple_of(2) {
            fail!(InvalidModel, "RoPE cannot rotate {rotated} dimensions of a head of {head_size}");
        }
        Ok(Attention {
            heads,
            kv_heads,
            head_size,
            scale: self.keys.factor("attention.scale", 1.0 / (head_size as f32).sqrt())?,
            qk_norm: None,
            rope: Some(Rope { pairing, ..self.rope }),
            window: None,
            gated: false,
        })
    }

    /// The norms `attn_q_norm` and `attn_k_norm`, which all heads share.
    pub fn qk_norm(&mut self, attention: &Attention) -> Result<QkNorm> {
        let query = self.vector("attn_q_norm.weight", &[attention.head_size])?;
        let key = self.vector("attn_k_norm.weight", &[attention.head_size])?;
        Ok(QkNorm { query, key, epsilon: self.epsilon })
    }

    /// The projections `attn_q`, `attn_k` and `attn_v` of `x`, which may be merged in `attn_qkv`.
    pub fn qkv(&mut self, x: Value, attention: &Attention) -> Result<[Value; 3]> {
        let [q, k, v] = attention.qkv_widths();
        self.linears(x, "attn_qkv", [("attn_q", q), ("attn_k", k), ("attn_v", v)])
    }

    /// Applies any QK-norm and RoPE, appends to the KV cache, and attends to it.
    pub fn attention(&mut self, qkv: [Value; 3], attention: Attention) -> Value {
        self.ops.attention(qkv, attention)
    }
}
