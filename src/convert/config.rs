//! `config.json`: a model's sizes, and a refusal of whatever a GGUF of ours would not say.

use std::f64::consts::TAU;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::json;
use super::tree::Tree;
use crate::error::{Result, excerpt, fail};
use crate::gguf::Metadata;

const MAX_SIZE: u64 = 1 << 24;
const MAX_HEAD_SIZE: u64 = 1 << 12;

pub struct Config {
    pub layers: u64,
    pub width: u64,
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_size: u64,
    pub vocabulary: u64,
    pub experts: Option<u64>,
    pub is_tied: bool,
    /// What each RoPE frequency is divided by.
    pub rope_divisors: Option<Vec<f32>>,
    pub metadata: Metadata,
}

/// A JSON object, in which `null` is the same as no value.
struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn read<T>(
        &self,
        key: &str,
        default: Option<T>,
        expected: &str,
        parse: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T> {
        match (self.get(key).map(|value| (value, parse(value))), default) {
            (Some((_, Some(parsed))), _) | (None, Some(parsed)) => Ok(parsed),
            (Some((value, None)), _) => {
                fail!(
                    InvalidModel,
                    "{key} in config.json is {}, but must be {expected}",
                    excerpt(value)
                )
            }
            (None, None) => fail!(InvalidModel, "config.json lacks {key}"),
        }
    }

    fn size(&self, key: &str, default: Option<u64>) -> Result<u64> {
        self.read(key, default, "an integer from 1 to 2^24", |value| {
            let size = value.as_f64().filter(|size| size.fract() == 0.0)? as u64;
            (1..=MAX_SIZE).contains(&size).then_some(size)
        })
    }

    fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        self.read(key, default, "a positive number", |value| {
            value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
        })
    }

    /// Refuses any value of `key` but the `harmless` ones.
    fn allow_only(&self, key: &str, harmless: &[Value]) -> Result<()> {
        match self.get(key) {
            Some(value) if !harmless.contains(value) => fail!(
                Unsupported,
                "config.json sets {key} to {}, which nibmul cannot convert: \
                 use a GGUF of this model",
                excerpt(value)
            ),
            _ => Ok(()),
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let Tree(Value::Object(object)) = json::read(path)? else {
            fail!(InvalidModel, "{} is not a JSON object: download it again", path.display());
        };
        let fields = Fields(&object);
        let architecture = architecture(&fields)?;
        let width = fields.size("hidden_size", None)?;
        let heads = fields.size("num_attention_heads", None)?;
        let kv_heads = fields.size("num_key_value_heads", Some(heads))?;
        let head_size = fields.size("head_dim", Some(width / heads))?;
        if !heads.is_multiple_of(kv_heads)
            || !head_size.is_multiple_of(2)
            || !(2..=MAX_HEAD_SIZE).contains(&head_size)
        {
            fail!(
                InvalidModel,
                "config.json gives {heads} heads of size {head_size} and {kv_heads} key-value \
                 heads, which is not possible"
            );
        }
        let (rope_base, rope_divisors) = rope(&fields, head_size)?;
        let is_moe = architecture == "granitemoe";
        let mut config = Self {
            layers: fields.size("num_hidden_layers", None)?,
            width,
            hidden: fields.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_size,
            vocabulary: fields.size("vocab_size", None)?,
            experts: is_moe.then(|| fields.size("num_local_experts", None)).transpose()?,
            is_tied: fields.read(
                "tie_word_embeddings",
                Some(false),
                "a boolean",
                Value::as_bool,
            )?,
            rope_divisors,
            metadata: Metadata::default(),
        };
        config.describe(architecture, &fields, rope_base)?;
        Ok(config)
    }

    /// Fills in the metadata. Defaults are those of transformers.
    fn describe(&mut self, architecture: &str, fields: &Fields, rope_base: f64) -> Result<()> {
        let mut sizes = vec![
            ("block_count", self.layers),
            ("context_length", fields.size("max_position_embeddings", Some(2048))?),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("rope.dimension_count", self.head_size),
            ("vocab_size", self.vocabulary),
        ];
        let mut floats = vec![
            ("rope.freq_base", rope_base),
            ("attention.layer_norm_rms_epsilon", fields.positive("rms_norm_eps", Some(1e-6))?),
        ];
        if self.head_size * self.heads != self.width {
            sizes.push(("attention.key_length", self.head_size));
            sizes.push(("attention.value_length", self.head_size));
        }
        if let Some(experts) = self.experts {
            let used = fields.size("num_experts_per_tok", Some(2))?;
            if used > experts {
                fail!(InvalidModel, "config.json uses {used} experts of only {experts}");
            }
            sizes.extend([("expert_count", experts), ("expert_used_count", used)]);
            for (name, key) in [
                ("attention.scale", "attention_multiplier"),
                ("embedding_scale", "embedding_multiplier"),
                ("residual_scale", "residual_multiplier"),
                ("logit_scale", "logits_scaling"),
            ] {
                floats.push((name, fields.positive(key, Some(1.0))?));
            }
        }
        self.metadata.set("general.architecture", architecture);
        for (name, size) in sizes {
            self.metadata.set(format!("{architecture}.{name}"), size as u32);
        }
        for (name, float) in floats {
            self.metadata.set(format!("{architecture}.{name}"), float as f32);
        }
        Ok(())
    }
}

