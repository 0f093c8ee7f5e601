//! Quantized products have the CPU's bits. Float products and norms are within 1e-5 of it.

use fastrand::Rng;
use nibmul_cuda::{Effect, Matrix, Product, ScratchSizes, Source, Variant};
use nibmul_kernels::{Activation, Encoding, Format};
use proptest::prelude::*;

use crate::problems::{activations, seeded, uniform, updated};
use crate::rig::{Rig, SCALAR, Weights, assert_same_bits, assert_same_bits_for, assert_within};

/// One token takes `dp4a`. Up to 32 take `mma` with split-K, and more take it in blocks of 64.
const TOKENS: [usize; 6] = [1, 2, 4, 9, 32, 70];
/// The variants that keep the bits, each with a number of tokens for which it has a kernel of its own.
const VARIANTS: [(Variant, usize); 6] = [
    (Variant::SplitK, 1),
    (Variant::Dp4a, 4),
    (Variant::Dp4a, 5),
    (Variant::DeepPipeline, 33),
    (Variant::PlainProducts, 1),
    (Variant::PlainProducts, 3),
];

/// The default kernels with each number of `TOKENS`, and then the `VARIANTS`.
fn every_path() -> impl Iterator<Item = (Option<Variant>, usize)> {
    let variants = VARIANTS.map(|(variant, tokens)| (Some(variant), tokens));
    TOKENS.map(|tokens| (None, tokens)).into_iter().chain(variants)
}

fn assert_matches(format: Format, actual: &[f32], expected: &[f32]) {
    match format.encoding() {
        Encoding::F32 => assert_within(actual, expected, 1e-5),
        _ => assert_same_bits_for(format, actual, expected),
    }
}

fn columns(rng: &mut Rng, format: Format) -> usize {
    let step = format.block_len().max(8);
    step * rng.usize(1..=1536 / step)
}

/// Multiplies `x` by every matrix together. Each output starts as `before`.
fn multiply(
    rig: &mut Rig,
    (x, norm): (&[f32], Option<&[f32]>),
    matrices: &[(&Weights, Effect<Matrix>)],
    before: f32,
) -> Vec<Vec<f32>> {
    let columns = matrices[0].0.columns;
    let tokens = x.len() / columns;
    let sizes = ScratchSizes { tokens, columns, normed_columns: columns, ..Default::default() };
    let (scratch, norm) = (rig.scratch(sizes), norm.map(|norm| (rig.put(norm), 1e-5)));
    let source = Source { values: rig.put(x), rows: tokens, columns, norm };
    let product = |&(weights, effect): &(&Weights, Effect<Matrix>)| {
        let out = rig.put(&vec![before; tokens * weights.rows]);
        Product::new(rig.matrix(weights), effect, out)
    };
    let products: Vec<_> = matrices.iter().map(product).collect();
    rig.0.multiply(&scratch, &source, &products, None);
    products.iter().map(|product| rig.get(product.out)).collect()
}

fn store(rig: &mut Rig, x: &[f32], norm: Option<&[f32]>, weights: &Weights) -> Vec<f32> {
    multiply(rig, (x, norm), &[(weights, Effect::Store(1.0))], f32::NAN).remove(0)
}

fn quantized_formats() -> impl Iterator<Item = Format> + Clone {
    Format::ALL.iter().copied().filter(|format| format.encoding() != Encoding::F32)
}

