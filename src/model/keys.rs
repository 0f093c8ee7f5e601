//! An architecture's metadata, checked as it is read.

use crate::error::{Result, fail};
use crate::gguf::{Metadata, Value};

/// No real size comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: i128 = 1 << 24;

/// The deepest real models have about 130.
pub const MAX_LAYERS: usize = 1024;

/// Keys that change the answer in ways that we do not implement, each with its harmless value.
const UNIMPLEMENTED: &[(&str, f32)] = &[
    ("attention.causal", 1.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("final_logit_softcapping", 0.0),
    ("expert_weights_norm", 1.0),
    ("leading_dense_block_count", 0.0),
    ("norm_top_k_prob", 1.0),
    ("rope.scaling.attn_factor", 1.0),
    ("use_parallel_residual", 0.0),
];

/// Keys are given without the architecture's prefix.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl Keys<'_> {
    pub fn name(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// An integer, which may be given for each layer. Zero and absence are both `None`.
    pub fn optional_size(self, key: &str, layer: usize) -> Result<Option<usize>> {
        let name = self.name(key);
        let number = match self.metadata.value(&name) {
            None => return Ok(None),
            Some(Value::Number(number)) => Some(*number),
            Some(Value::Numbers(numbers)) => numbers.iter().nth(layer),
            Some(_) => None,
        };
        match number.and_then(|number| number.integer()) {
            Some(0) => Ok(None),
            Some(size @ 1..=MAX_SIZE) => Ok(Some(size as usize)),
            _ => fail!(
                InvalidModel,
                "the model's {name} is not an integer from 0 to {MAX_SIZE} for layer {layer}"
            ),
        }
    }

    pub fn size(self, key: &str, layer: usize) -> Result<usize> {
        let Some(size) = self.optional_size(key, layer)? else {
            fail!(InvalidModel, "the model's {} is missing or zero", self.name(key));
        };
        Ok(size)
    }

    /// A positive number. Zero, like absence, means the default.
    pub fn factor(self, key: &str, default: f32) -> Result<f32> {
        match self.metadata.get::<f32>(&self.name(key))? {
            Some(value) if value < 0.0 => {
                fail!(InvalidModel, "the model's {} is negative", self.name(key))
            }
            value => Ok(value.filter(|&value| value > 0.0).unwrap_or(default)),
        }
    }

    pub fn epsilon(self) -> Result<f32> {
        const KEY: &str = "attention.layer_norm_rms_epsilon";
        self.metadata.require::<f32>(&self.name(KEY))?;
        self.factor(KEY, 0.0)
    }

    pub fn unsupported<T>(self, key: &str, value: impl std::fmt::Debug) -> Result<T> {
        fail!(
            Unsupported,
            "the model sets {} to {value:?}, which nibmul does not implement",
            self.name(key)
        )
    }

    /// Refuses a number or flag that is present and none of `harmless`.
    pub fn expect(self, key: &str, harmless: &[f32]) -> Result<()> {
        let name = self.name(key);
        let value = match self.metadata.get::<bool>(&name) {
            Ok(flag) => flag.map(f32::from),
            Err(_) => self.metadata.get::<f32>(&name)?,
        };
        value
            .filter(|value| !harmless.contains(value))
            .map_or(Ok(()), |value| self.unsupported(key, value))
    }

    pub fn refuse_unimplemented(self) -> Result<()> {
        self.expect("expert_weights_scale", &[0.0, 1.0])?;
        self.expect("expert_group_count", &[0.0, 1.0])?;
        UNIMPLEMENTED.iter().try_for_each(|&(key, harmless)| self.expect(key, &[harmless]))
    }

    /// The factor of linear RoPE scaling, the only kind that we implement.
    pub fn rope_stretch(self) -> Result<f32> {
        match self.metadata.get::<&str>(&self.name("rope.scaling.type"))? {
            Some("none") => Ok(1.0),
            Some("linear") | None => {
                self.factor("rope.scaling.factor", self.factor("rope.scale_linear", 1.0)?)
            }
            Some(other) => self.unsupported("rope.scaling.type", other),
        }
    }
}
