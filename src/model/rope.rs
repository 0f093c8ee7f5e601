//! The `rope.*` keys, and the tensors that rescale RoPE's frequencies.

use nibmul_kernels::{KvHead, Pairing};

use super::keys::Keys;
use crate::error::Result;
use crate::program::{Rope, Yarn};
use crate::weights::Catalog;

/// YaRN's `mscale_all_dim`. Only the architectures that have one know how their files store it.
pub const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

/// YaRN's factor for a context that is `stretch` times as long. The usual `multiplier` is 1.
pub fn yarn_mscale(stretch: f32, multiplier: f32) -> f32 {
    1.0 + 0.1 * multiplier * libm::logf(stretch.max(1.0))
}

/// The RoPE that a model's layers start from. Its pairing is for the architecture to set.
pub fn read_rope(
    keys: &Keys<'_>,
    catalog: &mut Catalog,
    layers: usize,
    context: usize,
    warnings: &mut Vec<String>,
) -> Result<Rope> {
    const FACTORS: &str = "rope_freqs.weight";
    const LONG_FACTORS: &str = "rope_factors_long.weight";
    let dimensions = match keys.optional_size("rope.dimension_count", 0)? {
        Some(dimensions) => dimensions,
        None => smallest_head(keys, layers)?,
    };
    let mut rope =
        Rope::unscaled(Pairing::Halves, dimensions, keys.factor("rope.freq_base", 10_000.0)?);
    if catalog.contains(FACTORS) {
        rope.freq_factors = Some(catalog.vector(FACTORS, &[dimensions / 2])?);
    } else if catalog.contains(LONG_FACTORS) || keys.get("rope.scaling.type")? == Some("longrope") {
        rope.freq_factors = Some(catalog.vector("rope_factors_short.weight", &[dimensions / 2])?);
        let short_context = keys.size("rope.scaling.original_context_length", 0)?;
        rope.long_factors = Some((short_context, catalog.vector(LONG_FACTORS, &[dimensions / 2])?));
    }
    scaled(rope, keys, context, warnings)
}

fn smallest_head(keys: &Keys<'_>, layers: usize) -> Result<usize> {
    let (width, mut smallest) = (keys.size("embedding_length", 0)?, KvHead::MAX_SIZE);
    for layer in 0..layers {
        let share = keys.optional_size("attention.head_count", layer)?.map(|heads| width / heads);
        let size = keys.optional_size("attention.key_length", layer)?.or(share);
        smallest = size.unwrap_or(smallest).min(smallest);
    }
    Ok(smallest)
}

/// Applies the `rope.scaling.*` keys.
fn scaled(rope: Rope, keys: &Keys<'_>, context: usize, warnings: &mut Vec<String>) -> Result<Rope> {
    let linear = Rope {
        scaling_factor: keys
            .factor("rope.scaling.factor", keys.factor("rope.scale_linear", 1.0)?)?,
        attention_factor: keys.factor("rope.scaling.attn_factor", 1.0)?,
        ..rope
    };
    match keys.get::<&str>("rope.scaling.type")? {
        Some("none" | "longrope") => Ok(Rope { scaling_factor: 1.0, ..linear }),
        Some("linear") | None => Ok(linear),
        Some("yarn") => Ok(Rope {
            yarn: Some(yarn(keys, context)?),
            attention_factor: linear.attention_factor
                * yarn_attention_factor(keys, linear.scaling_factor, warnings)?,
            ..linear
        }),
        Some(other) => keys.unsupported("rope.scaling.type", other),
    }
}

fn yarn(keys: &Keys<'_>, context: usize) -> Result<Yarn> {
    // In llama.cpp, -1 means "not set".
    keys.expect("rope.scaling.yarn_ext_factor", &[1.0, -1.0])?;
    let original_context = keys.optional_size("rope.scaling.original_context_length", 0)?;
    Ok(Yarn {
        original_context: original_context.unwrap_or(context),
        beta_fast: keys.factor("rope.scaling.yarn_beta_fast", 32.0)?,
        beta_slow: keys.factor("rope.scaling.yarn_beta_slow", 1.0)?,
        truncate: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
    })
}

