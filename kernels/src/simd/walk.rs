//! The order in which a product reads its rows, and the prefetching that goes with it.
//!
//! A core reads memory fastest from many distant places at once, each in a straight line. So each
//! lane gets a long *run* of consecutive rows, rather than the row beside its neighbour's. That is 1.3
//! to 2 times as fast for one token, while a longer lead gains nothing.

use super::Simd;

pub const CACHE_LINE: usize = 64;
/// The bytes on their way from memory, in all lanes together.
const LEAD: usize = 8192;

/// Which row goes where, over some *tiles*: the rows that a kernel holds in registers at once.
pub struct Walk {
    pub tiles: usize,
    /// The rows from one lane to the next, from one register to the next, and between tiles.
    pub lane: usize,
    pub register: usize,
    pub tile: usize,
    row_bytes: usize,
}

impl Walk {
    /// Covers the first of `rows`, in whole tiles of `registers`: in runs, or else side by side.
    #[inline(always)]
    pub fn new<S: Simd>(rows: usize, row_bytes: usize, registers: usize, runs: bool) -> Self {
        let mut tiles = rows / (S::LANES * registers);
        if !runs {
            let tile = S::LANES * registers;
            return Self { tiles, lane: 1, register: S::LANES, tile, row_bytes };
        }
        // Lanes that far apart would compete for a few sets of the first-level cache.
        if tiles > 1 && (tiles * registers * row_bytes).is_multiple_of(2048) {
            tiles -= 1;
        }
        Self { tiles, lane: tiles * registers, register: 1, tile: registers, row_bytes }
    }

    /// Fetches `bytes` for each lane at once: nothing precedes the first rows to hide their latency.
    #[inline(always)]
    pub fn start<S: Simd>(&self, s: S, first: *const u8, bytes: usize) {
        self.prefetcher::<S>(first, CACHE_LINE).advance(s, S::LANES * bytes / CACHE_LINE);
    }

    /// Fetches the tile at `first`, `step` bytes at a time.
    #[inline(always)]
    pub fn prefetcher<S: Simd>(&self, first: *const u8, step: usize) -> Prefetcher {
        match self.lane {
            // Rows that lie side by side are simply the next bytes.
            1 if self.tile > 1 => Prefetcher::new(first, step, S::LANES * step),
            lane => Prefetcher::new(first, lane * self.row_bytes, step),
        }
    }
}

/// Fetches ahead of each lane in turn.
///
/// It takes small, even steps all through the arithmetic, because a burst stalls the core.
/// Where reading bounds the speed, each prefetch instruction must also keep to one lane. One that
/// alternates between two lanes makes a Zen 5 core read a third slower.
pub struct Prefetcher {
    first: *const u8,
    stride: usize,
    step: usize,
    taken: usize,
    is_near: bool,
}

impl Prefetcher {
    /// Lane `r` starts at `first + r * stride`, and moves `step` bytes on each of its turns.
    #[inline(always)]
    pub fn new(first: *const u8, stride: usize, step: usize) -> Self {
        Self { first, stride, step, taken: 0, is_near: false }
    }

    /// Fetches into the first-level cache. That suits a [`lead`], but a whole tile ahead would push
    /// out the rows in use.
    #[inline(always)]
    pub fn near(self) -> Self {
        Self { is_near: true, ..self }
    }

    #[inline(always)]
    fn fetch<S: Simd>(&self, s: S, address: *const u8) {
        if self.is_near { s.prefetch_near(address) } else { s.prefetch(address) }
    }

    /// Changes nothing, but after whole turns it lets the compiler work out the lanes to come.
    #[inline(always)]
    pub fn rebase<S: Simd>(&mut self) {
        self.first = self.first.wrapping_add(self.taken / S::LANES * self.step);
        self.taken %= S::LANES;
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S, steps: usize) {
        for _ in 0..steps {
            let (turn, lane) = (self.taken / S::LANES, self.taken % S::LANES);
            self.fetch(s, self.first.wrapping_add(lane * self.stride + turn * self.step));
            self.taken += 1;
        }
    }

    /// Advances with less arithmetic, if all calls take the same `steps` and those divide a turn.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn advance_in_turn<S: Simd>(&mut self, s: S, steps: usize) {
        let (turn, lane) = (self.taken / S::LANES, self.taken % S::LANES);
        let first = self.first.wrapping_add(lane * self.stride + turn * self.step);
        for lane in 0..steps {
            self.fetch(s, first.wrapping_add(lane * self.stride));
        }
        self.taken += steps;
    }
}

/// How far ahead of a lane to fetch.
pub const fn lead<S: Simd>() -> usize {
    LEAD / S::LANES
}

/// Writes lane `r` to `out[r * stride]`.
#[inline(always)]
pub fn scatter<S: Simd>(s: S, out: &mut [f32], stride: usize, vector: S::Float) {
    let mut lanes = [0.0; 16];
    s.store(&mut lanes, vector);
    for lane in 0..S::LANES {
        out[lane * stride] = lanes[lane];
    }
}
