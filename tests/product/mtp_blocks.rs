//! The presets that can have an MTP block, with one.

use super::gguf::{File, Tensor, int, ints};
use super::models::{Random, model};

pub const WIDTH: usize = 64;
/// Each family that has such a block, its number of layers, and those that the block is a copy of.
pub const FAMILIES: [(&str, usize, &[usize]); 9] = [
    ("qwen35", 4, &[3]),
    ("qwen35moe", 4, &[3]),
    ("qwen3next", 4, &[3]),
    ("qwen4exp", 4, &[3]),
    ("glm4moe", 3, &[2]),
    ("deepseek2", 3, &[2]),
    ("deepseek4", 3, &[2]),
    ("glm5-next", 3, &[1]),
    ("nemotron_h_moe", 4, &[1, 2]),
];

pub fn set(
    file: &mut File,
    name: &str,
    shape: &[usize],
    mut value: impl FnMut(usize, usize) -> f32,
) {
    let places = (0..shape.iter().product()).map(|at: usize| (at / shape[0], at % shape[0]));
    let data = places.flat_map(|(row, column)| value(row, column).to_le_bytes()).collect();
    file.tensors.insert(format!("{name}.weight"), Tensor { shape: shape.into(), kind: 0, data });
}

/// The preset with a block of random weights, and the start of that block's own names.
pub fn with_block(preset: &'static str) -> (File, String) {
    let (_, layers, sources) = FAMILIES.into_iter().find(|family| family.0 == preset).unwrap();
    let (mut file, block, mut random) =
        (model(preset), format!("blk.{layers}"), Random::new("mtp"));
    for (name, tensor) in file.tensors.clone() {
        let own = sources.iter().find_map(|layer| name.strip_prefix(&format!("blk.{layer}.")));
        let head = name.strip_prefix("output_hc_").map(|rest| format!("nextn.hc_head_{rest}"));
        file.tensors
            .extend(own.map(String::from).or(head).map(|rest| (format!("{block}.{rest}"), tensor)));
    }
    let mut uniform =
        |low: f32, high: f32| low + (high - low) * (random.bits() % 1000) as f32 / 1000.0;
    for norm in ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm", "post_attention_norm"] {
        set(&mut file, &format!("{block}.{norm}"), &[WIDTH], |_, _| uniform(0.6, 1.5));
    }
    set(&mut file, &format!("{block}.nextn.eh_proj"), &[2 * WIDTH, WIDTH], |_, _| {
        uniform(-0.2, 0.2)
    });

    let mut keys = vec![("block_count", int(layers + 1)), ("nextn_predict_layers", int(1))];
    keys.extend(match preset {
        "deepseek4" => vec![("attention.compress_ratios", ints([0, 16, 4, 0]))],
        "nemotron_h_moe" => vec![
            ("attention.head_count_kv", ints([0, 0, 2, 0, 2])),
            ("feed_forward_length", ints([0, 64, 0, 64, 64])),
            ("moe_latent_size", ints([0, 0, 0, 32, 0])),
        ],
        _ => vec![],
    });
    keys.into_iter().for_each(|(key, value)| file.set(&format!("{preset}.{key}"), value));
    (file, format!("{block}.nextn"))
}
