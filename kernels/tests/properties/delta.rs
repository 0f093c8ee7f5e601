use fastrand::Rng;
use nibmul_kernels::Grid;
use proptest::prelude::*;

use crate::problems::{assert_close, same_everywhere, seeded, uniform, updated};

const TOKENS: usize = 6;

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn convolution(seed: u64, has_biases: bool, channels in prop::sample::select(vec![32, 128])) {
        let rng = &mut Rng::with_seed(seed);
        let (taps, x) = (uniform(rng, 4 * channels, 1.0), uniform(rng, TOKENS * channels, 2.0));
        let biases = uniform(rng, if has_biases { channels } else { 0 }, 1.0);
        let actual = same_everywhere(|kernels| updated(&x, |x| {
            let mut history = vec![0.0; 3 * channels];
            x.chunks_mut(channels).for_each(|token| kernels.convolve_with_biases(&taps, &biases, &mut history, token));
        }));
        let expected = |i: usize| {
            let tap = |age: usize| f64::from(taps[i % channels * 4 + 3 - age]);
            let sum: f64 = (0..4.min(i / channels + 1)).map(|age| tap(age) * f64::from(x[i - age * channels])).sum();
            let sum = sum + f64::from(*biases.get(i % channels).unwrap_or(&0.0));
            sum / (1.0 + (-sum).exp())
        };
        assert_close(&actual, expected, 2e-6);
    }

    #[test]
    fn scan(seed: u64, corrects: bool, rate in 0.0..1f32) {
        let (rng, size, values) = (&mut Rng::with_seed(seed), 20, 64);
        let [q, k, logarithms] = [(); 3].map(|()| uniform(rng, TOKENS * size, 0.4));
        let v = uniform(rng, TOKENS * values, 2.0);
        let actual = same_everywhere(|kernels| updated(&v, |v| {
            let (mut state, decays) = (vec![0.0; size * values], updated(&logarithms, |all| kernels.exp(all)));
            for (token, v) in v.chunks_mut(values).enumerate() {
                kernels.scan_step(&mut state, [&q, &k, &decays].map(|all| &all[token * size..][..size]), v, rate, corrects);
            }
        }));
        let dot = |row: &[f64], x: &[f32]| row.iter().zip(x).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
        let (mut state, mut expected) = (vec![vec![0.0; size]; values], Vec::new());
        for (i, &v) in v.iter().enumerate() {
            let (row, start) = (&mut state[i % values], i / values * size);
            row.iter_mut().zip(&logarithms[start..]).for_each(|(cell, &x)| *cell *= f64::from(x).exp());
            let correction = f64::from(rate) * (f64::from(v) - if corrects { dot(row, &k[start..]) } else { 0.0 });
            row.iter_mut().zip(&k[start..]).for_each(|(cell, &k)| *cell += correction * f64::from(k));
            expected.push(dot(row, &q[start..]));
        }
        assert_close(&actual, |i| expected[i], 1e-5);
    }

    #[test]
    fn delta_net(seed: u64, size in prop::sample::select(vec![32, 128]), decay in 0.0..1f32, rate in 0.0..1f32) {
        let rng = &mut Rng::with_seed(seed);
        let [q, k, v] = [0.2, 0.2, 2.0].map(|limit| uniform(rng, TOKENS * size, limit));
        let actual = same_everywhere(|kernels| updated(&v, |v| {
            let mut state = vec![0.0; size * size];
            for ((q, k), v) in q.chunks(size).zip(k.chunks(size)).zip(v.chunks_mut(size)) {
                kernels.delta_step(&mut state, [q, k], v, decay, rate);
            }
        }));
        let tokens: Vec<_> = q.chunks(size).zip(k.chunks(size)).map(|(q, k)| [q, k]).collect();
        let together = |decays: &[f32], rates: &[f32]| same_everywhere(|kernels| updated(&v, |v| {
            kernels.delta_steps(&mut vec![0.0; size * size], &tokens, [decays, rates], Grid::new(v, size));
        }));
        prop_assert_eq!(&together(&[decay; TOKENS], &[rate; TOKENS]), &actual);
        together(&uniform(rng, TOKENS, 1.0), &uniform(rng, TOKENS, 1.0));
        let dot = |row: &[f64], x: &[f32]| row.iter().zip(x).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
        let (mut state, mut expected) = (vec![vec![0.0; size]; size], Vec::new());
        for (i, &v) in v.iter().enumerate() {
            let (row, token) = (&mut state[i % size], i - i % size);
            row.iter_mut().for_each(|cell| *cell *= f64::from(decay));
            let correction = f64::from(rate) * (f64::from(v) - dot(row, &k[token..]));
            row.iter_mut().zip(&k[token..]).for_each(|(cell, &k)| *cell += correction * f64::from(k));
            expected.push(dot(row, &q[token..]));
        }
        assert_close(&actual, |i| expected[i], 1e-5);
    }
}
