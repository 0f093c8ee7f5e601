//! Loading a model and generating with it.
//!
//! Random changes to a file almost never keep its tensors and its metadata in agreement. So the
//! input starts with a recipe for a file in which they agree, however odd its sizes. Each three
//! bytes after that damage the file: a position and a value.

use std::ops::ControlFlow;
use std::path::Path;

use nibmul_kernels::Format;

use super::{encode, open, save, tokenizer};
use crate::gguf::{Metadata, TensorInfo};
use crate::{Options, Result};

const ARCHITECTURES: [&str; 7] =
    ["llama", "granitemoe", "qwen3moe", "qwen35moe", "smallthinker", "qwen2", "gemma3"];
const RECIPE_BYTES: usize = 21;
/// The header and the first weights.
const DAMAGED_BYTES: usize = 4096;

struct Recipe<'a>(std::slice::Iter<'a, u8>);

impl Recipe<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.0.next().map_or(0, |&byte| usize::from(byte) % bound)
    }
}

pub fn run(input: &[u8], folder: &Path) -> Result<()> {
    let (recipe, damage) = input.split_at(input.len().min(RECIPE_BYTES));
    let mut recipe = Recipe(recipe.iter());
    let mut file = file(&mut recipe);
    for &[low, high, byte] in damage.as_chunks().0 {
        let position = usize::from(u16::from_le_bytes([low, high])) % file.len().min(DAMAGED_BYTES);
        file[position] = byte;
    }
    let path = save(folder, "model", &file);
    let options = Options {
        threads: Some(1),
        kernels: Some("scalar".into()),
        context: Some(4 + recipe.below(40)),
        batch: Some(1 + recipe.below(4)),
        draft: recipe.below(2) == 1,
        ..Options::default()
    };
    let mut session = open(&path, options, recipe.below(256) as u8)?;
    let mut request = session.request();
    (request.max_tokens, request.ignore_eos, request.sampling.seed) = (Some(2), true, Some(1));
    session.generate(&[2, 3, 2], &request, |_| ControlFlow::Continue(())).map(drop)
}

