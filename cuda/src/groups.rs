//! Launching `kernels/groups.cu`.

use bytemuck::Zeroable;

use crate::launch::Shape;
use crate::raw;
use crate::{Gpu, Heads, Region};

const THREADS: usize = 128;

/// `len` columns, from `start` on, of rows that are `width` wide.
#[derive(Clone, Copy, Debug, Default)]
pub struct Columns {
    pub values: Region,
    pub width: usize,
    pub start: usize,
    pub len: usize,
}

impl raw::Streams {
    fn new(groups: usize, width: usize) -> Self {
        Self { groups: groups as i32, width: width as i32, ..Self::zeroed() }
    }
}

/// A `shape` is the number of rows, the groups in each, and the width of a group.
impl Gpu {
    /// Writes each of so many `rows` of both parts side by side. The second may be empty.
    pub fn concat(&mut self, rows: usize, parts: [Columns; 2], out: Region) {
        let owner = self.owner;
        let raw = |Columns { values, width, start, len }| {
            assert!(start + len <= width);
            let [width_in_words, start, len] = [width, start, len].map(|number| number as i32);
            let values = owner.words(values, rows * width);
            raw::Columns { values, width: width_in_words, start, len, unused: 0 }
        };
        let width = parts[0].len + parts[1].len;
        let [first, second] = parts.map(raw);
        let job = raw::Concat { first, second, out: owner.words(out, rows * width) };
        self.pending.push(Shape::new(c"concat", [rows, width.div_ceil(THREADS), 1], THREADS), &job);
    }

    /// Copies `values`, and turns the last `heads.rotated` dimensions of each group by `rotations`.
    pub fn rotate(
        &mut self,
        [rows, groups, width]: [usize; 3],
        (heads, rotations): (&Heads, Region),
        values: Region,
        out: Region,
    ) {
        let owner = self.owner;
        let [values, out] = [values, out].map(|all| owner.words(all, rows * groups * width));
        let job = raw::Rotate { heads: heads.raw(owner, width, rotations, rows), values, out };
        self.pending.push(Shape::new(c"rotate", [rows, groups, 1], THREADS), &job);
    }

    /// Writes the mean of each row's groups.
    pub fn mean(&mut self, [rows, groups, width]: [usize; 3], streams: Region, out: Region) {
        let owner = self.owner;
        let job = raw::Streams {
            streams: owner.words(streams, rows * groups * width),
            out: owner.words(out, rows * width),
            ..raw::Streams::new(groups, width)
        };
        let grid = [rows, width.div_ceil(THREADS), 1];
        self.pending.push(Shape::new(c"mean_of_streams", grid, THREADS), &job);
    }

    /// Each group of `out` is `y`, times `scale` and the sigmoid of its gate, added to any `total`.
    pub fn inject(
        &mut self,
        [rows, groups, width]: [usize; 3],
        total: Option<Region>,
        (gates, scale): (Region, f32),
        y: Region,
        out: Region,
    ) {
        let owner = self.owner;
        let job = raw::Streams {
            streams: owner.words(total, rows * groups * width),
            other: owner.words(y, rows * width),
            gates: owner.words(gates, rows * groups),
            out: owner.words(out, rows * groups * width),
            scale,
            ..raw::Streams::new(groups, width)
        };
        self.pending.push(Shape::new(c"inject", [rows, width.div_ceil(THREADS), 1], THREADS), &job);
    }

    /// For each group, writes the signed square root of `dot(x, y) / sqrt(width)`.
    pub fn similarity(
        &mut self,
        [rows, groups, width]: [usize; 3],
        x_and_y: [Region; 2],
        out: Region,
    ) {
        let owner = self.owner;
        let [streams, other] = x_and_y.map(|all| owner.words(all, rows * groups * width));
        let job = raw::Streams {
            streams,
            other,
            out: owner.words(out, rows * groups),
            ..raw::Streams::new(groups, width)
        };
        self.pending.push(Shape::new(c"similarity", [rows, groups, 1], 32), &job);
    }
}
