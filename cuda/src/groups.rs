//! Launching `kernels/groups.cu`.

use bytemuck::{Pod, Zeroable};

use crate::launch::Shape;
use crate::{Gpu, Region};

const THREADS: usize = 128;

/// `len` columns, from `start` on, of rows that are `width` wide.
#[derive(Clone, Copy, Debug, Default)]
pub struct Columns {
    pub values: Region,
    pub width: usize,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawColumns {
    values: u64,
    width: i32,
    start: i32,
    len: i32,
    unused: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Concat {
    parts: [RawColumns; 2],
    out: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Streams {
    streams: u64,
    other: u64,
    gates: u64,
    out: u64,
    scale: f32,
    groups: i32,
    width: i32,
    unused: i32,
}

impl Streams {
    fn new(groups: usize, width: usize) -> Self {
        Self { groups: groups as i32, width: width as i32, ..Self::zeroed() }
    }
}

/// A `shape` is the number of rows, the groups in each, and the width of a group.
impl Gpu {
    /// Writes each of so many `rows` of both parts side by side. The second may be empty.
    pub fn concat(&mut self, rows: usize, parts: [Columns; 2], out: Region) {
        let raw = |Columns { values, width, start, len }| {
            assert!(start + len <= width);
            let [width_in_words, start, len] = [width, start, len].map(|number| number as i32);
            let values = values.holding_words(rows * width);
            RawColumns { values, width: width_in_words, start, len, unused: 0 }
        };
        let width = parts[0].len + parts[1].len;
        let job = Concat { parts: parts.map(raw), out: out.holding_words(rows * width) };
        self.pending.push(Shape::new(c"concat", [rows, width.div_ceil(THREADS), 1], THREADS), &job);
    }

    /// Writes the mean of each row's groups.
    pub fn mean(&mut self, [rows, groups, width]: [usize; 3], streams: Region, out: Region) {
        let job = Streams {
            streams: streams.holding_words(rows * groups * width),
            out: out.holding_words(rows * width),
            ..Streams::new(groups, width)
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
        let job = Streams {
            streams: total.map_or(0, |total| total.holding_words(rows * groups * width)),
            other: y.holding_words(rows * width),
            gates: gates.holding_words(rows * groups),
            out: out.holding_words(rows * groups * width),
            scale,
            ..Streams::new(groups, width)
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
        let [streams, other] = x_and_y.map(|all| all.holding_words(rows * groups * width));
        let job = Streams {
            streams,
            other,
            out: out.holding_words(rows * groups),
            ..Streams::new(groups, width)
        };
        self.pending.push(Shape::new(c"similarity", [rows, groups, 1], 32), &job);
    }
}
