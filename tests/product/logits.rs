//! The forward pass against float64, and against itself under every setting.
//!
//! `recorded/PRESET.f32` holds the logits at `POSITIONS`, as little-endian floats.
//! `checks/record-logits` writes them with the NumPy program in `checks/reference`, which evaluates
//! each architecture's equations in float64, on the weights as the `gguf` package dequantizes them.

use nibmul_kernels::{Format, Kernels};

use crate::gguf::{File, Tensor, flag, flags, float, int, ints, text};
use crate::models::{PRESETS, Random, VOCABULARY, all_in, model, with_hidden};
use crate::program::{Fixture, floats, scratch_folder};

/// They cross the edge of the sliding window, and that of attention's first piece.
const POSITIONS: [usize; 9] = [0, 1, 2, 7, 8, 40, 255, 256, 279];
pub const NPY_HEADER: usize = 128;

pub fn tokens(len: usize) -> Vec<u32> {
    let mut random = Random::new("tokens");
    (0..len).map(|_| random.bits() % VOCABULARY as u32).collect()
}

#[test]
#[ignore = "writes the inputs for recording"]
fn write_presets() {
    let folder = scratch_folder().join("presets");
    std::fs::create_dir_all(&folder).unwrap();
    crate::mtp_blocks::with_block("qwen35").0.write(&folder.join("qwen35-mtp.gguf"));
    let presets = [PRESETS, &["qwen35-mtp"]].concat();
    let inputs =
        serde_json::json!({"presets": presets, "tokens": tokens(280), "positions": POSITIONS});
    std::fs::write(folder.join("inputs.json"), inputs.to_string()).unwrap();
    PRESETS.iter().for_each(|preset| model(preset).write(&folder.join(format!("{preset}.gguf"))));
}

#[test]
fn every_architecture_matches_float64() {
    PRESETS.iter().for_each(|preset| assert_matches_float64(preset, ""));
}

pub fn assert_matches_float64(preset: &'static str, flags: &str) {
    assert_is_near_record(&Fixture::new(&model(preset)), preset, flags);
}

pub fn assert_is_near_record(fixture: &Fixture, preset: &str, flags: &str) {
    let recorded = format!("tests/product/recorded/{preset}.f32");
    let expected = floats(&std::fs::read(recorded).unwrap());
    let actual = floats(&fixture.logits(&tokens(280), flags)[NPY_HEADER..]);
    assert_eq!((actual.len(), expected.len()), (280 * VOCABULARY, POSITIONS.len() * VOCABULARY));
    let error = |(position, expected): (&usize, &[f32])| {
        actual[position * VOCABULARY..]
            .iter()
            .zip(expected)
            .map(|(a, e)| (a - e).abs())
            .fold(0.0, f32::max)
    };
    let mut errors: Vec<_> = POSITIONS.iter().zip(expected.chunks(VOCABULARY)).map(error).collect();
    errors.sort_by(f32::total_cmp);
    // The logits deviate by about 2. With floats, only the half-precision cache rounds much.
    // Rounded activations do more, and a sharp softmax magnifies that at a position or two.
    let (most, worst) = if preset.ends_with("quantized") { (0.25, 0.75) } else { (0.01, 0.01) };
    assert!(errors[6] < most && errors[8] < worst, "{preset}: {errors:?}");
}

#[test]
fn no_setting_changes_a_bit() {
    for &preset in PRESETS {
        // The long ones wrap the sliding window's ring.
        let tokens = tokens(if matches!(preset, "smallthinker-window" | "gemma4-e" | "gpt-oss") {
            280
        } else {
            40
        });
        let fixture = Fixture::new(&model(preset));
        let expected = fixture.logits(&tokens, "-t 1");
        let minimum = fixture.minimum("-t 2");
        let mut settings =
            ["-t 2 -b 1", "-t 5 -b 7", "-t 2 --memory 1G"].map(String::from).to_vec();
        settings.extend(
            Kernels::supported().map(|kernels| format!("--kernels {} -b 33", kernels.name())),
        );
        settings.extend(
            [0, 150_000, 1_200_000].map(|extra| format!("-t 2 -b 7 --memory {}", minimum + extra)),
        );
        for flags in settings {
            assert!(fixture.logits(&tokens, &flags) == expected, "{preset} differs with {flags}");
        }
    }
}

#[test]
fn the_file_is_numpy_s_format() {
    let file = Fixture::new(&model("llama")).logits(&[1, 2], "");
    let header =
        b"\x93NUMPY\x01\0\x76\0{'descr': '<f4', 'fortran_order': False, 'shape': (2, 258), } ";
    assert!(file.starts_with(header) && file[NPY_HEADER - 1] == b'\n');
}

