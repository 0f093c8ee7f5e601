use fastrand::Rng;
use half::f16;
use nibmul_kernels::{Kernels, KvHead};
use proptest::prelude::*;

use crate::problems::{assert_close, dot, same_everywhere, seeded, uniform};

proptest! {
    #![proptest_config(seeded(24))]

    /// Consecutive tokens with a causal window, in a ring that is only as long as they need.
    #[test]
    fn attention(
        seed: u64,
        size in prop::sample::select(vec![16, 64, 80, 128, 256]),
        first in prop::sample::select(vec![0, 9, 250, 505, 700]),
        count in 1..16usize,
        window in prop::sample::select(vec![1, 3, 40, 270, 1000]),
        scale in prop::sample::select(vec![0.1, 8.0]),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let end = first + count;
        let (keys, values) = (uniform(rng, end * size, 2.0), uniform(rng, end * size, 2.0));
        let queries = uniform(rng, count * size, 2.0);
        let visible: Vec<_> = (first + 1..=end).map(|end| end.saturating_sub(window)..end).collect();
        let actual = same_everywhere(|kernels| {
            let mut buffer = vec![0; KvHead::buffer_len(size, end.min(window + count))];
            for (position, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
                kernels.remember(&mut buffer, position, key, value);
            }
            let mut out = vec![f32::NAN; queries.len()];
            kernels.attend(KvHead::new(&buffer, size), &queries, &visible, scale, &mut out);
            out
        });

        let rounded = |floats: &[f32]| -> Vec<f32> { floats.iter().map(|&x| f16::from_f32(x).to_f32()).collect() };
        let (keys, values) = (rounded(&keys), rounded(&values));
        for ((query, visible), actual) in queries.chunks(size).zip(visible).zip(actual.chunks(size)) {
            let scores: Vec<_> = visible.clone().map(|p| f64::from(scale) * dot(query, &keys[p * size..])).collect();
            let max = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - max).exp()).collect();
            let (sum, mut expected) = (weights.iter().sum::<f64>(), vec![0.0; size]);
            for (position, weight) in visible.zip(weights) {
                for (total, &value) in expected.iter_mut().zip(&values[position * size..]) {
                    *total += weight / sum * f64::from(value);
                }
            }
            assert_close(actual, |i| expected[i], 1e-4 * f64::from(scale));
        }
    }
}

#[test]
fn a_huge_value_does_not_spoil_the_tokens_before_it() {
    let actual = same_everywhere(|kernels: Kernels| {
        let mut buffer = vec![0; KvHead::buffer_len(16, 2)];
        kernels.remember(&mut buffer, 0, &[0.0; 16], &[1.0; 16]);
        kernels.remember(&mut buffer, 1, &[0.0; 16], &[1e9; 16]);
        let mut out = vec![0.0; 32];
        kernels.attend(KvHead::new(&buffer, 16), &[1.0; 32], &[0..1, 0..2], 1.0, &mut out);
        out
    });
    assert_eq!((actual[0], actual[16]), (1.0, (1.0 + 65504.0) / 2.0));
}
