//! Dense products in every format, and a layer of experts.

use nibmul_cuda::Variant::*;
use nibmul_cuda::{Effect, ExpertSlots, Gating, Matrix, Product, Region, Result, Route, Routing};
use nibmul_cuda::{Scratch, ScratchSizes, Source};
use nibmul_kernels::{Encoding, Format};

use crate::bench::{Bench, Sizes, Work, noise};

const EXPERTS_USED: usize = 8;

struct Products {
    scratch: Scratch,
    /// Blocks as a file has them, and where they pass through.
    blocks: Vec<u8>,
    staging: Region,
    choices: [Region; 4],
}

impl Products {
    /// Fills each of the `parts` with the same matrix.
    fn fill(
        &self,
        bench: &mut Bench,
        (format, rows, columns): (Format, usize, usize),
        parts: &[Region],
    ) -> Result<()> {
        let first = Matrix::new(format, rows, columns, parts[0]);
        bench.gpu.upload_matrix(
            &first,
            &self.blocks[..rows * format.bytes(columns)],
            self.staging,
        )?;
        parts[1..].iter().try_for_each(|&part| bench.gpu.copy(part, parts[0]))
    }

    fn time_dense(&self, bench: &mut Bench, format: Format) -> Result<()> {
        let (Sizes { width, hidden, batch, .. }, values, out) =
            (bench.sizes, bench.values, bench.out);
        for (shape, rows, columns) in [("up", hidden, width), ("down", width, hidden)] {
            let bytes = Matrix::bytes(format, rows, columns);
            let parts = bench.parts(bytes);
            self.fill(bench, (format, rows, columns), &parts)?;
            for tokens in [1, 2, 4, 8, 16, 32, batch] {
                let mut variants = match tokens {
                    _ if format == Format::F32 => vec![],
                    _ if format.encoding() == Encoding::F32 => vec![FloatMma],
                    1 => vec![SplitK],
                    ..=32 => vec![Dp4a],
                    _ => vec![DeepPipeline],
                };
                variants.extend((tokens == 1).then_some(PlainProducts));
                // A batch is not limited by the memory, so a few matrices will do.
                let calls = if tokens == batch { parts.len().min(4) } else { parts.len() };
                let work = Work { bytes, multiply_adds: rows * columns * tokens };
                let source = Source { values, rows: tokens, columns, norm: None };
                bench.time(
                    &format!("{format} {shape} x{tokens}"),
                    &variants,
                    (calls, work),
                    |gpu, call| {
                        let matrix = Matrix::new(format, rows, columns, parts[call]);
                        gpu.multiply(
                            &self.scratch,
                            &source,
                            &[Product::new(matrix, Effect::Store(1.0), out)],
                            None,
                        );
                    },
                )?;
            }
        }
        Ok(())
    }

    /// Routing, one matrix of each chosen expert, and the sum. Each call has other logits, and so other experts.
    fn time_experts(&self, bench: &mut Bench) -> Result<()> {
        let (Sizes { width, expert_hidden: rows, experts, batch, .. }, format) =
            (bench.sizes, Format::Q4_K);
        let (values, out, slot_bytes) =
            (bench.values, bench.out, Matrix::bytes(format, rows, width));
        let all = bench.pool.slice(0..experts * slot_bytes);
        let parts = Vec::from_iter(
            (0..experts).map(|at| all.slice(at * slot_bytes..(at + 1) * slot_bytes)),
        );
        self.fill(bench, (format, rows, width), &parts)?;
        let [chosen, weights, table, sums] = self.choices;
        bench.gpu.set_slots(table, true, &Vec::from_iter((0..experts).map(|it| (it, Some(it)))));
        let slots = ExpertSlots { all, slot_bytes, slot_of: Some(table) };
        let product = Product::new(Matrix::new(format, rows, width, all), Effect::Store(1.0), out);
        for (tokens, variant) in [(1, SplitK), (batch, DeepPipeline)] {
            let routing = Routing { tokens, experts, used: EXPERTS_USED, chosen, weights };
            let bytes = routing.choices().min(experts) * slot_bytes;
            let work = Work { bytes, multiply_adds: routing.choices() * rows * width };
            let (source, calls) = (
                Source { values, rows: tokens, columns: width, norm: None },
                experts / EXPERTS_USED,
            );
            bench.time(&format!("experts x{tokens}"), &[variant], (calls, work), |gpu, call| {
                gpu.route(&Route {
                    logits: values.rows(call..call + tokens, experts),
                    gating: Gating::Softmax,
                    counts: None,
                    logit_scale: 1.0,
                    balance: None,
                    weight_sum: 1.0,
                    out: routing,
                });
                gpu.multiply_experts(&self.scratch, &source, product, (&slots, &routing));
                gpu.combine(&routing, (out, rows), None, None, (Effect::Store(1.0), sums));
            })?;
        }
        Ok(())
    }
}

pub fn time_all(bench: &mut Bench) -> Result<()> {
    let Sizes { width, hidden, expert_hidden, experts, batch, .. } = bench.sizes;
    let sizes = ScratchSizes { tokens: batch, columns: hidden, experts, ..Default::default() };
    let (blocks, choices) = (noise(4 * width * hidden), batch * EXPERTS_USED);
    let (staging, choices) = bench.gpu.allocate(|arena| {
        let choices =
            [choices, choices, experts, batch * expert_hidden].map(|len| arena.take_words(len));
        (arena.take(blocks.len()), choices)
    })?;
    let products = Products { scratch: bench.scratch(&sizes)?, blocks, staging, choices };
    // The formats that most files have come first, and only they are timed with dependent launch too.
    let usual = [Format::Q4_K, Format::Q6_K, Format::Q8_0];
    bench.with_each_launch(|bench| {
        products.time_experts(bench)?;
        usual.into_iter().try_for_each(|format| products.time_dense(bench, format))
    })?;
    let mut others = Format::ALL.iter().filter(|format| !usual.contains(format));
    others.try_for_each(|&format| products.time_dense(bench, format))
}