/// The architecture's name, if the model is a plain instance of one that we convert.
fn architecture<'a>(fields: &Fields<'a>) -> Result<&'a str> {
    let architecture = fields.read("model_type", None, "a string", Value::as_str)?;
    let class = match architecture {
        "llama" => "LlamaForCausalLM",
        "granitemoe" => "GraniteMoeForCausalLM",
        _ => fail!(
            Unsupported,
            "nibmul converts llama and granitemoe models from safetensors, not {architecture:?}: \
             use a GGUF of this model"
        ),
    };
    fields.allow_only("architectures", &[json!([class])])?;
    fields.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.allow_only("partial_rotary_factor", &[json!(1), json!(1.0)])?;
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        fields.allow_only(key, &[json!(false)])?;
    }
    // `auto_map` replaces the architecture with the repository's own code.
    for key in ["quantization_config", "sliding_window", "auto_map"] {
        fields.allow_only(key, &[])?;
    }
    Ok(architecture)
}

/// RoPE's base, and the divisors of its frequencies if it is scaled as in Llama 3.
fn rope(fields: &Fields, head_size: u64) -> Result<(f64, Option<Vec<f32>>)> {
    let none = Map::new();
    // Version 5 of transformers renamed the object, and moved the base into it.
    let key = if fields.get("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
    let rope = Fields(fields.read(key, Some(&none), "an object", Value::as_object)?);
    let base = rope.positive("rope_theta", Some(fields.positive("rope_theta", Some(1e4))?))?;
    let kind = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    rope.allow_only(kind, &[json!("default"), json!("llama3")])?;
    rope.allow_only("partial_rotary_factor", &[json!(1), json!(1.0)])?;
    if rope.get(kind) != Some(&json!("llama3")) {
        return rope.allow_only("factor", &[json!(1), json!(1.0)]).map(|()| (base, None));
    }
    let factor = rope.positive("factor", None)?;
    let low = rope.positive("low_freq_factor", None)?;
    let high = rope.positive("high_freq_factor", None)?;
    let trained_context = rope.positive("original_max_position_embeddings", None)?;
    if low > high {
        fail!(InvalidModel, "low_freq_factor in config.json is above high_freq_factor");
    }
    // Pairs that turn often within the trained context keep their speed, and slow ones are
    // slowed by the whole factor.
    let divisor = |pair: u64| {
        let frequency = libm::pow(base, -2.0 * pair as f64 / head_size as f64);
        let turns = trained_context * frequency / TAU;
        let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok((base, Some((0..head_size / 2).map(divisor).collect())))
}
