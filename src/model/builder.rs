//! The parts that architectures are assembled from. Each checks its metadata and its tensors.

use nibmul_kernels::{Activation, Kernels, KvHead};

use super::architectures::{self, Architecture};
use super::keys::{Keys, MAX_LAYERS};
use super::rope_scaling::RopeScaling;
use super::{Attention, DeltaNet, FeedForward, Layer, Mixer, Model, Scales, known_keys};
use crate::device::{Experts, Gating, Glu, Heads, Mixture, Recurrence, Rotary, Router};
use crate::error::{Result, fail};
use crate::gguf::Metadata;
use crate::weights::{Catalog, Dense, Found, Vector};

/// The tensors of vision towers and of multi-token prediction, which text generation never reads.
const SKIPPED_PREFIXES: [&str; 3] = ["v.", "mm.", "mtp."];

impl Model {
    /// Describes the model in a header, and enters the tensors that it uses in the `catalog`.
    pub fn new(metadata: &Metadata, catalog: &mut Catalog) -> Result<Self> {
        let (name, Architecture { pairing, layer }) = architectures::find(metadata)?;
        let keys = Keys { metadata, architecture: name };
        let mut warnings = known_keys::check(keys)?;
        let (width, blocks) = (keys.size("embedding_length", 0)?, keys.size("block_count", 0)?);
        if blocks > MAX_LAYERS {
            fail!(
                InvalidModel,
                "the model claims {blocks} layers; at most {MAX_LAYERS} are supported"
            );
        }
        let main_blocks =
            blocks.saturating_sub(keys.optional_size("nextn_predict_layers", 0)?.unwrap_or(0));
        if main_blocks == 0 {
            fail!(
                InvalidModel,
                "the model has only multi-token-prediction layers: use its main file"
            );
        }
        let layers =
            (0..main_blocks).map(|index| layer(&mut Builder { keys, catalog, index, width }));
        let layers: Vec<_> = layers.collect::<Result<_>>()?;

        let head_sizes = layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention.heads.size),
            Mixer::DeltaNet(_) => None,
        });
        let head_size = head_sizes.min().unwrap_or(KvHead::MAX_SIZE);
        let dimensions = keys.optional_size("rope.dimension_count", 0)?.unwrap_or(head_size);
        if dimensions > head_size || !dimensions.is_multiple_of(2) {
            fail!(
                InvalidModel,
                "RoPE cannot rotate {dimensions} dimensions of a head of {head_size}"
            );
        }
        let context = metadata.get::<u32>(&keys.name("context_length"))?;
        let context = context.filter(|&tokens| tokens > 0).unwrap_or(u32::MAX) as usize;
        let RopeScaling { stretch, yarn, attention_factor } =
            RopeScaling::read(keys, context, &mut warnings)?;
        let base = keys.factor("rope.freq_base", 10_000.0)?;
        let window = keys.optional_size("attention.sliding_window", 0)?;
        if window.is_some() {
            keys.expect("rope.freq_base_swa", &[base])?;
        }
        let divisors = "rope_freqs.weight";
        let rotary = Rotary {
            pairing,
            dimensions,
            base,
            stretch,
            yarn,
            attention_factor,
            divisors: catalog
                .contains(divisors)
                .then(|| catalog.vector(divisors, &[dimensions / 2]))
                .transpose()?,
        };
        let output_norm = catalog.vector("output_norm.weight", &[width])?;
        let (embeddings, head) =
            catalog.table_and_head("token_embd.weight", "output.weight", width)?;
        refuse_unused(catalog, main_blocks..blocks, name)?;
        let slides =
            |layer: &Layer| matches!(&layer.mixer, Mixer::Attention(a) if a.heads.window.is_some());
        Ok(Self {
            ignored_window: window.filter(|_| !layers.iter().any(slides)),
            architecture: name.into(),
            context,
            warnings,
            epsilon: keys.epsilon()?,
            rotary,
            scales: Scales {
                embedding: keys.factor("embedding_scale", 1.0)?,
                residual: keys.factor("residual_scale", 1.0)?,
                logit: keys.factor("logit_scale", 1.0)?,
            },
            embeddings,
            layers,
            output_norm,
            head,
        })
    }
}

