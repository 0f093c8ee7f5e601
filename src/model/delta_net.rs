//! Recording the recurrent layers of hybrid models, and the gated attention that Qwen's alternate with.

use nibmul_kernels::{Activation, Kernels, Pairing};

use super::recorder::Recorder;
use crate::error::{Result, fail};
use crate::program::{Attention, DeltaNet, Value};

impl Recorder<'_> {
    /// Whether this layer is a delta net. The others are attention.
    pub fn is_recurrent(&self) -> Result<bool> {
        const KV_HEADS: &str = "attention.head_count_kv";
        if self.is_mtp() {
            return Ok(false);
        }
        if let Some(listed) = self.keys.optional_flag("attention.recurrent_layers", self.layer)? {
            return Ok(listed);
        }
        // Ollama gives the key heads of each layer, and none to a delta net.
        if self.keys.per_layer(KV_HEADS).is_some_and(|mut all| all.any(|n| n.integer() == Some(0)))
        {
            return Ok(self.optional_size(KV_HEADS)?.is_none());
        }
        let interval = self.optional_size("full_attention_interval")?.unwrap_or(4);
        Ok(!(self.layer + 1).is_multiple_of(interval))
    }

    /// A causal convolution by `STEM.weight` and any `STEM.bias`, and then SiLU. The file gives
    /// its taps for each channel this `shape`.
    pub fn convolution(
        &mut self,
        x: Value,
        stem: &str,
        shape: &[usize],
        dilation: usize,
    ) -> Result<Value> {
        let (taps, bias) = (format!("{stem}.weight"), format!("{stem}.bias"));
        if !x.width.is_multiple_of(Kernels::DELTA_SIZE_STEP) {
            let (name, step) = (self.full_name(&taps), Kernels::DELTA_SIZE_STEP);
            fail!(
                Unsupported,
                "tensor {name} has {} channels; nibmul needs a multiple of {step}",
                x.width
            );
        }
        let taps = self.vector(&taps, &[&[Kernels::CONVOLUTION_TAPS], shape].concat())?;
        let biases = self.has(&bias).then(|| self.vector(&bias, &[x.width])).transpose()?;
        Ok(self.ops.convolution(x, (taps, biases), dilation))
    }

    /// Attention with QK-norm and an output gate.
    pub fn gated_attention_params(&mut self) -> Result<Attention> {
        let params = self.attention_params(Pairing::Halves)?;
        Ok(Attention { qk_norm: Some(self.qk_norm(&params)?), gated: true, ..params })
    }

    /// This layer's delta net as the `ssm.*` keys describe it, with tiled heads and a SiLU gate.
    pub fn delta_net_params(&mut self) -> Result<DeltaNet> {
        const TAPS: usize = Kernels::CONVOLUTION_TAPS;
        let (key_heads, value_heads) =
            (self.size("ssm.group_count")?, self.size("ssm.time_step_rank")?);
        let head_size = self.size("ssm.state_size")?;
        if !head_size.is_multiple_of(Kernels::DELTA_SIZE_STEP) || head_size > 1024 {
            return self.keys.unsupported("ssm.state_size", head_size);
        }
        if !value_heads.is_multiple_of(key_heads) {
            fail!(
                InvalidModel,
                "the model's {value_heads} value heads cannot share {key_heads} key heads"
            );
        }
        self.keys.expect("ssm.conv_kernel", &[TAPS as f32])?;

        // llama.cpp's converter tiles the value heads, and does not say so. Ollama's says so when it
        // does, and Ollama reads silence as "not tiled". Its files are known by the name of a bias.
        let tiled = self.keys.get::<bool>("ssm.v_head_reordered")?;
        let from_ollama = self.has("ssm_dt");
        if from_ollama && tiled.is_none() && key_heads != value_heads {
            fail!(
                Unsupported,
                "the model is laid out for Ollama but lacks {}, so the order of its value heads is \
                 unknown: pull it again, or use a GGUF made for llama.cpp",
                self.keys.name("ssm.v_head_reordered")
            );
        }
        let channels = (2 * key_heads + value_heads) * head_size;
        let alpha_biases = if from_ollama { "ssm_dt" } else { "ssm_dt.bias" };
        Ok(DeltaNet {
            key_heads,
            value_heads,
            head_size,
            tiled: tiled.unwrap_or(true),
            conv_taps: self.vector("ssm_conv1d.weight", &[TAPS, channels])?,
            decay_rates: self.vector("ssm_a", &[value_heads])?,
            alpha_biases: self.vector(alpha_biases, &[value_heads])?,
            norm: self.norm("ssm_norm", head_size)?,
            gate: Activation::Silu,
        })
    }

    /// A delta net with its projections, as Qwen3.5 stores them.
    pub fn gated_delta_net(&mut self, x: Value, net: DeltaNet) -> Result<Value> {
        let [channels, values, heads, _] = net.input_widths();
        let [qkv, z] =
            self.linears(x, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", values)])?;
        let [beta, alpha] =
            self.linears(x, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)])?;
        let heads = self.ops.delta_net([qkv, z, alpha, beta], net);
        self.linear(heads, "ssm_out", self.width)
    }
}
