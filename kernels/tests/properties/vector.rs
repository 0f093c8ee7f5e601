use fastrand::Rng;
use nibmul_kernels::{Activation, Kernels, Pairing, Rope, exp};
use proptest::prelude::*;

use crate::problems::{assert_close, same_everywhere, seeded, uniform, updated};

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn norm(seed: u64, len in 1..200usize) {
        let rng = &mut Rng::with_seed(seed);
        let (x, weights) = (uniform(rng, len, 9.0), uniform(rng, len, 2.0));
        let actual = same_everywhere(|k| updated(&x, |x| k.rms_norm(x, &weights, 0.25)));
        let rms = (x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / len as f64 + 0.25).sqrt();
        assert_close(&actual, |i| f64::from(x[i]) * f64::from(weights[i]) / rms, 1e-6);
    }

    #[test]
    fn streaming_reads_every_byte(at: usize, len in 1..40usize) {
        let (mut bytes, at) = (vec![0; 256 * len + 6], at % (256 * len));
        bytes[at] = 1;
        for kernels in Kernels::supported() {
            prop_assert_eq!(kernels.stream(&bytes), 1 << (at % 4 * 8));
        }
    }

    #[test]
    fn add_scaled(seed: u64, len in 1..70usize) {
        let rng = &mut Rng::with_seed(seed);
        let (x, y) = (uniform(rng, len, 9.0), uniform(rng, len, 9.0));
        let actual = same_everywhere(|k| updated(&x, |x| k.add_scaled(x, 0.22, &y)));
        assert_close(&actual, |i| f64::from(x[i]) + f64::from(0.22f32) * f64::from(y[i]), 1e-7);
    }

    #[test]
    fn gates(seed: u64, len in 1..70usize, limit in prop::sample::select(vec![0.0, 1.0, 20.0, 300.0])) {
        let rng = &mut Rng::with_seed(seed);
        let (x, gates) = (uniform(rng, len, 3.0), uniform(rng, len, limit));
        type Function = fn(f64) -> f64;
        let functions: [(_, Function); 4] = [
            (Activation::Silu, |g| g / (1.0 + (-g).exp())),
            (Activation::Sigmoid, |g| 1.0 / (1.0 + (-g).exp())),
            (Activation::Relu, |g| g.max(0.0)),
            (Activation::Gelu, |g| {
                let inner = (2.0 / std::f64::consts::PI).sqrt() * (g + 0.044715 * g.powi(3));
                g / 2.0 * (1.0 + inner.tanh())
            }),
        ];
        for (activation, function) in functions {
            let actual = same_everywhere(|k| updated(&x, |x| k.gate(activation, &gates, x)));
            assert_close(&actual, |i| f64::from(x[i]) * function(gates[i].into()), 1e-6);
        }
    }

    #[test]
    fn clamped_swiglu(seed: u64, len in 1..70usize) {
        let rng = &mut Rng::with_seed(seed);
        let (x, gates) = (uniform(rng, len, 12.0), uniform(rng, len, 12.0));
        let actual = same_everywhere(|k| updated(&x, |x| k.gate(Activation::ClampedSwiglu, &gates, x)));
        let expected = |i: usize| {
            let gate = f64::from(gates[i]).min(7.0);
            (f64::from(x[i]).clamp(-7.0, 7.0) + 1.0) * gate / (1.0 + (-1.702 * gate).exp())
        };
        assert_close(&actual, expected, 1e-6);
    }

    #[test]
    fn soft_cap(seed: u64, len in 1..70usize) {
        let x = uniform(&mut Rng::with_seed(seed), len, 200.0);
        let actual = same_everywhere(|k| updated(&x, |x| k.soft_cap(x, 30.0)));
        assert_close(&actual, |i| 30.0 * (f64::from(x[i]) / 30.0).tanh(), 1e-5);
    }

    #[test]
    fn softmax(seed: u64, len in 1..200usize, limit in 0.0..70f32) {
        let x = uniform(&mut Rng::with_seed(seed), len, limit);
        let actual = same_everywhere(|k| updated(&x, |x| k.softmax(x)));
        let sum: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
        assert_close(&actual, |i| f64::from(x[i]).exp() / sum, 1e-6);
    }

    #[test]
    fn rope(seed: u64, pairs in 1..70usize, position in 0..300_000usize, adjacent: bool) {
        let x = uniform(&mut Rng::with_seed(seed), 2 * pairs + 5, 2.0);
        let pairing = if adjacent { Pairing::Adjacent } else { Pairing::Halves };
        let frequencies: Vec<_> = (0..pairs).map(|pair| Rope::frequency(1e4, pair, pairs)).collect();
        let mut table = vec![0.0; 4 * pairs];
        Rope::fill(pairing, &frequencies, position, &mut table);
        let actual = same_everywhere(|k| updated(&x, |x| k.rotate(Rope::new(pairing, &table), x)));
        let mut expected: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
        for pair in 0..pairs {
            let (i, j) = if adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (sin, cos) = (position as f64 / 1e4f64.powf(pair as f64 / pairs as f64)).sin_cos();
            let (a, b) = (expected[i], expected[j]);
            (expected[i], expected[j]) = (a * cos - b * sin, a * sin + b * cos);
        }
        assert_close(&actual, |i| expected[i], 1e-6);
    }
}

#[test]
fn exp_is_as_accurate_as_it_claims() {
    for step in -87_000..=87_000 {
        let x = step as f32 / 1000.0;
        assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "exp({x})");
    }
}
