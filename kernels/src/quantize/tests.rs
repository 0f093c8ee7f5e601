use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each quantized format, with the steps that its grid has from zero to the largest weight.
const STEPS: [(Format, f32); 6] = [
    (Format::Q4_K, 7.5),
    (Format::Q5_K, 15.5),
    (Format::Q5_0, 15.0),
    (Format::Q5_1, 15.5),
    (Format::Q6_K, 31.0),
    (Format::Q8_0, 127.0),
];

fn quantized(format: Format, values: &[f32]) -> Vec<u8> {
    // Not zeros, to show a byte that the quantizer leaves unwritten.
    let mut bytes = vec![0xa5; format.bytes(values.len())];
    format.quantize(values, &mut bytes);
    bytes
}

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let mut restored = vec![0.0; values.len()];
    format.dequantize(&quantized(format, values), &mut restored);
    restored
}

fn rms_error(format: Format, values: &[f32]) -> f32 {
    let errors = values.iter().zip(round_trip(format, values)).map(|(a, b)| f64::from(a - b));
    (errors.map(|error| error * error).sum::<f64>() / values.len() as f64).sqrt() as f32
}

/// 256 weights of any magnitude that can be stored: spread, one-sided, constant or sparse.
fn block() -> impl Strategy<Value = Vec<f32>> {
    let shape = prop_oneof![
        prop::collection::vec(-1f32..1.0, 256),
        prop::collection::vec(0.9f32..1.0, 256),
        prop::collection::vec(-1f32..-0.9, 256),
        (-1f32..1.0).prop_map(|value| vec![value; 256]),
        prop::collection::vec(prop_oneof![30 => Just(0.0), 1 => -1f32..1.0], 256),
    ];
    (shape, prop_oneof![-12..16, -140..16]).prop_map(|(values, exponent)| {
        values.into_iter().map(|value| libm::scalbnf(value, exponent)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_error_is_within_half_a_step(values in block()) {
        let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        for (format, steps) in STEPS {
            // No factor is finer than the smallest half.
            let bound = 0.5 * largest / steps + 6e-8;
            let error = rms_error(format, &values);
            prop_assert!(error <= bound, "{format}: {error} > {bound}");
        }
    }

    #[test]
    fn any_bits_give_finite_weights_and_the_same_bytes_on_every_path(
        wild in prop::collection::vec(any::<u32>().prop_map(f32::from_bits), 256),
        tame in block(),
    ) {
        let values = [wild, tame].concat();
        for (format, _) in STEPS {
            prop_assert!(round_trip(format, &values).iter().all(|value| value.is_finite()));
            let mut portable = vec![0; format.bytes(values.len())];
            let blocks = portable.chunks_mut(format.block_bytes());
            for (values, bytes) in values.chunks(format.block_len()).zip(blocks) {
                quantize_portable(format, values, bytes);
            }
            prop_assert_eq!(quantized(format, &values), portable, "{}", format);
        }
    }
}

#[test]
fn zeros_and_nan_become_zeros_and_infinities_saturate() {
    for (format, _) in STEPS {
        assert_eq!(round_trip(format, &[0.0; 256]), [0.0; 256], "{format}");
        assert_eq!(round_trip(format, &[f32::NAN; 256]), [0.0; 256], "{format}");
        for huge in [f32::INFINITY, f32::NEG_INFINITY, 1e30] {
            let ratio = round_trip(format, &[huge; 256])[0] / format.largest_weight();
            assert!((ratio - huge.signum()).abs() < 0.01, "{format}: {ratio}");
        }
    }
}

#[test]
fn weights_on_a_grid_are_kept_even_if_an_end_code_is_unused() {
    for (first, count) in [(0, 16), (1, 15), (0, 15)] {
        let values: Vec<_> = (0..256).map(|i| (first + i % count - 8) as f32 * 63.0).collect();
        assert_eq!(round_trip(Format::Q4_K, &values), values);
    }
}

#[test]
fn floats_round_to_nearest() {
    let values = [1.0 + 3.0 / 512.0, -1.0 - 3.0 / 4096.0];
    assert_eq!(round_trip(Format::F32, &values), values);
    assert_eq!(round_trip(Format::F16, &values), [values[0], -1.0 - 1.0 / 1024.0]);
    assert_eq!(round_trip(Format::BF16, &values), [1.0 + 1.0 / 128.0, -1.0]);
}

#[test]
fn can_quantize_names_the_formats_that_work() {
    for &format in Format::ALL {
        let worked = std::panic::catch_unwind(|| quantized(format, &[1.0; 256])).is_ok();
        assert_eq!(worked, format.can_quantize(), "{format}");
    }
}

/// The bounds are what ggml's `ggml_quantize_chunk` leaves on these values, with no importances.
#[test]
fn bell_shaped_weights_have_less_error_than_with_ggml() {
    let mut state = 1u32;
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 16) as f32 / 65536.0 - 0.5
    };
    let values: Vec<f32> = (0..1 << 16).map(|_| (0..12).map(|_| uniform()).sum()).collect();
    let ggml = [0.07091, 0.036, 0.0423, 0.03767, 0.01765, 0.005285];
    for ((format, _), ggml) in STEPS.into_iter().zip(ggml) {
        let error = rms_error(format, &values);
        assert!(error < 0.99 * ggml, "{format}: {error} against {ggml}");
    }
}