fn junk() -> Tensor {
    Tensor { shape: vec![3, 5], kind: 0, data: vec![0xff; 60] }
}

pub fn as_ollama_lays_it_out(mut file: File) -> File {
    file.tensors = file
        .tensors
        .into_iter()
        .map(|(name, tensor)| (name.replace("ssm_dt.bias", "ssm_dt"), tensor))
        .collect();
    file.tensors
        .extend(["v.blk.0.attn_q.weight", "mtp.fc.weight"].map(|name| (name.into(), junk())));
    file.set("qwen35.attention.head_count_kv", ints([0, 0, 0, 2]));
    file.keys.remove("qwen35.full_attention_interval");
    file.set("qwen35.ssm.v_head_reordered", flag(true));
    file
}

#[test]
fn other_layouts_of_the_same_weights_give_the_same_bits() {
    let logits = |file: &File| Fixture::new(file).logits(&tokens(9), "");
    let plain = model("qwen35");
    let mut with_draft_block = plain.clone();
    with_draft_block.set("qwen35.block_count", int(5));
    with_draft_block.set("qwen35.nextn_predict_layers", int(1));
    with_draft_block.tensors.insert("blk.4.nextn.eh_proj.weight".into(), junk());
    with_draft_block.set("general.alignment", int(8));
    let mut ollama = as_ollama_lays_it_out(plain.clone());
    assert!(logits(&with_draft_block) == logits(&plain) && logits(&ollama) == logits(&plain));
    ollama.set("qwen35.ssm.v_head_reordered", flag(false));
    assert!(logits(&ollama) != logits(&plain));
}

/// The same weights, merged in every way that llama.cpp's converter can. Only matrices of one
/// format share a tensor.
pub fn merged(mut file: File) -> File {
    let merges: [(&str, &[&str]); 5] = [
        ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
        ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
        ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
        ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
        ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
    ];
    let before = file.tensors.len();
    for (layer, (whole, parts)) in (0..4).flat_map(|layer| merges.map(|merge| (layer, merge))) {
        let name = |part: &str| format!("blk.{layer}.{part}.weight");
        let bias_name = |part: &str| format!("blk.{layer}.{part}.bias");
        let biases: Option<Vec<_>> =
            parts.iter().map(|part| file.tensors.remove(&bias_name(part))).collect();
        let parts: Vec<_> =
            parts.iter().filter_map(|part| file.tensors.remove(&name(part))).collect();
        let Some(Tensor { mut shape, kind, .. }) = parts.first().cloned() else { continue };
        assert!(parts.iter().all(|part| part.kind == kind));
        shape[1] = parts.iter().map(|part| part.shape[1]).sum();
        let (experts, mut data) = (shape.get(2).copied().unwrap_or(1), Vec::new());
        for expert in 0..experts {
            for part in &parts {
                data.extend(part.data.chunks(part.data.len() / experts).nth(expert).unwrap());
            }
        }
        if let Some(biases) = biases {
            let data = biases.into_iter().flat_map(|bias| bias.data).collect();
            file.tensors.insert(bias_name(whole), Tensor { shape: vec![shape[1]], kind: 0, data });
        }
        file.tensors.insert(name(whole), Tensor { shape, kind, data });
    }
    assert!(file.tensors.len() < before);
    file
}

/// Asserts that `changed` gives the bits of `plain`, when mapped, read whole and streamed.
fn assert_same_bits(plain: &File, changed: &File) {
    let (expected, fixture) = (Fixture::new(plain).logits(&tokens(9), ""), Fixture::new(changed));
    let least = format!("--memory {}", fixture.minimum(""));
    for flags in ["", "--memory 1G -b 4", &least] {
        assert!(fixture.logits(&tokens(9), flags) == expected, "{flags}");
    }
}

#[test]
fn merged_tensors_give_the_same_bits() {
    for preset in [
        "llama",
        "granitemoe",
        "smallthinker",
        "qwen2",
        "qwen3moe",
        "qwen35",
        "qwen35moe",
        "qwen4exp",
    ] {
        assert_same_bits(&model(preset), &merged(model(preset)));
    }
    let quantized = all_in("qwen35moe-quantized", Format::Q5_0);
    assert_same_bits(&quantized, &merged(quantized.clone()));
}

