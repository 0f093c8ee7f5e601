//! Launching `kernels/elementwise.cu` and `kernels/argmax.cu`, which need no weights but a norm's.

use crate::launch::Shape;
use crate::operands::{Effect, SOURCE_THREADS, Source};
use crate::raw;
use crate::region::Owner;
use crate::{Gpu, Region};

impl raw::Elementwise {
    fn new(owner: Owner, source: &Source, effect: Effect<()>, out: Region) -> Self {
        let ((effect, scale), out) = (effect.raw(), owner.words(out, source.rows * source.columns));
        Self {
            source: source.raw(owner),
            row_gates: 0,
            out,
            effect,
            scale,
            norm_groups: 1,
            unused: 0,
        }
    }
}

impl Gpu {
    /// Applies `effect` to `out` with each number of `source`. With `row_gates`, each row is first
    /// multiplied by the sigmoid of its gate.
    pub fn elementwise(
        &mut self,
        source: &Source,
        row_gates: Option<Region>,
        effect: Effect<()>,
        out: Region,
    ) {
        let owner = self.owner;
        let row_gates = owner.words(row_gates, source.rows);
        let job =
            raw::Elementwise { row_gates, ..raw::Elementwise::new(owner, source, effect, out) };
        self.pending.push(Shape::new(c"elementwise", [source.rows, 1, 1], SOURCE_THREADS), &job);
    }

    /// Stores the source's norm, where each of the `groups` in a row has its own root mean square.
    /// The weights are as many as a row's columns, or as one group's.
    pub fn grouped_rms_norm(&mut self, source: &Source, groups: usize, out: Region) {
        let owner = self.owner;
        let (weights, _) = source.norm.expect("the source has a norm");
        assert!(source.columns.is_multiple_of(groups));
        let norm_groups = if weights.bytes >= 4 * source.columns { groups as i32 } else { 1 };
        let source =
            &Source { rows: source.rows * groups, columns: source.columns / groups, ..*source };
        let job = raw::Elementwise {
            norm_groups,
            ..raw::Elementwise::new(owner, source, Effect::Store(1.0), out)
        };
        self.pending.push(Shape::new(c"elementwise", [source.rows, 1, 1], SOURCE_THREADS), &job);
    }

    /// Stores a LayerNorm of the source, which subtracts each row's mean before its norm, and then
    /// adds the `biases`.
    pub fn layer_norm(&mut self, source: &Source, biases: Region, out: Region) {
        let owner = self.owner;
        let raw::Source { values, norm: weights, epsilon, columns } = source.raw(owner);
        assert!(source.norm.is_some());
        let (biases, out) =
            (owner.words(biases, source.columns), owner.words(out, source.rows * source.columns));
        let job = raw::LayerNorm { values, weights, biases, out, epsilon, columns };
        self.pending.push(Shape::new(c"layer_norm", [source.rows, 1, 1], 32), &job);
    }

    /// Writes all the `values` times the one float in `factor`.
    pub fn scale_by(&mut self, values: Region, factor: Region, out: Region) {
        let owner = self.owner;
        self.map(values, (owner.words(factor, 1), 0.0), out);
    }

    /// Writes `cap * tanh(value / cap)` for all the `values`.
    pub fn soft_cap(&mut self, values: Region, cap: f32, out: Region) {
        self.map(values, (0, cap), out);
    }

    fn map(&mut self, values: Region, (factor, cap): (u64, f32), out: Region) {
        let owner = self.owner;
        let (len, out) = (values.bytes / 4, owner.bytes(out, values.bytes));
        let job = raw::Map {
            values: owner.bytes(values, values.bytes),
            factor,
            out,
            len: len as u64,
            cap,
            unused: 0,
        };
        self.pending.push(Shape::new(c"map", [len.div_ceil(256), 1, 1], 256), &job);
    }

    /// Copies all of `from`, in rows of `columns` words. Unlike [`Gpu::copy`], this is a launch that
    /// a graph can hold, and `to` may overlap `from` if it starts whole rows earlier.
    pub fn copy_rows(&mut self, to: Region, from: Region, columns: usize) {
        let owner = self.owner;
        let rows = from.bytes / (4 * columns);
        let job = raw::CopyRows {
            from: owner.bytes(from, from.bytes),
            to: owner.bytes(to, from.bytes),
            rows: rows as i32,
            columns: columns as i32,
        };
        if rows > 0 && job.from != job.to {
            self.pending.push(Shape::new(c"copy_rows", [columns.div_ceil(128), 1, 1], 128), &job);
        }
    }

    /// Writes the index of each row's first largest value, or `u32::MAX` if any is not finite.
    pub fn argmax(&mut self, values: Region, rows: usize, len: usize, out: Region) {
        let owner = self.owner;
        let (values, out) = (owner.words(values, rows * len), owner.words(out, rows));
        let job = raw::Argmax { values, out, len: len as i32, unused: 0 };
        self.pending.push(Shape::new(c"argmax", [rows, 1, 1], 1024), &job);
    }
}
