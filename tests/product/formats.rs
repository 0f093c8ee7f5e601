//! Every weight format, as embeddings, matrices and experts, from the file to the logits.

use nibmul_kernels::Format;

use crate::gguf::{File, Tensor};
use crate::logits::{NPY_HEADER, merged, tokens};
use crate::models::{Random, VOCABULARY, model, with_hidden};
use crate::program::{Fixture, floats};

/// Random blocks with weights of a likely size. Drawing until one suits needs no knowledge of
/// where a format keeps its scales, so a new format is tested without a change here.
fn some_blocks(random: &mut Random, format: Format) -> Vec<Vec<u8>> {
    let draw = || (0..format.block_bytes()).map(|_| random.bits() as u8).collect::<Vec<_>>();
    let suits = |block: &Vec<u8>| {
        let weights = dequantize(format, block);
        let power = weights.iter().map(|weight| weight * weight).sum::<f32>();
        (0.03..0.08).contains(&(power / weights.len() as f32).sqrt())
    };
    std::iter::repeat_with(draw).filter(suits).take(64).collect()
}

fn dequantize(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; bytes.len() / format.block_bytes() * format.block_len()];
    format.dequantize(bytes, &mut weights);
    weights
}

/// A model with every matrix in `format`, and the same weights in F32.
fn twins(format: Format) -> [File; 2] {
    let mut random = Random::new(&format.to_string());
    let blocks = some_blocks(&mut random, format);
    // Where the format allows it, some rows are not a multiple of 256 long.
    let hidden = 192usize.next_multiple_of(format.block_len());
    let mut packed = with_hidden("qwen3moe-quantized", hidden);
    let mut plain = packed.clone();
    for (name, tensor) in packed.tensors.iter_mut().filter(|(_, tensor)| tensor.kind != 0) {
        tensor.kind = format.gguf_type();
        tensor.data.clear();
        for _ in 0..tensor.shape.iter().product::<usize>() / format.block_len() {
            tensor.data.extend_from_slice(&blocks[random.bits() as usize % blocks.len()]);
        }
        let data = bytemuck::cast_slice(&dequantize(format, &tensor.data)).to_vec();
        plain.tensors.insert(name.clone(), Tensor { shape: tensor.shape.clone(), kind: 0, data });
    }
    [packed, plain]
}

#[test]
fn every_format_is_close_to_its_floats_and_the_same_at_any_batch_or_budget() {
    // The float formats are in the recorded models.
    for &format in Format::ALL.iter().filter(|format| format.block_len() > 1) {
        let ([packed, plain], tokens) = (twins(format).map(|file| Fixture::new(&file)), tokens(9));
        let logits = packed.logits(&tokens, "-t 2");
        let paged = format!("-t 2 -b 4 --memory {}", packed.minimum("-t 2"));
        for flags in ["-t 1 -b 1", &paged] {
            assert!(packed.logits(&tokens, flags) == logits, "{format} differs with {flags}");
        }

        let [actual, expected] =
            [logits, plain.logits(&tokens, "")].map(|file| floats(&file[NPY_HEADER..]));
        let error = |(actual, expected): (&[f32], &[f32])| {
            let misses = actual.iter().zip(expected).map(|(a, e)| (a - e) * (a - e));
            (misses.sum::<f32>() / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
        };
        let rows = actual.chunks(VOCABULARY).zip(expected.chunks(VOCABULARY));
        let mut errors: Vec<_> = rows.map(error).collect();
        errors.sort_by(f32::total_cmp);
        // Rounded activations may flip a router. Unrelated logits would be 1.4 apart.
        assert!(errors[4] < 0.08 && errors[8] < 0.6, "{format}: {errors:?}");
    }
}

#[test]
fn convert_refuses_a_type_that_it_cannot_write() {
    let fixture = Fixture::new(&model("llama"));
    for name in ["q2_k", "IQ3_S", "mxfp4"] {
        let output = fixture.pipe(&format!("convert out.gguf --type {name}"), b"");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(name) && message.contains("only to q4_k_m, q8_0 or f16"));
        assert!(output.status.code() == Some(2) && !fixture.path("out.gguf").exists());
    }
}

#[test]
fn convert_gives_a_merged_tensor_the_type_of_its_value_rows() {
    let promoted = |file: File| {
        let mut fixture = Fixture::new(&file);
        fixture.stdout("convert out.gguf");
        fixture.model = fixture.path("out.gguf");
        // Rows this short get Q8_0 in place of Q6_K.
        fixture.json("inspect")["tensor_types"]["Q8_0"]["tensors"].as_u64().unwrap()
    };
    assert_eq!(promoted(merged(model("qwen35"))), promoted(model("qwen35")));
}