/// The same F32 model, with every matrix and expert divided by a factor that a `.scale` tensor
/// gives back. The factors are powers of two, so no rounding changes.
pub fn with_scales(mut file: File) -> File {
    let mut random = Random::new("scales");
    let vector = |values: &[f32]| Tensor {
        shape: vec![values.len()],
        kind: 0,
        data: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    };
    for (name, Tensor { shape, kind, data }) in file.tensors.clone() {
        if shape.len() == 1 || name.contains("token_embd") || name.contains("conv1d") {
            continue;
        }
        let matrices = shape.get(2).copied().unwrap_or(1);
        let scales: Vec<_> = (0..matrices).map(|_| (2 << (random.bits() % 5)) as f32).collect();
        let mut weights = floats(&data);
        for (matrix, scale) in weights.chunks_mut(shape[0] * shape[1]).zip(&scales) {
            matrix.iter_mut().for_each(|weight| *weight /= scale);
        }
        file.tensors.insert(name.replace(".weight", ".scale"), vector(&scales));
        file.tensors.insert(name.replace(".weight", ".input_scale"), vector(&scales));
        file.tensors.insert(name, Tensor { shape, kind, ..vector(&weights) });
    }
    file
}

#[test]
fn scale_tensors_multiply_their_matrices_and_experts() {
    for preset in ["llama", "qwen35moe"] {
        assert_same_bits(&model(preset), &with_scales(model(preset)));
        assert_same_bits(&model(preset), &with_scales(merged(model(preset))));
    }
}

#[test]
fn linear_rope_scaling_divides_every_frequency() {
    let (mut divided, mut stretched) = (model("llama"), model("llama"));
    let divisors = &mut divided.tensors.get_mut("rope_freqs.weight").unwrap().data;
    *divisors = floats(divisors).iter().flat_map(|divisor| (4.0 * divisor).to_le_bytes()).collect();
    stretched.set("llama.rope.scaling.type", text("linear"));
    stretched.set("llama.rope.scaling.factor", float(4.0));
    assert_same_bits(&divided, &stretched);
}

#[test]
fn a_list_of_recurrent_layers_overrides_the_interval() {
    let mut listed = model("qwen35");
    listed.set("qwen35.full_attention_interval", int(2));
    listed.set("qwen35.attention.recurrent_layers", flags([true, true, true, false]));
    assert_same_bits(&model("qwen35"), &listed);
}

#[test]
fn gemma_s_local_layers_follow_a_period_or_a_list_and_have_their_own_base() {
    let with = |key: &str, value| {
        let mut file = model("gemma3");
        file.set(&format!("gemma3.{key}"), value);
        Fixture::new(&file).logits(&tokens(20), "")
    };
    let (pattern, usual) =
        ("attention.sliding_window_pattern", with("rope.freq_base_swa", float(1e4)));
    let listed = |period| flags((1..=7).map(|layer| layer % period != 0));
    assert!(Fixture::new(&model("gemma3")).logits(&tokens(20), "") == usual);
    assert!(with(pattern, int(6)) == usual && with(pattern, listed(6)) == usual);
    assert!(with(pattern, int(2)) == with(pattern, listed(2)) && with(pattern, int(2)) != usual);
    assert!(with("rope.freq_base_swa", float(500.0)) != usual);
}

#[test]
fn qwen3next_s_first_packing_gives_the_same_bits() {
    let mut legacy = model("qwen3next");
    for layer in 0..3 {
        let name = |stem: &str| format!("blk.{layer}.{stem}.weight");
        let [qkv, z] =
            ["attn_qkv", "attn_gate"].map(|stem| legacy.tensors.remove(&name(stem)).unwrap());
        // There are two key heads, each with two value heads, and every head is 32 rows.
        let [qkv, z] = [&qkv, &z].map(|tensor| Vec::from_iter(tensor.data.chunks(32 * 64 * 4)));
        let of_key_head =
            |k: usize| [qkv[k], qkv[2 + k], qkv[4 + 2 * k], qkv[5 + 2 * k], z[2 * k], z[2 * k + 1]];
        let data = [of_key_head(0), of_key_head(1)].concat().concat();
        legacy.tensors.insert(name("ssm_in"), Tensor { shape: vec![64, 384], kind: 0, data });
    }
    assert_same_bits(&model("qwen3next"), &legacy);
}

