//! What becomes of the metadata keys that an architecture did not read. One that is not listed here
//! could change the answer, so it gets a warning.

use super::keys::Keys;
use crate::error::{Result, fail};

/// The architecture's keys that are read by each model that they matter to, and are idle in the rest.
const CONDITIONAL: &[&str] = &[
    "attention.compress_rope_freq_base",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.key_length_swa",
    "attention.recurrent_layers",
    "attention.scale",
    "attention.sliding_window_pattern",
    "attention.temperature_length",
    "attention.value_length",
    "attention.value_length_swa",
    "expert_count",
    "expert_feed_forward_length",
    "expert_gating_func",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    "full_attention_interval",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.state_size",
    "ssm.time_step_rank",
    "ssm.v_head_reordered",
    // Those that only repeat what the tensors' names and shapes say.
    "embedding_length_out",
    "ssm.inner_size",
    "vocab_size",
];

/// The architecture's keys that cannot change the logits of a text. One that ends in a dot stands
/// for all that start with it.
const IRRELEVANT: &[&str] = &[
    // These belong to a LayerNorm, which few models have, and to sentence embeddings.
    "attention.layer_norm_epsilon",
    "pooling_type",
    // This is a remark in early Llama files.
    "tensor_data_layout",
    // Multimodal RoPE gives a token of text the same position on every axis.
    "mrope_sections",
    "rope.dimension_sections",
    "rope.mrope_interleaved",
    "rope.mrope_section",
    "rope.section_order",
    // These describe images and sound.
    "audio.",
    "deepstack_mapping",
    "image_token_id",
    "mm.",
    "n_deepstack_layers",
    "ple.image_token_id",
    "video_token_id",
    "vision.",
    "vision_end_token_id",
    "vision_start_token_id",
];

/// The architecture's keys for arithmetic that we lack, each with the values that turn it off.
const UNIMPLEMENTED: &[(&str, &[f32])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.qk_clip", &[0.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attention.value_scale", &[0.0, 1.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_sigmoid_capping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("loop.count", &[0.0, 1.0]),
    ("norm_top_k_prob", &[1.0]),
    ("num_loops", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swiglu_clamp", &[0.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("swiglu_clamp_shexp", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Keys outside the architecture that describe the file and its making, or that are read elsewhere.
const OTHER_PREFIXES: &[&str] =
    &["clip.", "general.", "mradermacher.", "quantize.", "split.", "tokenizer.", "training."];

/// Keys outside the architecture whose presence means arithmetic that we lack.
const REFUSED_PREFIXES: &[(&str, &str)] = &[
    ("prism.hadamard.", "its weights hold a Hadamard rotation"),
    ("xielu.", "it uses the xIELU activation"),
];

/// Samplers that a file can turn on and that we lack, each with the value that turns it off.
const UNIMPLEMENTED_SAMPLERS: &[(&str, f32)] =
    &[("general.sampling.mirostat", 0.0), ("general.sampling.xtc_probability", 0.0)];

/// A file can have thousands of keys, so only this many are named.
const MOST_NAMED: usize = 8;

/// Refuses the keys that other vendors add for arithmetic of their own.
pub fn refuse_foreign(keys: &Keys<'_>) -> Result<()> {
    let names = || keys.metadata.iter().map(|(name, _)| name);
    for (prefix, meaning) in REFUSED_PREFIXES {
        if let Some(name) = names().find(|name| name.starts_with(prefix)) {
            fail!(
                Unsupported,
                "the model sets {name:?}: {meaning}, which nibmul does not implement"
            );
        }
    }
    Ok(())
}

/// Of the keys that nothing has read, refuses those that are known to change the arithmetic, and
/// returns warnings of the unknown.
pub fn check_unread(keys: &Keys<'_>) -> Result<Vec<String>> {
    for (key, harmless) in UNIMPLEMENTED.iter().filter(|(key, _)| !keys.was_read(key)) {
        keys.expect(key, harmless)?;
    }
    let names = keys.metadata.iter().map(|(name, _)| name);
    let mut unknown = names.filter(|name| !is_known(name, keys));
    let warning = |name| {
        format!("the model sets {name:?}, which nibmul does not know, so its answers may be wrong")
    };
    let mut warnings: Vec<_> = unknown.by_ref().take(MOST_NAMED).map(warning).collect();
    if let more @ 1.. = unknown.count() {
        warnings.push(format!("nibmul does not know {more} more of the model's keys"));
    }
    for &(name, off) in UNIMPLEMENTED_SAMPLERS {
        if let Ok(Some(value)) = keys.metadata.get::<f32>(name)
            && value != off
        {
            warnings.push(format!("the model sets {name} to {value}, which nibmul does not apply"));
        }
    }
    Ok(warnings)
}

fn is_known(name: &str, keys: &Keys<'_>) -> bool {
    let Some(key) = name.strip_prefix(&keys.name("")) else {
        return OTHER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    };
    let covers = |known: &&str| key == *known || (known.ends_with('.') && key.starts_with(known));
    keys.was_read(key) || CONDITIONAL.iter().chain(IRRELEVANT).any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::Metadata;

    /// The warnings for a `qwen35` file in which each of these keys is 1.
    fn warnings(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
        let mut metadata = Metadata::default();
        names.into_iter().for_each(|name| _ = metadata.set(name, 1));
        check_unread(&Keys::new(&metadata, "qwen35")).unwrap()
    }

    #[test]
    fn descriptions_and_vision_keys_are_passed_over() {
        let names = [
            "general.base_model.0.name",
            "general.sampling.penalty_repeat",
            "quantize.imatrix.file",
            "split.tensors.count",
            "tokenizer.ggml.anything",
            "qwen35.expert_weights_scale",
            "qwen35.rope.mrope_interleaved",
            "qwen35.vision.block_count",
            "qwen35.vision_start_token_id",
        ];
        assert_eq!(warnings(names), [""; 0]);
    }

    #[test]
    fn a_penalty_gets_no_warning_since_the_commands_apply_it() {
        let mut metadata = Metadata::default();
        metadata.set("general.sampling.penalty_repeat", 1.05);
        assert_eq!(check_unread(&Keys::new(&metadata, "qwen35")).unwrap(), [""; 0]);
    }

    #[test]
    fn any_other_key_is_named() {
        for name in [
            "qwen35.attention.new_idea",
            "qwen35.block_count_extra",
            "qwen35moe.block_count",
            "vendor.rotation",
            "general.sampling.mirostat",
        ] {
            let warnings = warnings([name]);
            assert!(warnings.len() == 1 && warnings[0].contains(name), "{warnings:?}");
        }
    }

    #[test]
    fn a_key_that_the_architecture_reads_is_neither_refused_nor_unknown() {
        let mut metadata = Metadata::default();
        metadata.set("new.final_logit_softcapping", 30.0);
        metadata.set("new.novelty", 2.0);
        let keys = || Keys::new(&metadata, "new");
        assert!(check_unread(&keys()).is_err());
        let keys = keys();
        keys.factor("final_logit_softcapping", 0.0).unwrap();
        assert!(check_unread(&keys).unwrap()[0].contains("novelty"));
        keys.factor("novelty", 1.0).unwrap();
        assert_eq!(check_unread(&keys).unwrap(), [""; 0]);
    }

    #[test]
    fn warnings_are_few_and_free_of_control_characters() {
        let warnings = warnings((0..1000).map(|index| format!("\x1b[2J\n\u{9b}{index}")));
        assert!(warnings.len() == MOST_NAMED + 1 && warnings[MOST_NAMED].contains("992 more"));
        assert!(!warnings.concat().contains(char::is_control));
    }
}
