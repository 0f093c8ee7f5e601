//! The forward pass against float64, and against itself under every setting.
//!
//! `recorded/PRESET.f32` holds the logits at `POSITIONS`, as little-endian floats. They come from
//! a separate NumPy program that evaluates each architecture's equations in float64 on the
//! weights as the `gguf` Python package dequantizes them. Its inputs are the files that
//! `cargo test --test product -- --ignored write_presets` writes to `target/tmp/presets`.

use nibmul_kernels::Kernels;

use crate::gguf::{File, Tensor, flag, int, ints, text};
use crate::models::{PRESETS, Random, VOCABULARY, model};
use crate::program::{Fixture, floats, scratch_folder};

/// They cross the edge of the sliding window, and that of attention's first piece.
const POSITIONS: [usize; 9] = [0, 1, 2, 7, 8, 40, 255, 256, 279];
const NPY_HEADER: usize = 128;

pub fn tokens(len: usize) -> Vec<u32> {
    let mut random = Random::new("tokens");
    (0..len).map(|_| random.bits() % VOCABULARY as u32).collect()
}

#[test]
#[ignore = "writes the inputs for recording"]
fn write_presets() {
    let folder = scratch_folder().join("presets");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("tokens.json"), format!("{:?}", tokens(280))).unwrap();
    PRESETS.iter().for_each(|preset| model(preset).write(&folder.join(format!("{preset}.gguf"))));
}

#[test]
fn every_architecture_matches_float64() {
    PRESETS.into_iter().for_each(|preset| assert_matches_float64(preset, ""));
}

pub fn assert_matches_float64(preset: &'static str, flags: &str) {
    let recorded = format!("tests/product/recorded/{preset}.f32");
    let expected = floats(&std::fs::read(recorded).unwrap());
    let actual = floats(&Fixture::new(&model(preset)).logits(&tokens(280), flags)[NPY_HEADER..]);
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
    // Rounded activations do more, and now and then flip a router's choice.
    let (error, limit) =
        if preset.ends_with("quantized") { (errors[6], 0.25) } else { (errors[8], 0.01) };
    assert!(error < limit, "{preset}: {errors:?}");
}

#[test]
fn no_setting_changes_a_bit() {
    for preset in PRESETS {
        // The long one wraps the sliding window's ring.
        let tokens = tokens(if preset.ends_with("window") { 280 } else { 40 });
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

#[test]
fn fused_gate_and_up_tensors_give_the_same_bits() {
    let mut file = model("qwen35moe");
    let expected = Fixture::new(&file).logits(&tokens(9), "");
    for layer in 1..4 {
        let name = |part: &str| format!("blk.{layer}.ffn_{part}_exps.weight");
        let [gate, up] = ["gate", "up"].map(|part| file.tensors.remove(&name(part)).unwrap().data);
        let pairs = gate.chunks(gate.len() / 8).zip(up.chunks(up.len() / 8));
        let data = pairs.flat_map(|(gate, up)| [gate, up].concat()).collect();
        file.tensors.insert(name("gate_up"), Tensor { shape: vec![64, 128, 8], kind: 0, data });
    }
    let fixture = Fixture::new(&file);
    for flags in [String::new(), "--memory 1G".into(), format!("--memory {}", fixture.minimum(""))]
    {
        assert!(fixture.logits(&tokens(9), &flags) == expected, "{flags}");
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

#[test]
fn shards_give_the_same_bits_and_a_missing_one_is_named() {
    let whole = model("granitemoe-quantized");
    let mut fixture = Fixture::new(&whole);
    let expected = fixture.logits(&tokens(9), "");
    for index in 0..3 {
        // The first shard holds no tensors.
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
        shard.write(&fixture.path(&format!("m-0000{}-of-00003.gguf", index + 1)));
    }
    fixture.model = fixture.path("m-00001-of-00003.gguf");
    for flags in [String::new(), format!("--memory {}", fixture.minimum(""))] {
        assert!(fixture.logits(&tokens(9), &flags) == expected);
    }
    std::fs::remove_file(fixture.path("m-00003-of-00003.gguf")).unwrap();
    fixture.refuses("run hi", "m-00003-of-00003.gguf");
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let (fixture, text) = (Fixture::new(&model("qwen3moe")), "the quick brown fox jumps");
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