#[test]
fn longrope_takes_the_short_factors_in_a_context_that_they_were_made_for() {
    let with_only = |kept: &str| {
        let mut file = model("phi3");
        let factors = file.tensors[&format!("rope_factors_{kept}.weight")].clone();
        file.tensors.retain(|name, _| !name.starts_with("rope_factors"));
        file.tensors.insert("rope_freqs.weight".into(), factors);
        Fixture::new(&file).logits(&tokens(9), "")
    };
    let fixture = Fixture::new(&model("phi3"));
    assert!(fixture.logits(&tokens(9), "--ctx 64") == with_only("short"));
    assert!(fixture.logits(&tokens(9), "--ctx 65") == with_only("long"));
}

/// Only a matrix of several chunks is streamed in part, and only then do rows of its bias differ
/// from rows of a chunk.
#[test]
fn a_bias_meets_its_rows_however_the_matrix_is_streamed() {
    let mut file = with_hidden("llama", 12_000);
    let mut random = Random::new("bias");
    let data = (0..12_000).flat_map(|_| (random.bits() as f32 / 4e9).to_le_bytes()).collect();
    file.tensors.insert("blk.1.ffn_up.bias".into(), Tensor { shape: vec![12_000], kind: 0, data });
    let fixture = Fixture::new(&file);
    let (expected, least) = (fixture.logits(&tokens(3), ""), fixture.minimum(""));
    assert!(expected != Fixture::new(&with_hidden("llama", 12_000)).logits(&tokens(3), ""));
    for extra in [0, 8 << 20, 18 << 20] {
        assert!(fixture.logits(&tokens(3), &format!("--memory {}", least + extra)) == expected);
    }
}

#[test]
fn dense_granite_without_multipliers_is_llama() {
    let (llama, mut granite) = (model("llama"), model("llama"));
    granite.keys = llama
        .keys
        .iter()
        .map(|(key, value)| (key.replace("llama.", "granite."), value.clone()))
        .collect();
    granite.set("general.architecture", text("granite"));
    assert!(
        Fixture::new(&granite).logits(&tokens(9), "")
            == Fixture::new(&llama).logits(&tokens(9), "")
    );
}

/// Three shards with their names. The first holds no tensors.
pub fn split(whole: &File) -> [(String, File); 3] {
    [0, 1, 2].map(|index| {
        let mut shard = if index == 0 { whole.clone() } else { File::default() };
        let own = whole
            .tensors
            .clone()
            .into_iter()
            .enumerate()
            .filter(|(number, _)| number % 2 + 1 == index);
        shard.tensors = own.map(|(_, tensor)| tensor).collect();
        shard.set("split.no", int(index));
        shard.set("split.count", int(3));
        (format!("m-0000{}-of-00003.gguf", index + 1), shard)
    })
}

#[test]
fn shards_give_the_same_bits_and_a_missing_one_is_named() {
    let whole = model("granitemoe-quantized");
    let mut fixture = Fixture::new(&whole);
    let expected = fixture.logits(&tokens(9), "");
    split(&whole).iter().for_each(|(name, shard)| shard.write(&fixture.path(name)));
    fixture.model = fixture.path("m-00001-of-00003.gguf");
    for flags in [String::new(), format!("--memory {}", fixture.minimum(""))] {
        assert!(fixture.logits(&tokens(9), &flags) == expected);
    }
    std::fs::remove_file(fixture.path("m-00003-of-00003.gguf")).unwrap();
    fixture.refuses("run hi", "m-00003-of-00003.gguf");
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    // The text spells a control token, which must count as its five bytes.
    let (fixture, text) = (Fixture::new(&model("qwen3moe")), "the quick <end> fox jumps");
    std::fs::write(fixture.path("text"), text).unwrap();
    let mut surprises = Vec::new();
    for chunk in text.as_bytes().chunks_exact(10) {
        let tokens: Vec<_> = chunk.iter().map(|&byte| u32::from(byte)).collect();
        let logits = floats(&fixture.logits(&tokens, "")[NPY_HEADER..]);
        for (row, &next) in logits.chunks(VOCABULARY).zip(&tokens[1..]).skip(5) {
            surprises.push(
                row.iter()
                    .map(|&logit| f64::from(logit - row[next as usize]).exp())
                    .sum::<f64>()
                    .ln(),
            );
        }
    }
    let (result, expected) = (
        fixture.json("perplexity text --ctx 10 -b 3"),
        (surprises.iter().sum::<f64>() / 8.0).exp(),
    );
    assert_eq!((result["tokens"].as_u64(), surprises.len()), (Some(8), 8));
    assert!((result["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5);
    assert_eq!(fixture.json("perplexity text --ctx 10 --chunks 1")["tokens"], 4);
    fixture.refuses("perplexity text", "has 25 tokens");
}
