use fastrand::Rng;
use half::f16;
use nibmul_kernels::{CacheType, Kernels, KvHead, LatentHead};
use proptest::prelude::*;

use crate::problems::{assert_close, dot, same_everywhere, seeded, uniform};

fn cache_types() -> impl Strategy<Value = CacheType> {
    prop::sample::select(vec![CacheType::F16, CacheType::Q8_0])
}

/// What a cache keeps of some heads of `size`.
fn rounded(kind: CacheType, floats: &[f32], size: usize) -> Vec<f32> {
    let half = |x: f32| f16::from_f32(x).to_f32();
    let blocks = floats.chunks(size).flat_map(|head| head.chunks(32));
    let round = |block: &[f32]| -> Vec<f32> {
        let largest = block.iter().fold(0.0, |max, x| x.abs().max(max));
        let coded = |x: f32| (x * (127.0 / largest)).round_ties_even() * half(largest / 127.0);
        block.iter().map(|&x| if kind == CacheType::F16 { half(x) } else { coded(x) }).collect()
    };
    blocks.flat_map(round).collect()
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Consecutive tokens with a causal window, in a ring that is only as long as they need.
    #[test]
    fn attention(
        seed: u64,
        size in prop::sample::select(vec![16, 64, 80, 128, 256, 512]),
        first in prop::sample::select(vec![0, 9, 250, 505, 700]),
        count in 1..16usize,
        window in prop::sample::select(vec![1, 3, 40, 270, 1000]),
        scale in prop::sample::select(vec![0.1, 8.0]),
        has_sinks: bool,
        kind in cache_types(),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let end = first + count;
        let (keys, values) = (uniform(rng, end * size, 2.0), uniform(rng, end * size, 2.0));
        let (queries, sinks) = (uniform(rng, count * size, 2.0), uniform(rng, count, 30.0 * scale));
        let visible: Vec<_> = (first + 1..=end).map(|end| end.saturating_sub(window)..end).collect();
        let actual = same_everywhere(|kernels| {
            let mut buffer = vec![0; kind.buffer_len(size, end.min(window + count))];
            for (position, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
                kernels.append_kv(kind, &mut buffer, position, [key, value]);
            }
            let mut out = vec![f32::NAN; queries.len()];
            let head = KvHead::of_type(kind, &buffer, size);
            match has_sinks {
                true => kernels.attend_with_sinks(head, &queries, &visible, scale, &sinks, &mut out),
                false => kernels.attend(head, &queries, &visible, scale, &mut out),
            }

            // The pieces, taken apart and merged, give the same bits.
            let within = |piece: usize, seen: &std::ops::Range<usize>| seen.start.max(256 * piece)..seen.end.min(256 * piece + 256);
            let pieces = Vec::from_iter((0..end.div_ceil(256)).map(|piece| {
                let (visible, mut out) = (Vec::from_iter(visible.iter().map(|seen| within(piece, seen))), vec![f32::NAN; count * (size + 2)]);
                kernels.attend_piece(head, &queries, &visible, scale, &mut out);
                out
            }));
            for (query, expected) in out.chunks(size).enumerate() {
                let (seen, mut merged) = ((0..pieces.len()).filter(|&piece| !within(piece, &visible[query]).is_empty()), vec![f32::NAN; size]);
                kernels.merge_pieces(has_sinks.then_some(sinks[query]), seen.map(|piece| &pieces[piece][query * (size + 2)..][..size + 2]), &mut merged);
                assert_eq!(bytemuck::cast_slice::<_, u32>(&merged), bytemuck::cast_slice::<_, u32>(expected));
            }
            out
        });

        let (keys, values) = (rounded(kind, &keys, size), rounded(kind, &values, size));
        for (((query, visible), actual), sink) in queries.chunks(size).zip(visible).zip(actual.chunks(size)).zip(sinks) {
            let mut scores: Vec<_> = visible.clone().map(|p| f64::from(scale) * dot(query, &keys[p * size..])).collect();
            scores.extend(has_sinks.then_some(f64::from(sink)));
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

    /// An ordinary head whose values are its keys has the latent values at the end of each result.
    #[test]
    fn a_latent_head_is_an_ordinary_one_without_the_copy(
        seed: u64,
        (size, value_size) in prop::sample::select(vec![(16, 16), (48, 32), (144, 80), (512, 448)]),
        first in prop::sample::select(vec![0usize, 9, 250, 505]),
        count in 1..16usize,
        window in prop::sample::select(vec![40, 1000]),
    ) {
        let (rng, end) = (&mut Rng::with_seed(seed), first + count);
        let (keys, queries) = (uniform(rng, end * size, 2.0), uniform(rng, count * size, 2.0));
        let visible: Vec<_> = (first + 1..=end).map(|end| end.saturating_sub(window)..end).collect();
        let actual = same_everywhere(|kernels| {
            let mut buffer = vec![0; LatentHead::buffer_len(size, end.min(window + count))];
            keys.chunks(size).enumerate().for_each(|(at, key)| kernels.append_latent(&mut buffer, at, key));
            let (mut scratch, mut out) = (vec![u16::MAX; LatentHead::buffer_len(size, 1)], vec![f32::NAN; count * value_size]);
            kernels.attend_latent(LatentHead::new(&buffer, size, value_size), &queries, &visible, (0.1, &[]), &mut scratch, &mut out);
            out
        });

        let (kernels, mut buffer) = (Kernels::best(), vec![0; KvHead::buffer_len(size, end)]);
        keys.chunks(size).enumerate().for_each(|(at, key)| kernels.remember(&mut buffer, at, key, key));
        let mut whole = vec![0.0; count * size];
        kernels.attend(KvHead::new(&buffer, size), &queries, &visible, 0.1, &mut whole);
        let expected: Vec<_> = whole.chunks(size).flat_map(|result| &result[size - value_size..]).copied().collect();
        prop_assert_eq!(actual, expected);
    }

    #[test]
    fn gathering_blocks_is_appending_their_positions(seed: u64, count in 0..70usize, kind in cache_types()) {
        let (rng, size) = (&mut Rng::with_seed(seed), 48);
        let rows = [(); 2].map(|()| uniform(rng, 400 * size, 2.0));
        let filled = |positions: Vec<usize>| {
            let mut buffer = vec![0; kind.buffer_len(size, 400)];
            for (to, from) in positions.into_iter().enumerate() {
                let [key, value] = rows.each_ref().map(|rows| &rows[from * size..][..size]);
                Kernels::best().append_kv(kind, &mut buffer, to, [key, value]);
            }
            buffer
        };
        let blocks: Vec<_> = (0..count).map(|_| rng.u32(..100)).collect();
        let mut gathered = filled(vec![]);
        KvHead::of_type(kind, &filled((0..400).collect()), size).gather(&blocks, &mut gathered);
        let positions = blocks.iter().flat_map(|&block| 4 * block as usize..4 * block as usize + 4);
        prop_assert!(gathered == filled(positions.collect()));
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