/// A bias or a norm that we left out would change the answer.
fn refuse_unused(
    catalog: &Catalog,
    skipped_blocks: std::ops::Range<usize>,
    architecture: &str,
) -> Result<()> {
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    let skipped = |name: &str| {
        SKIPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || block(name).is_some_and(|block| skipped_blocks.contains(&block))
    };
    match catalog.unused().find(|name| !skipped(name)) {
        Some(name) => fail!(
            Unsupported,
            "the model has a tensor {name:?}, which nibmul does not implement for {architecture}"
        ),
        None => Ok(()),
    }
}

/// How a layer's attention differs from Llama's.
#[derive(Clone, Copy, Default)]
pub struct Variant {
    pub head_norms: bool,
    pub gated: bool,
}

/// Builds one layer. Parts must be built in the order in which the forward pass uses them.
pub struct Builder<'a> {
    pub keys: Keys<'a>,
    catalog: &'a mut Catalog,
    pub index: usize,
    width: usize,
}

impl Builder<'_> {
    pub fn size(&self, key: &str) -> Result<usize> {
        self.keys.size(key, self.index)
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.keys.optional_size(key, self.index)
    }

    fn tensor(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }

    pub fn has(&self, name: &str) -> bool {
        self.catalog.contains(&self.tensor(name))
    }

    fn dense(&mut self, name: &str, columns: usize, rows: usize) -> Result<Dense> {
        self.catalog.dense(&(self.tensor(name) + ".weight"), columns, rows)
    }

    /// Finds matrices that share an input: in the tensor `merged`, which holds their rows in the
    /// order of `parts`, or else each under its own name.
    fn merged_or_apart<const N: usize>(
        &mut self,
        merged: &str,
        parts: [(&str, usize); N],
    ) -> Result<[Found; N]> {
        let merged = self.tensor(merged) + ".weight";
        if self.catalog.contains(&merged) {
            return self.catalog.find(&merged, self.width, parts.map(|(_, rows)| rows));
        }
        let mut found = Vec::new();
        for (name, rows) in parts {
            found.extend(self.catalog.find(
                &(self.tensor(name) + ".weight"),
                self.width,
                [rows],
            )?);
        }
        Ok(std::array::from_fn(|part| found[part]))
    }

    fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        self.catalog.vector(&self.tensor(name), shape)
    }

    pub fn layer(
        &mut self,
        mixer: Mixer,
        second_norm: &str,
        feed_forward: FeedForward,
    ) -> Result<Layer> {
        let mixer_norm = self.vector("attn_norm.weight", &[self.width])?;
        let feed_forward_norm = self.vector(&format!("{second_norm}.weight"), &[self.width])?;
        Ok(Layer { mixer_norm, mixer, feed_forward_norm, feed_forward })
    }

    pub fn attention(&mut self, Variant { head_norms, gated }: Variant) -> Result<Attention> {
        let queries = self.size("attention.head_count")?;
        let keys = self.optional_size("attention.head_count_kv")?.unwrap_or(queries);
        let size = self.optional_size("attention.key_length")?.unwrap_or(self.width / queries);
        if !queries.is_multiple_of(keys) {
            fail!(InvalidModel, "the model's {queries} query heads cannot share {keys} key heads");
        }
        if !(1..=KvHead::MAX_SIZE).contains(&size) || !size.is_multiple_of(KvHead::SIZE_STEP) {
            let (step, most) = (KvHead::SIZE_STEP, KvHead::MAX_SIZE);
            fail!(
                Unsupported,
                "the model's heads have size {size}; nibmul needs a multiple of {step} up to {most}"
            );
        }
        self.keys.expect("attention.value_length", &[size as f32])?;
        let mut norms = None;
        if head_norms {
            norms = Some([
                self.vector("attn_q_norm.weight", &[size])?,
                self.vector("attn_k_norm.weight", &[size])?,
            ]);
        }
        let scale = self.keys.factor("attention.scale", 1.0 / (size as f32).sqrt())?;
        let query_rows = queries * size * if gated { 2 } else { 1 };
        let parts = [("attn_q", query_rows), ("attn_k", keys * size), ("attn_v", keys * size)];
        let [query, key, value] =
            self.merged_or_apart("attn_qkv", parts)?.map(|part| self.catalog.add_dense(part));
        Ok(Attention {
            query,
            key,
            value,
            output: self.dense("attn_output", queries * size, self.width)?,
            heads: Heads { queries, keys, size, scale, rotated: true, window: None, norms, gated },
        })
    }

    pub fn delta_net(&mut self, step_bias: &str, tiled: bool) -> Result<DeltaNet> {
        let (key_heads, value_heads) =
            (self.size("ssm.group_count")?, self.size("ssm.time_step_rank")?);
        let size = self.size("ssm.state_size")?;
        if !size.is_multiple_of(Kernels::DELTA_SIZE_STEP) || size > 1024 {
            return self.keys.unsupported("ssm.state_size", size);
        }
        if !value_heads.is_multiple_of(key_heads) {
            fail!(
                InvalidModel,
                "the model's {value_heads} value heads cannot share {key_heads} key heads"
            );
        }
        let (channels, inner) = ((2 * key_heads + value_heads) * size, value_heads * size);
        self.keys.expect("ssm.conv_kernel", &[Kernels::CONVOLUTION_TAPS as f32])?;
        let [qkv, gate] =
            self.merged_or_apart("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", inner)])?;
        let [beta, alpha] = self.merged_or_apart(
            "ssm_beta_alpha",
            [("ssm_beta", value_heads), ("ssm_alpha", value_heads)],
        )?;
        Ok(DeltaNet {
            channels: self.catalog.add_dense(qkv),
            gate: self.catalog.add_dense(gate),
            step: self.catalog.add_dense(alpha),
            rate: self.catalog.add_dense(beta),
            output: self.dense("ssm_out", inner, self.width)?,
            recurrence: Recurrence {
                key_heads,
                value_heads,
                size,
                tiled,
                taps: self.vector("ssm_conv1d.weight", &[Kernels::CONVOLUTION_TAPS, channels])?,
                decay_rates: self.vector("ssm_a", &[value_heads])?,
                step_biases: self.vector(step_bias, &[value_heads])?,
                norm: self.vector("ssm_norm.weight", &[size])?,
            },
        })
    }

    fn glu(&mut self, suffix: &str, hidden: usize) -> Result<Glu> {
        Ok(Glu {
            gate: self.dense(&format!("ffn_gate{suffix}"), self.width, hidden)?,
            up: self.dense(&format!("ffn_up{suffix}"), self.width, hidden)?,
            down: self.dense(&format!("ffn_down{suffix}"), hidden, self.width)?,
            activation: Activation::Silu,
        })
    }

    pub fn router(&mut self, early: bool) -> Result<Router> {
        let (name, experts) = (self.tensor("ffn_gate_inp.weight"), self.size("expert_count")?);
        Ok(Router { matrix: self.catalog.router(&name, self.width, experts)?, early })
    }

    pub fn experts(
        &mut self,
        router: Router,
        gating: Gating,
        activation: Activation,
    ) -> Result<Experts> {
        let (count, used) = (router.matrix.extent.rows, self.size("expert_used_count")?);
        if used > count {
            fail!(InvalidModel, "the model uses {used} experts for a token but has only {count}");
        }
        let hidden = match self.optional_size("expert_feed_forward_length")? {
            Some(hidden) => hidden,
            None => self.size("feed_forward_length")?,
        };
        let name = |part: &str| format!("blk.{}.ffn_{part}_exps.weight", self.index);
        let bank = self.catalog.bank(name, self.width, hidden, count)?;
        Ok(Experts { router, mixture: Mixture { bank, used, gating, activation }, shared: None })
    }

    /// SiLU: softmax experts if the layer has a router, and dense otherwise.
    pub fn feed_forward(&mut self) -> Result<FeedForward> {
        if !self.has("ffn_gate_inp.weight") {
            return self.glu("", self.size("feed_forward_length")?).map(FeedForward::Dense);
        }
        self.keys.expect("expert_gating_func", &[0.0, 1.0])?;
        let router = self.router(false)?;
        self.experts(router, Gating::Softmax, Activation::Silu).map(FeedForward::Experts)
    }

    pub fn shared_expert(&mut self) -> Result<(Glu, Dense)> {
        let glu = self.glu("_shexp", self.size("expert_shared_feed_forward_length")?)?;
        Ok((glu, self.dense("ffn_gate_inp_shexp", self.width, 1)?))
    }
}