proptest! {
    #![proptest_config(seeded(3))]

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn every_format_matches_scalar_and_no_batch_or_variant_changes_a_bit(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        for &format in Format::ALL {
            let (rows, columns) = (rng.usize(1..150), columns(rng, format));
            let weights = Weights::random(rng, format, rows, columns);
            let x: Vec<_> = (0..TOKENS[5]).flat_map(|_| activations(rng, columns)).collect();
            rig.select(None);
            let all = store(rig, &x, None, &weights);
            assert_matches(format, &all, &weights.times(&x));
            for (variant, tokens) in every_path().filter(|&(_, tokens)| tokens < TOKENS[5]) {
                rig.select(variant);
                let some = store(rig, &x[..tokens * columns], None, &weights);
                assert_same_bits_for(format!("{format} x{tokens} {variant:?}"), &some, &all[..tokens * rows]);
            }
        }
    }

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn effects_and_mixed_formats_share_a_launch(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        // A case has room for nearly all formats, in any company.
        let mut formats = Format::ALL.to_vec();
        rng.shuffle(&mut formats);
        let mut formats = formats.into_iter().cycle();
        for (variant, tokens) in every_path() {
            rig.select(variant);
            let (x, rows) = (uniform(rng, tokens * 512, 0.01), rng.usize(1..70));
            let [gate, up, added, stored] =
                [rows, rows, 9, 33].map(|rows| Weights::random(rng, formats.next().unwrap(), rows, 512));
            let activation = rng.choice([Activation::Silu, Activation::Relu, Activation::Sigmoid, Activation::Gelu]).unwrap();
            let gating = Effect::Gate(rig.matrix(&gate), activation);
            let effects = [(&up, gating), (&added, Effect::Add(0.3)), (&stored, Effect::Store(0.7))];
            let actual = multiply(rig, (&x, None), &effects, 2.0);

            let [gates, ups, added, stored] = [&gate, &up, &added, &stored].map(|w| store(rig, &x, None, w));
            assert_same_bits(&actual[0], &updated(&ups, |ups| SCALAR.gate(activation, &gates, ups)));
            let total = updated(&vec![2.0; added.len()], |total| SCALAR.add_scaled(total, 0.3, &added));
            assert_same_bits(&actual[1], &total);
            assert_same_bits(&actual[2], &stored.iter().map(|value| value * 0.7).collect::<Vec<_>>());
        }
    }

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn a_bias_is_added_before_the_effect(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        for (format, tokens) in [(Format::Q5_0, 1), (Format::Q4_K, 3), (Format::Q8_0, 33), (Format::F16, 2), (Format::F32, 9)] {
            let (rows, x) = (rng.usize(1..70), uniform(rng, tokens * 256, 0.01));
            let [(gate, gates), (up, ups)] = [(); 2].map(|()| {
                let (weights, bias) = (Weights::random(rng, format, rows, 256), uniform(rng, rows, 1.0));
                let mut expected = store(rig, &x, None, &weights);
                expected.chunks_mut(rows).for_each(|token| SCALAR.add_scaled(token, 1.0, &bias));
                (rig.matrix(&weights).with(None, Some(rig.put(&bias))), expected)
            });
            let scratch = rig.scratch(ScratchSizes { tokens, columns: 256, ..Default::default() });
            let source = Source { values: rig.put(&x), rows: tokens, columns: 256, norm: None };
            let product = Product::new(up, Effect::Gate(gate, Activation::Gelu), rig.poison(ups.len()));
            rig.0.multiply(&scratch, &source, &[product], None);
            assert_same_bits(&rig.get(product.out), &updated(&ups, |ups| SCALAR.gate(Activation::Gelu, &gates, ups)));
        }
    }

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn the_norm_comes_before_the_rounding(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        let columns = 256 * rng.usize(1..20);
        let (x, norm) = (uniform(rng, 6 * columns, 9.0), uniform(rng, columns, 2.0));
        let normed = updated(&x, |x| x.chunks_mut(columns).for_each(|x| SCALAR.rms_norm(x, &norm, 1e-5)));
        // A last bit of the norm's factor can move a code by one.
        for (format, bound) in [(Format::F32, 1e-5), (Format::Q8_0, 1e-3), (Format::Q4_K, 1e-3)] {
            let weights = Weights::random(rng, format, 11, columns);
            let all = store(rig, &x, Some(&norm), &weights);
            assert_within(&all, &weights.times(&normed), bound);
            for tokens in [1, 3] {
                assert_same_bits(&store(rig, &x[..tokens * columns], Some(&norm), &weights), &all[..tokens * 11]);
            }
        }
    }

    #[test]
    #[ignore = "needs a CUDA driver"]
    fn argmax_takes_the_first_of_equals_and_reports_damage(seed: u64) {
        let (rng, rig) = (&mut Rng::with_seed(seed), &mut Rig::new());
        let len = rng.usize(1..20_000);
        let mut values: Vec<_> = (0..4 * len).map(|_| rng.i8(..) as f32).collect();
        values[len..2 * len].iter_mut().for_each(|value| *value -= 200.0);
        values[2 * len + rng.usize(..len)] = f32::NAN;
        values[3 * len + rng.usize(..len)] = f32::NEG_INFINITY;
        let (on_gpu, out) = (rig.put(&values), rig.put(&[7u32; 4]));
        rig.0.argmax(on_gpu, 4, len, out);
        let first_best = |row: &[f32]| (0..len).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
        assert_eq!(rig.get::<u32>(out), [first_best(&values), first_best(&values[len..]), u32::MAX, u32::MAX]);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn long_rows_and_tall_matrices_match_scalar() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    for (variant, format, tokens, rows, columns) in [
        // These need more than 48 KiB of shared memory, and more than any GPU has.
        (Some(Variant::Dp4a), Format::Q6_K, 4, 9, 17_408),
        (Some(Variant::Dp4a), Format::Q6_K, 4, 9, 65_536),
        // These have more tiles than any GPU has warps.
        (None, Format::Q6_K, 1, 20_001, 256),
        (None, Format::Q6_K, 9, 20_001, 256),
        // Split-K goes through several rounds, of which the last is not full.
        (None, Format::Q6_K, 7, 19, 17_408),
        (None, Format::NVFP4, 3, 19, 5376),
        (Some(Variant::SplitK), Format::NVFP4, 1, 300, 5376),
        // The pipeline goes round all its stages, and has its tallest blocks.
        (Some(Variant::DeepPipeline), Format::Q2_K, 33, 9, 2816),
        (Some(Variant::DeepPipeline), Format::Q8_0, 33, 515, 768),
    ] {
        let (weights, x) =
            (Weights::random(rng, format, rows, columns), uniform(rng, tokens * columns, 1.0));
        rig.select(variant);
        let subject = format!("{rows} by {columns} {format} x{tokens} {variant:?}");
        assert_same_bits_for(subject, &store(rig, &x, None, &weights), &weights.times(&x));
    }
}

/// The tokens' sizes reach far beyond a half's range, in both directions.
#[test]
#[ignore = "needs a CUDA driver"]
fn floats_on_the_tensor_cores_are_close_and_no_batch_changes_a_bit() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    rig.select(Variant::FloatMma);
    for (format, bound) in [(Format::F16, 1e-3), (Format::BF16, 1e-2)] {
        let (rows, columns) = (45, 584);
        let weights = Weights::random(rng, format, rows, columns);
        let limits = [1.0, 1e9, 1e-12, 0.0].into_iter().cycle().take(70);
        let x = Vec::from_iter(limits.flat_map(|limit| uniform(rng, columns, limit)));
        let all = store(rig, &x, None, &weights);
        for (actual, expected) in all.chunks(rows).zip(weights.times(&x).chunks(rows)) {
            assert_within(actual, expected, bound);
        }
        for tokens in [1, 3, 9] {
            let some = store(rig, &x[(70 - tokens) * columns..], None, &weights);
            assert_same_bits_for(format, &some, &all[(70 - tokens) * rows..]);
        }
    }
}

