//! The small operations, which keep no state and have no matrix.

use nibmul_kernels::{Activation, Pairing, Rope, sigmoid};

use super::rig::{CPU, EPSILON, EXACT, FLOATS, Rig, dot};
use crate::{Columns, Effect, Gpu, Heads, Region, Result, Sinkhorn, Source};

/// One row, of groups that each have `WIDTH` numbers.
const GROUPS: usize = 4;
const WIDTH: usize = 32;
const LEN: usize = GROUPS * WIDTH;
const SHAPE: [usize; 3] = [1, GROUPS, WIDTH];

/// A group of sums, each of one column's `term` in every group.
fn sum_groups(term: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..WIDTH).map(|at| (0..GROUPS).map(|group| term(group, group * WIDTH + at)).sum()).collect()
}

impl Rig<'_> {
    /// Runs an operation that fills a fresh output.
    fn check(&mut self, expected: &[f32], record: impl FnOnce(&mut Gpu, Region)) -> Result<()> {
        let out = self.output(expected.len())?;
        record(self.gpu, out);
        self.expect(out, expected, FLOATS)
    }

    pub fn rows(&mut self) -> Result<()> {
        let ((x, values), (norm, weights)) = (self.input(LEN)?, self.input(LEN)?);
        let ((gates, out), mut expected) = (self.input(LEN)?, x.clone());
        CPU.rms_norm(&mut expected, &norm, EPSILON);
        CPU.gate(Activation::Silu, &gates, &mut expected);
        let source = Source { values, rows: 1, columns: LEN, norm: Some((weights, EPSILON)) };
        self.gpu.elementwise(&source, None, Effect::Gate((), Activation::Silu), out);
        self.expect(out, &expected, FLOATS)?;

        self.gpu.copy_rows(out, values, WIDTH);
        self.expect(out, &x, EXACT)?;
        let best = (0..LEN as u32).max_by(|&a, &b| x[a as usize].total_cmp(&x[b as usize]));
        self.gpu.argmax(values, 1, LEN, out);
        self.expect_integers(out, best.as_slice())
    }

    pub fn columns(&mut self) -> Result<()> {
        let ((x, values), (y, others)) = (self.input(LEN)?, self.input(LEN)?);
        let mean = x.iter().sum::<f32>() / LEN as f32;
        let mut normed = Vec::from_iter(x.iter().map(|x| x - mean));
        CPU.rms_norm(&mut normed, &y, EPSILON);
        CPU.add_scaled(&mut normed, 1.0, &y);
        let source = Source { values, rows: 1, columns: LEN, norm: Some((others, EPSILON)) };
        self.check(&normed, |gpu, out| gpu.layer_norm(&source, others, out))?;

        let mut capped = x.clone();
        CPU.soft_cap(&mut capped, 0.5);
        self.check(&capped, |gpu, out| gpu.soft_cap(values, 0.5, out))?;
        let scaled = Vec::from_iter(x.iter().map(|x| x * y[0]));
        self.check(&scaled, |gpu, out| gpu.scale_by(values, others, out))?;

        let pairs = x.chunks(WIDTH).zip(y.chunks(WIDTH));
        let joined = Vec::from_iter(pairs.flat_map(|(x, y)| [&x[3..12], &y[3..12]].concat()));
        let parts =
            [values, others].map(|values| Columns { values, width: WIDTH, start: 3, len: 9 });
        self.check(&joined, |gpu, out| gpu.concat(GROUPS, parts, out))?;

        let (mut turned, rotated, pairing) = (x, WIDTH / 2, Pairing::Adjacent);
        for head in turned.chunks_mut(WIDTH) {
            CPU.rotate(Rope::new(pairing, &y[..2 * rotated]), &mut head[WIDTH - rotated..]);
        }
        let heads = Heads { norms: None, epsilon: 0.0, rotated, pairing };
        self.check(&turned, |gpu, out| gpu.rotate(SHAPE, (&heads, others), values, out))
    }

    pub fn streams(&mut self) -> Result<()> {
        let ((x, streams), (y, others)) = (self.input(LEN)?, self.input(LEN)?);
        let means = sum_groups(|_, at| x[at] / GROUPS as f32);
        self.check(&means, |gpu, out| gpu.mean(SHAPE, streams, out))?;

        let inject = |at: usize| x[at] + 2.0 * sigmoid(x[at / WIDTH]) * y[at % WIDTH];
        self.check(&Vec::from_iter((0..LEN).map(inject)), |gpu, out| {
            gpu.inject(SHAPE, Some(streams), (streams, 2.0), others, out);
        })?;

        let products = x.chunks(WIDTH).zip(y.chunks(WIDTH)).map(|(x, y)| dot(x, y));
        let roots = products.map(|it| (it.abs() / (WIDTH as f32).sqrt()).sqrt().copysign(it));
        self.check(&Vec::from_iter(roots), |gpu, out| {
            gpu.similarity(SHAPE, [streams, others], out)
        })?;

        let sinkhorn = Sinkhorn { scales: others, biases: others, iterations: 3, epsilon: EPSILON };
        let weights = stream_weights(&x, &y, sinkhorn.iterations);
        self.check(&weights, |gpu, out| {
            gpu.stream_weights([1, weights.len()], &sinkhorn, streams, out)
        })?;

        let remixed = (0..GROUPS).flat_map(|new| {
            let mut mixed = sum_groups(|old, at| x[at] * y[(2 + old) * GROUPS + new]);
            CPU.add_scaled(&mut mixed, y[GROUPS + new], &y[..WIDTH]);
            mixed
        });
        self.check(&Vec::from_iter(remixed), |gpu, out| {
            gpu.remix([1, WIDTH], streams, (others, weights.len()), Some(others), out);
        })
    }
}

/// What `kernels/streams.cu` makes of one token's logits, if its scales and its biases are both `vector`.
fn stream_weights(logits: &[f32], vector: &[f32], iterations: usize) -> Vec<f32> {
    let logit = |at: usize| logits[at] * vector[(at / GROUPS).min(2)] + vector[at];
    let mut matrix = Vec::from_iter((2 * GROUPS..(2 + GROUPS) * GROUPS).map(logit));
    matrix.chunks_mut(GROUPS).for_each(|row| CPU.softmax(row));
    matrix.iter_mut().for_each(|cell| *cell += EPSILON);
    // The columns and the rows are made to sum to 1 by turns.
    for turn in 0..2 * iterations - 1 {
        let line_of = |at: usize| if turn % 2 == 0 { at % GROUPS } else { at / GROUPS };
        let mut sums = [EPSILON; GROUPS];
        matrix.iter().enumerate().for_each(|(at, cell)| sums[line_of(at)] += cell);
        matrix.iter_mut().enumerate().for_each(|(at, cell)| *cell /= sums[line_of(at)]);
    }
    let collapse = (0..GROUPS).map(|at| sigmoid(logit(at)) + EPSILON);
    collapse.chain((GROUPS..2 * GROUPS).map(|at| 2.0 * sigmoid(logit(at)))).chain(matrix).collect()
}
