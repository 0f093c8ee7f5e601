//! Launching `kernels/matvec.cu` and `kernels/variants/split_k.cu`.

use bytemuck::Zeroable;
use nibmul_kernels::Encoding;

use super::together::Together;
use super::{Product, Work};
use crate::experts::Route;
use crate::grids::PIECE_BYTES;
use crate::launch::Shape;
use crate::matrix::CHUNK;
use crate::operands::SOURCE_THREADS;
use crate::scratch::encoded_bytes;
use crate::{Gpu, Matrix, Variant, raw};

const MOST_TOKENS: usize = 4;
/// The most that all warps together ask L2 to fetch ahead of them: enough for the fastest memory to
/// stay busy while the tokens are encoded.
const MOST_AHEAD_BYTES: usize = 8 << 20;

impl Gpu {
    /// Does the work in one launch, unless its tokens are too many or too long, or a variant takes it.
    pub(super) fn try_matvec(&mut self, work: &Work<'_>, route: Option<&Route>) -> bool {
        if work.tokens() > MOST_TOKENS
            || self.variants.has(Variant::PlainProducts)
            || work.matrices().any(|matrix| self.float_mma(matrix.format).is_some())
        {
            return false;
        }
        let owner = self.owner;
        // Each choice has blocks of its own, with one token.
        let (tokens, choices) = match work.experts {
            Some((_, routing)) => (1, routing.choices()),
            None => (work.source.rows, 1),
        };
        let [small, large] = [Encoding::Q8x32, Encoding::Q8x256].map(|kind| work.needs(kind));
        let encodings = usize::from(small) + usize::from(large);
        let mut together = Together::new(encoded_bytes(encodings * tokens, work.source.columns));
        for (are_floats, unit_rows) in [(false, Matrix::TILE_ROWS), (true, 1)] {
            for product in work.products.iter().filter(|it| it.is_float() == are_floats) {
                together.add(self, work, product, unit_rows);
            }
        }
        if together.shared_bytes > self.shared_room() {
            return false;
        }

        let units = together.units();
        let blocks = (self.info.multiprocessors / choices).clamp(1, units);
        // Every warp that works gets as many units, so that they all finish together.
        let warps = units.div_ceil(units.div_ceil(blocks * SOURCE_THREADS / 32));
        let ahead_bytes = (self.info.l2_bytes / 4).min(MOST_AHEAD_BYTES) / (warps * choices);
        let small_chunks = if small { tokens * work.source.columns.div_ceil(CHUNK) } else { 0 };
        let job = raw::Matvec {
            source: work.source.raw(owner),
            products: together.products,
            chosen: work.experts.map_or(0, |(_, routing)| routing.chosen_address(owner)),
            experts: work.raw_slots(),
            route: route.map_or(raw::Route::zeroed(), |route| route.raw(owner)),
            arrivals: owner.words(work.scratch.arrivals, 1),
            tokens: tokens as i32,
            units: units as i32,
            warps: warps as i32,
            ahead_bytes: (ahead_bytes & !31) as i32,
            small_at: if small { 0 } else { -1 },
            large_at: if large { small_chunks as i32 } else { -1 },
            grids: together.grids,
            grid_count: together.grid_count as i32,
            unused: 0,
        };
        let shape = Shape::new(c"matvec", [blocks, choices, 1], SOURCE_THREADS);
        let shape = Shape { shared_bytes: together.shared_bytes, ..shape };
        match self.split_k(work, &job, shape) {
            Some((shape, job)) => self.pending.push(shape, &job),
            None => self.pending.push(shape, &job),
        }
        true
    }

    /// The same launch with split-K, if that is selected and can take it.
    fn split_k(
        &self,
        work: &Work<'_>,
        matvec: &raw::Matvec,
        shape: Shape,
    ) -> Option<(Shape, raw::SplitK)> {
        let mixes = |product: &Product| !product.is_quantized() && !product.is_float();
        if !self.variants.has(Variant::SplitK)
            || matvec.tokens > 1
            || work.products.iter().any(mixes)
        {
            return None;
        }
        let quantized = || work.products.iter().filter(|product| product.is_quantized());
        let spans =
            quantized().map(|it| it.matrices().map(|it| it.spans()).sum::<usize>()).max()?;
        let tiles: usize = quantized().map(|it| it.matrix.rows.div_ceil(Matrix::TILE_ROWS)).sum();
        let unit_floats = spans * work.source.columns.div_ceil(CHUNK) * Matrix::TILE_ROWS;
        // L1 gets what shared memory leaves, and the loads in flight need room there.
        let room = (self.shared_room() / 2).checked_sub(shape.shared_bytes)?;
        let round_units = (room / (4 * unit_floats)).min(tiles.div_ceil(shape.grid[0]));
        let job = raw::SplitK {
            matvec: raw::Matvec { units: tiles as i32, ..*matvec },
            float_units: matvec.units - tiles as i32,
            floats_at: (shape.shared_bytes / PIECE_BYTES) as i32,
            unit_floats: unit_floats as i32,
            round_units: round_units as i32,
        };
        let shared_bytes = shape.shared_bytes + 4 * unit_floats * round_units;
        let shape =
            Shape { shared_bytes, ..Shape::variant(c"matvec_split", shape.grid, shape.threads) };
        (round_units > 0).then_some((shape, job))
    }
}