/// Blocks that no quantizer writes: their factors may be infinite, NaN, denormal or invalid.
#[test]
#[ignore = "needs a CUDA driver"]
fn damaged_blocks_give_what_they_give_on_the_cpu() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    for format in quantized_formats() {
        let columns = 96usize.next_multiple_of(format.block_len());
        // For each byte, a row that is full of it, and one of noise whose blocks start with it.
        let mut bytes = vec![0; 512 * format.bytes(columns)];
        rng.fill(&mut bytes);
        for (rows, byte) in bytes.chunks_mut(2 * format.bytes(columns)).zip(0..=255) {
            rows[..format.bytes(columns)].fill(byte);
            rows.iter_mut().step_by(format.block_bytes()).for_each(|first| *first = byte);
        }
        let weights = Weights { format, rows: 512, columns, bytes };
        // With the second token, the least factors underflow to zeros of either sign.
        let x = [1.0, 1e-20, 1e20, 0.0, 1e-3].map(|limit| uniform(rng, columns, limit)).concat();
        // Which NaN comes out is up to the hardware.
        let one_nan = |values: Vec<f32>| -> Vec<_> {
            values.into_iter().map(|value| if value.is_nan() { f32::NAN } else { value }).collect()
        };
        let expected = one_nan(weights.times(&x));
        for (variant, tokens) in [(None, 5), (Some(Variant::Dp4a), 2), (Some(Variant::Dp4a), 5)] {
            rig.select(variant);
            let actual = one_nan(store(rig, &x[..tokens * columns], None, &weights));
            assert_same_bits_for(format, &actual, &expected[..tokens * 512]);
        }
    }
}

/// Four gated products have eight operands, which is room for every grid and for one to repeat.
#[test]
#[ignore = "needs a CUDA driver"]
fn every_grid_fits_in_one_launch() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    let formats = quantized_formats().filter(|format| format.grid().is_some()).cycle();
    let weights: Vec<_> =
        formats.take(8).map(|format| Weights::random(rng, format, 9, 512)).collect();
    let (pairs, x) = (weights.as_chunks().0, uniform(rng, 3 * 512, 0.01));
    let gated =
        pairs.iter().map(|[gate, up]| (up, Effect::Gate(rig.matrix(gate), Activation::Sigmoid)));
    let effects: Vec<_> = gated.collect();
    for (variant, tokens) in [(None, 1), (None, 3), (Some(Variant::SplitK), 1)] {
        rig.select(variant);
        let x = &x[..tokens * 512];
        for (actual, [gate, up]) in multiply(rig, (x, None), &effects, f32::NAN).iter().zip(pairs) {
            let gated = |ups: &mut [f32]| SCALAR.gate(Activation::Sigmoid, &gate.times(x), ups);
            assert_same_bits_for(up.format, actual, &updated(&up.times(x), gated));
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_nan_reaches_only_its_own_token() {
    let (rng, rig) = (&mut Rng::with_seed(0), &mut Rig::new());
    for (&format, tokens) in Format::ALL.iter().flat_map(|format| [(format, 2), (format, 33)]) {
        let (weights, mut x) =
            (Weights::random(rng, format, 5, 256), uniform(rng, tokens * 256, 1.0));
        x[77] = f32::NAN;
        let out = store(rig, &x, None, &weights);
        assert!(
            out.iter().enumerate().all(|(index, value)| value.is_nan() == (index < 5)),
            "{format}: {out:?}"
        );
    }
}