fn file(recipe: &mut Recipe<'_>) -> Vec<u8> {
    let architecture = ARCHITECTURES[recipe.below(ARCHITECTURES.len())];
    let [
        layers,
        width,
        hidden,
        heads,
        kv_heads,
        head_steps,
        rope,
        experts,
        used,
        window,
        groups,
        ranks,
    ] = [3, 66, 66, 5, 3, 5, 66, 6, 6, 4, 3, 5].map(|bound| recipe.below(bound));
    // The K and IQ formats need rows of 256.
    let [width, hidden] = [width, hidden].map(|size| if size == 65 { 256 } else { size });
    let (head, hybrid) = (16 * head_steps, architecture == "qwen35moe");
    let layout = recipe.below(8);
    let [merged, scaled, yarn] = [1, 2, 4].map(|bit| layout & bit != 0);
    let mut metadata: Metadata = tokenizer::metadata(Some("gpt-2"));
    metadata.set("general.architecture", architecture);
    metadata.set("general.sampling.temp", 0.5);
    for (key, size) in [
        ("block_count", layers),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads),
        ("attention.head_count_kv", kv_heads),
        ("attention.key_length", head),
        ("attention.sliding_window", window),
        ("rope.dimension_count", rope),
        ("expert_count", experts),
        ("expert_used_count", used),
        ("expert_gating_func", 1),
        ("expert_shared_feed_forward_length", hidden),
        ("full_attention_interval", 2),
        ("ssm.state_size", head),
        ("ssm.group_count", groups),
        ("ssm.time_step_rank", ranks),
    ] {
        metadata.set(format!("{architecture}.{key}"), size as u32);
    }
    for key in
        ["attention.layer_norm_rms_epsilon", "attention.scale", "rope.freq_base", "logit_scale"]
    {
        metadata.set(format!("{architecture}.{key}"), 2.0);
    }
    if yarn {
        metadata.set(format!("{architecture}.rope.scaling.type"), "yarn");
        metadata.set(format!("{architecture}.rope.scaling.factor"), 4.0);
        metadata.set(format!("{architecture}.rope.scaling.original_context_length"), window as u32);
    }

    let mut shapes = vec![
        ("token_embd.weight".into(), vec![width, 8]),
        ("output_norm.weight".into(), vec![width]),
    ];
    for layer in 0..layers {
        let mut add = |name: &str, shape: &[usize]| {
            let ending = if name == "ssm_a" || name.ends_with(".bias") { "" } else { ".weight" };
            shapes.push((format!("blk.{layer}.{name}{ending}"), shape.to_vec()));
            if scaled && shape.len() > 1 && name != "ssm_conv1d" {
                let matrices = shape.get(2).copied().unwrap_or(1);
                shapes.push((format!("blk.{layer}.{name}.scale"), vec![matrices]));
            }
        };
        add("attn_norm", &[width]);
        add(if hybrid { "post_attention_norm" } else { "ffn_norm" }, &[width]);
        if hybrid && layer == 0 {
            let channels = (2 * groups + ranks) * head;
            if merged {
                add("attn_qkv_gate", &[width, channels + ranks * head]);
                add("ssm_beta_alpha", &[width, 2 * ranks]);
            } else {
                add("attn_qkv", &[width, channels]);
                add("attn_gate", &[width, ranks * head]);
                add("ssm_alpha", &[width, ranks]);
                add("ssm_beta", &[width, ranks]);
            }
            add("ssm_out", &[ranks * head, width]);
            add("ssm_conv1d", &[4, channels]);
            add("ssm_a", &[ranks]);
            add("ssm_dt.bias", &[ranks]);
            add("ssm_norm", &[head]);
        } else {
            let query_rows = heads * head * if hybrid { 2 } else { 1 };
            if merged {
                add("attn_qkv", &[width, query_rows + 2 * kv_heads * head]);
            } else {
                add("attn_q", &[width, query_rows]);
                add("attn_k", &[width, kv_heads * head]);
                add("attn_v", &[width, kv_heads * head]);
            }
            add("attn_output", &[heads * head, width]);
            if architecture == "gemma3" {
                add("post_attention_norm", &[width]);
                add("post_ffw_norm", &[width]);
            }
            if architecture == "qwen2" && merged {
                add("attn_qkv.bias", &[query_rows + 2 * kv_heads * head]);
            } else if architecture == "qwen2" {
                add("attn_k.bias", &[kv_heads * head]);
            }
            if architecture.starts_with("qwen3") || architecture == "gemma3" {
                add("attn_q_norm", &[head]);
                add("attn_k_norm", &[head]);
            }
        }
        let mut parts = vec![if experts > 0 { ("_exps", experts) } else { ("", 1) }];
        if experts > 0 {
            add("ffn_gate_inp", &[width, experts]);
        }
        if experts > 0 && hybrid {
            add("ffn_gate_inp_shexp", &[width]);
            parts.push(("_shexp", 1));
        }
        for (suffix, count) in parts {
            if merged && suffix == "_exps" {
                add("ffn_gate_up_exps", &[width, 2 * hidden, count]);
            } else {
                add(&format!("ffn_gate{suffix}"), &[width, hidden, count]);
                add(&format!("ffn_up{suffix}"), &[width, hidden, count]);
            }
            add(&format!("ffn_down{suffix}"), &[hidden, width, count]);
        }
    }

    let (first, step) = (recipe.below(256), recipe.below(256));
    let tensor = |(index, (name, shape)): (usize, (String, Vec<usize>))| {
        let format = Format::ALL[(first + index * step) % Format::ALL.len()];
        let suits = shape[0].is_multiple_of(format.block_len()) && !name.ends_with(".bias");
        let format = if suits { format } else { Format::F32 };
        TensorInfo::new(name, shape.iter().map(|&size| size as u64).collect(), format.into())
            .unwrap()
    };
    let tensors: Vec<_> = shapes.into_iter().enumerate().map(tensor).collect();
    encode(&metadata, &tensors, recipe.below(256) as u8)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let recipe = |architecture: u8, spare: u8| {
        let name = ARCHITECTURES[usize::from(architecture)];
        let experts = if matches!(name, "llama" | "qwen2" | "gemma3") { 0 } else { 3 };
        let window = if matches!(name, "smallthinker" | "gemma3") { 2 } else { 0 };
        let sizes = [2, if spare == 0 { 32 } else { 65 }, 4, 2, 1, 2, 8, experts, 2, window, 1, 2];
        [&[architecture][..], &sizes, &[7 * spare, architecture, 1, 0x11], &[4, 2, 1, spare]]
            .concat()
    };
    (0..ARCHITECTURES.len() as u8).flat_map(|index| [recipe(index, 0), recipe(index, 1)]).collect()
}