/// llama.cpp's converter writes two of a publisher's settings to one key: `attention_factor`,
/// which replaces YaRN's own factor, and `attn_factor`, which `transformers` ignores. YaRN's factor
/// is never below 1, so only a value above that is surely the first.
fn yarn_attention_factor(keys: &Keys<'_>, stretch: f32, warnings: &mut Vec<String>) -> Result<f32> {
    const KEY: &str = "rope.scaling.yarn_attn_factor";
    let usual = yarn_mscale(stretch, 1.0);
    let given = keys.factor(KEY, usual)?;
    if given > 1.0 || given == usual {
        return Ok(given);
    }
    warnings.push(format!(
        "the model sets {} to {given}, which engines read in different ways; like llama.cpp, \
         nibmul uses {usual} instead",
        keys.name(KEY)
    ));
    Ok(usual)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::{Metadata, Value};
    use crate::program::RopeTables;

    /// Asserts the frequencies and the attention factor of a head of 16 with a base of 10,000 and
    /// a context of 4,096. Returns the warnings.
    fn assert_yarn(settings: &[(&str, Value)], frequencies: [f32; 8], factor: f32) -> Vec<String> {
        let (mut metadata, mut warnings) = (Metadata::default(), Vec::new());
        metadata.set("qwen3.rope.scaling.type", "yarn");
        metadata.set("qwen3.rope.scaling.factor", 4.0);
        for (key, value) in settings {
            metadata.set(format!("qwen3.rope.scaling.{key}"), value.clone());
        }
        let (keys, plain) =
            (Keys::new(&metadata, "qwen3"), Rope::unscaled(Pairing::Halves, 16, 1e4));
        let (rope, mut table) = (scaled(plain, &keys, 4096, &mut warnings).unwrap(), [0.0; 32]);
        RopeTables::new(&[rope], 4096, |_| unreachable!()).unwrap().fill(1..2, &mut table);
        for (pair, frequency) in frequencies.into_iter().enumerate() {
            let (cos, sin) = (table[pair], table[24 + pair]);
            assert!((sin.atan2(cos) / frequency - 1.0).abs() < 1e-5, "pair {pair}: {table:?}");
            assert!((sin.hypot(cos) / factor - 1.0).abs() < 1e-5, "pair {pair}: {table:?}");
        }
        warnings
    }

    // The expected frequencies and factors are recorded from `transformers` 5.
    const USUAL: [f32; 8] =
        [1.0, 0.316228, 0.1, 0.0256935, 0.00625, 0.0013835, 0.00025, 7.90569e-5];
    const USUAL_FACTOR: f32 = 1.138629;

    #[test]
    fn yarn_matches_transformers() {
        assert!(assert_yarn(&[], USUAL, USUAL_FACTOR).is_empty());
        let short = [1.0, 0.237171, 0.05, 0.00790569, 0.0025, 0.000790569, 0.00025, 7.90569e-5];
        assert_yarn(&[("original_context_length", 64.into())], short, USUAL_FACTOR);
        let settings = [
            ("factor", 8.0.into()),
            ("yarn_beta_fast", 16.0.into()),
            ("yarn_beta_slow", 2.0.into()),
            ("yarn_truncate", false.into()),
            ("yarn_attn_factor", 1.3.into()),
        ];
        let frequencies =
            [1.0, 0.316228, 0.1, 0.0316228, 0.00622189, 0.000435576, 0.000125, 3.95285e-5];
        assert!(assert_yarn(&settings, frequencies, 1.3).is_empty());
    }

    #[test]
    fn one_attention_factor_multiplies_and_an_ambiguous_one_is_a_warning() {
        assert_yarn(&[("attn_factor", 0.5.into())], USUAL, 0.5 * USUAL_FACTOR);
        let warnings = assert_yarn(&[("yarn_attn_factor", 0.875.into())], USUAL, USUAL_FACTOR);
        assert!(warnings[0].contains("qwen3.rope.scaling.yarn_attn_factor to 0.875"));
    }
}
