//! Fitting an evenly spaced grid to each of eight sub-blocks at once.
//!
//! The error is a jagged function of the grid, so each search tries a fixed list of starting
//! points, rounds the weights to each, and solves for the grid that suits those codes best.

use super::lanes::{LANES, LARGEST, Lanes};

/// In each lane, a weight is `scale * code + offset`.
#[derive(Clone, Copy)]
pub struct Grid {
    pub scale: Lanes,
    pub offset: Lanes,
}

impl Grid {
    #[inline(always)]
    pub fn centred(scale: Lanes) -> Self {
        Self { scale, offset: Lanes::ZERO }
    }
}

/// The grid with the least error so far, in each lane.
pub struct Best {
    pub grid: Grid,
    error: Lanes,
}

impl Best {
    #[inline(always)]
    pub fn new() -> Self {
        Self { grid: Grid::centred(Lanes::ZERO), error: f32::INFINITY.into() }
    }

    #[inline(always)]
    pub fn offer(&mut self, grid: Grid, error: Lanes) {
        self.grid.scale = error.if_below(self.error, grid.scale, self.grid.scale);
        self.grid.offset = error.if_below(self.error, grid.offset, self.grid.offset);
        self.error = error.min(self.error);
    }
}

/// Eight sub-blocks of `N` weights, one in each lane, whose codes go from `LOW` to `HIGH`.
pub struct SubBlocks<const N: usize, const LOW: i32, const HIGH: i32> {
    weights: [Lanes; N],
    pub least: Lanes,
    pub greatest: Lanes,
    pub sum: Lanes,
}

/// Sums over a sub-block, of its codes `q` and weights `x`.
struct Moments {
    q: Lanes,
    qq: Lanes,
    qx: Lanes,
}

impl<const N: usize, const LOW: i32, const HIGH: i32> SubBlocks<N, LOW, HIGH> {
    /// Lanes that `values` does not reach hold zeros.
    #[inline(always)]
    pub fn new(values: &[f32]) -> Self {
        let mut weights = [Lanes::ZERO; N];
        for (lane, sub_block) in values.as_chunks::<N>().0.iter().take(LANES).enumerate() {
            for (weight, &value) in weights.iter_mut().zip(sub_block) {
                weight.0[lane] = value;
            }
        }
        let (mut least, mut greatest) = (Lanes::from(LARGEST), Lanes::from(-LARGEST));
        let mut sum = Lanes::ZERO;
        for weight in &mut weights {
            let saturated = weight.max(-LARGEST).min(LARGEST);
            *weight = Lanes::ZERO.if_below(weight.abs(), saturated, Lanes::ZERO);
            (least, greatest, sum) = (least.min(*weight), greatest.max(*weight), sum + *weight);
        }
        Self { weights, least, greatest, sum }
    }

    /// The weight that is furthest from zero.
    #[inline(always)]
    pub fn extreme(&self) -> Lanes {
        self.greatest.abs().if_below(self.least.abs(), self.least, self.greatest)
    }

    #[inline(always)]
    fn code(weight: Lanes, grid: Grid, inverse: Lanes) -> Lanes {
        ((weight - grid.offset) * inverse).round_within(LOW as f32, HIGH as f32)
    }

    /// Each sub-block's codes, counted from `LOW`.
    #[inline(always)]
    pub fn codes(&self, grid: Grid) -> [[u8; N]; LANES] {
        let (mut codes, inverse) = ([[0; N]; LANES], grid.scale.inverse());
        for (i, &weight) in self.weights.iter().enumerate() {
            // Above 2^23 the low bits of a float are its integer part: cheaper than a cast.
            let shifted = Self::code(weight, grid, inverse) + ((1 << 23) - LOW) as f32;
            for (codes, shifted) in codes.iter_mut().zip(shifted.0) {
                codes[i] = shifted.to_bits() as u8;
            }
        }
        codes
    }

    #[inline(always)]
    pub fn squared_error(&self, grid: Grid) -> Lanes {
        let (mut sum, inverse) = (Lanes::ZERO, grid.scale.inverse());
        for &weight in &self.weights {
            let error = weight - grid.offset - Self::code(weight, grid, inverse) * grid.scale;
            sum = sum + error * error;
        }
        sum
    }

    #[inline(always)]
    fn moments(&self, grid: Grid) -> Moments {
        let inverse = grid.scale.inverse();
        let (mut q, mut qq, mut qx) = (Lanes::ZERO, Lanes::ZERO, Lanes::ZERO);
        for &weight in &self.weights {
            let code = Self::code(weight, grid, inverse);
            (q, qq, qx) = (q + code, qq + code * code, qx + code * weight);
        }
        Moments { q, qq, qx }
    }

    /// The best scale for a grid through zero. `ends` are the codes, not always whole, at which
    /// to try the extreme weight.
    #[inline(always)]
    pub fn fit_scale(&self, ends: &[f32]) -> Lanes {
        let (mut best, extreme) = (Best::new(), self.extreme());
        for &end in ends {
            let Moments { qq, qx, .. } = self.moments(Grid::centred(extreme / end));
            let scale = qx * qq.inverse();
            // The error less the sum of squared weights, which all candidates share.
            best.offer(Grid::centred(scale), Lanes::ZERO - scale * qx);
        }
        best.grid.scale
    }

    /// The best grid whose offset is at most `max_offset`. Codes must start at zero.
    #[inline(always)]
    pub fn fit_grid(&self, max_offset: f32) -> Grid {
        /// How many steps the least and the greatest weight lie outside each starting grid. The
        /// whole numbers suit weights that are on a grid already, as after training for one.
        #[rustfmt::skip]
        const OVERHANGS: [(f32, f32); 19] = [
            (0.0, 0.0), (-1.0, 0.0), (0.0, -1.0),
            (-0.25, -0.25), (-0.25, 0.15), (-0.25, 0.45), (-0.25, 0.75),
            (0.15, -0.25), (0.15, 0.15), (0.15, 0.45), (0.15, 0.75),
            (0.45, -0.25), (0.45, 0.15), (0.45, 0.45), (0.45, 0.75),
            (0.75, -0.25), (0.75, 0.15), (0.75, 0.45), (0.75, 0.75),
        ];
        let (mut best, least) = (Best::new(), self.least.min(max_offset));
        for (below, above) in OVERHANGS {
            let scale = (self.greatest - least) / (HIGH as f32 + below + above);
            self.refit(Grid { scale, offset: least + scale * below }, max_offset, &mut best);
        }
        self.refit(best.grid, max_offset, &mut best);
        best.grid
    }

    /// Offers the least-squares grid for the codes that `start` gives.
    #[inline(always)]
    fn refit(&self, start: Grid, max_offset: f32, best: &mut Best) {
        let (Moments { q, qq, qx }, x, n) = (self.moments(start), self.sum, N as f32);
        // A whole number, and zero only if all codes are equal.
        let spread = qq * n - q * q;
        let free_scale = spread.if_below(0.5, start.scale, (qx * n - q * x) / spread);
        let free_offset = (x - free_scale * q) / n;
        let offset = free_offset.min(max_offset);
        let scale = offset.if_below(free_offset, (qx - offset * q) * qq.inverse(), free_scale);
        // As above, without the sum of squared weights.
        let error =
            scale * (scale * qq + (offset * q - qx) * 2.0) + offset * (offset * n - x * 2.0);
        best.offer(Grid { scale, offset }, error);
    }
}
