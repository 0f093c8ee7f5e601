//! Random problems that favour the edges.

use fastrand::Rng;
use nibmul_kernels::{Format, Kernels};
use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Asserts that every kernel set gives scalar's bits, and returns them as floats.
pub fn same_everywhere(run: impl Fn(Kernels) -> Vec<f32>) -> Vec<f32> {
    let expected = run(Kernels::SCALAR);
    for kernels in Kernels::supported().skip(1) {
        let actual = run(kernels);
        assert_eq!(actual.len(), expected.len());
        for (i, (a, e)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(a.to_bits(), e.to_bits(), "{}: value {i} is {a}, not {e}", kernels.name());
        }
    }
    expected
}

pub fn uniform(rng: &mut Rng, len: usize, limit: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

/// Noise, or the extremes that would overflow a 16-bit sum, or values that tie when rounded.
pub fn activations(rng: &mut Rng, len: usize) -> Vec<f32> {
    match rng.u8(..7) {
        0 => vec![1.0; len],
        1 => vec![-1.0; len],
        2 => (0..len).map(|_| if rng.bool() { 3.0 } else { -3.0 }).collect(),
        3 => (0..len)
            .map(|i| if i % 32 == 0 { 127.0 } else { rng.i8(-126..126) as f32 + 0.5 })
            .collect(),
        4 => uniform(rng, len, 1.0).iter().map(|x| x.powi(15) * f32::from(rng.u8(..2))).collect(),
        _ => uniform(rng, len, 4.0),
    }
}

/// One row of noise or of one extreme byte, with finite factors.
pub fn weights(rng: &mut Rng, format: Format, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; format.bytes(len)];
    match [0x00, 0xff, 0x80, 0x7f].get(rng.usize(..8)) {
        Some(&byte) => bytes.fill(byte),
        None => rng.fill(&mut bytes),
    }
    for block in bytes.chunks_mut(format.block_bytes()) {
        let [a, b] = [(); 2].map(|()| half::f16::from_f32(rng.f32() - 0.5).to_le_bytes());
        match format {
            Format::F32 => block.copy_from_slice(&(rng.f32() - 0.5).to_le_bytes()),
            Format::BF16 => block.copy_from_slice(&(rng.f32() - 0.5).to_le_bytes()[2..]),
            Format::Q6_K => block[208..].copy_from_slice(&a),
            Format::Q3_K => block[108..].copy_from_slice(&a),
            Format::Q2_K => block[80..].copy_from_slice(&[a, b].concat()),
            // This clears the top bit of the exponent, which is spread over the last bytes.
            Format::IQ1_M => block[55] &= !0x40,
            Format::MXFP4 => block[0] = rng.u8(110..140),
            Format::NVFP4 => {}
            Format::Q4_1 | Format::Q5_1 | Format::Q4_K | Format::Q5_K => {
                block[..4].copy_from_slice(&[a, b].concat());
            }
            _ => block[..2].copy_from_slice(&a),
        }
    }
    bytes
}

/// A copy of `values` after `update`.
pub fn updated(values: &[f32], update: impl FnOnce(&mut [f32])) -> Vec<f32> {
    let mut copy = values.to_vec();
    update(&mut copy);
    copy
}

/// The tolerance is absolute below 1, and relative above.
pub fn assert_close(actual: &[f32], expected: impl Fn(usize) -> f64, tolerance: f64) {
    for (i, &actual) in actual.iter().enumerate() {
        let error = (f64::from(actual) - expected(i)).abs() / expected(i).abs().max(1.0);
        assert!(error <= tolerance, "value {i} is {actual}, not {}", expected(i));
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
