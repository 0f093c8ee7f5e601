//! The recurrent layers, and the small operations.

use nibmul_cuda::Variant::PlainRecurrence;
use nibmul_cuda::{Columns, Compressor, Convolution, DeltaNet, DeltaShape, Effect, Gpu, Region};
use nibmul_cuda::{Result, Scan, ScanRule, Sinkhorn, Source};
use nibmul_kernels::Activation;

use crate::attention::HEADS;
use crate::bench::{Bench, Sizes, Work};

const STREAMS: usize = 4;

fn time_recurrences(bench: &mut Bench, tokens: usize) -> Result<()> {
    let (heads, values, out) = (2 * bench.sizes.heads, bench.values, bench.out);
    let variants = if tokens == 1 { &[PlainRecurrence][..] } else { &[] };
    for size in [32, 64, 128] {
        let shape = DeltaShape { key_heads: heads / 4, value_heads: heads, size };
        let states = bench.parts(4 * shape.state_words());
        let calls = if tokens == 1 { states.len() } else { 1 };
        // A state is read, and written again.
        let work = Work {
            bytes: 8 * heads * size * size,
            multiply_adds: 3 * tokens * heads * size * size,
        };
        bench.time(
            &format!("delta net {size} x{tokens}"),
            variants,
            (calls, work),
            |gpu, call| {
                let layer = DeltaNet {
                    shape,
                    states: states[call],
                    stride: 0,
                    tiled: false,
                    taps: values,
                    decay_rates: values,
                    alpha_biases: values,
                    norm: values,
                    epsilon: 1e-6,
                    gate: Activation::Silu,
                };
                gpu.delta_net(&layer, [values; 4], out);
            },
        )?;
        if !Scan::KEY_SIZES.contains(&size) {
            continue;
        }
        bench.time(&format!("scan {size} x{tokens}"), variants, (calls, work), |gpu, call| {
            let layer = Scan {
                heads,
                key_heads: heads,
                key_size: size,
                value_size: size,
                rule: ScanRule::Kda { lower_bound: -5.0, epsilon: 1e-6 },
                decay_rates: values,
                decay_biases: values,
                states: states[call],
                stride: 0,
            };
            gpu.scan(&layer, [values; 5], out);
        })?;
    }
    Ok(())
}

/// Their inputs are in L2, as in a real pass, so for one token these mostly show the cost of a launch.
fn time_small(bench: &mut Bench, tokens: usize) -> Result<()> {
    let (Sizes { width, pass_bytes, .. }, states, out) = (bench.sizes, bench.pool, bench.out);
    let (values, rows): (Region, _) = (bench.values, bench.values.rows(0..tokens, width));
    let source = Source { values, rows: tokens, columns: width, norm: Some((values, 1e-6)) };
    let (shape, part) =
        ([tokens, STREAMS, width / STREAMS], Columns { values, width, start: 0, len: width / 2 });
    let sinkhorn = Sinkhorn { scales: values, biases: values, iterations: 20, epsilon: 1e-6 };
    let convolution =
        Convolution { channels: width, dilation: 1, taps: values, biases: None, states, stride: 0 };
    let compressor =
        Compressor { size: width / 2, ratio: 4, series: 2, biases: values, states, stride: 0 };
    let mixing = (values, STREAMS * (2 + STREAMS));
    type Record<'a> = &'a dyn Fn(&mut Gpu);
    let operations: [(&str, Record); 14] = [
        ("norm", &|gpu| gpu.elementwise(&source, None, Effect::Store(1.0), out)),
        ("layer norm", &|gpu| gpu.layer_norm(&source, values, out)),
        ("soft cap", &|gpu| gpu.soft_cap(rows, 30.0, out)),
        ("copy", &|gpu| gpu.copy_rows(out, rows, width)),
        ("argmax", &|gpu| gpu.argmax(values, 1, tokens * width, out)),
        ("concat", &|gpu| gpu.concat(tokens, [part; 2], out)),
        ("rotate", &|gpu| gpu.rotate(shape, (&HEADS, values), values, out)),
        ("mean", &|gpu| gpu.mean(shape, values, out)),
        ("inject", &|gpu| gpu.inject(shape, Some(values), (values, 2.0), values, out)),
        ("similarity", &|gpu| gpu.similarity(shape, [values; 2], out)),
        ("stream weights", &|gpu| gpu.stream_weights([tokens, mixing.1], &sinkhorn, values, out)),
        ("remix", &|gpu| gpu.remix([tokens, shape[2]], values, mixing, Some(values), out)),
        ("convolution", &|gpu| gpu.convolve(&convolution, values, out)),
        ("compressor", &|gpu| gpu.compress(&compressor, [values; 2], out)),
    ];
    let (calls, work) = (pass_bytes.min(64), Work { bytes: rows.bytes(), multiply_adds: 0 });
    operations.into_iter().try_for_each(|(name, record)| {
        bench.time(&format!("{name} x{tokens}"), &[], (calls, work), |gpu, _| record(gpu))
    })
}

pub fn time_all(bench: &mut Bench) -> Result<()> {
    bench.with_each_launch(|bench| {
        [1, bench.sizes.batch].into_iter().try_for_each(|tokens| {
            bench.span(tokens)?;
            time_recurrences(bench, tokens).and_then(|()| time_small(bench, tokens))
        })
    })
}
