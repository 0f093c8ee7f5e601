//! Launching `kernels/few.cu`.

use super::together::Together;
use super::{Product, Work};
use crate::grids::PIECE_BYTES;
use crate::launch::Shape;
use crate::matrix::CHUNK;
use crate::scratch::encoded_bytes;
use crate::{Gpu, Variant, raw};

const MOST_TOKENS: usize = 32;
/// The kernel counts a unit's bytes in 32 bits.
const MOST_COLUMNS: usize = 1 << 20;
const WARPS: usize = 8;
const STRIP_ROWS: usize = 16;
/// The kernel's registers leave room for this many blocks on a multiprocessor.
const RESIDENT_BLOCKS: usize = 2;

impl Gpu {
    pub(super) fn suits_few(&self, work: &Work<'_>) -> bool {
        self.few(work).is_some()
    }

    /// Multiplies the encoded `inputs` by all the quantized products in one launch, if it can.
    pub(super) fn try_few(&mut self, work: &Work<'_>, inputs: &raw::Encode) -> bool {
        let Some((shape, job)) = self.few(work) else { return false };
        self.pending.push(shape, &raw::Few { small: inputs.small, large: inputs.large, ..job });
        true
    }

    /// The launch with the fewest splits that fills the GPU, or else with the most that there is room for.
    fn few(&self, work: &Work<'_>) -> Option<(Shape, raw::Few)> {
        let is_off = self.variants.has(Variant::Dp4a) || self.variants.has(Variant::PlainProducts);
        // Experts fill the GPU without splits.
        let is_too_large = work.tokens() > MOST_TOKENS || work.source.columns > MOST_COLUMNS;
        if is_off || is_too_large || work.experts.is_some() {
            return None;
        }
        let chunks = work.source.columns.div_ceil(CHUNK);
        let mut best = None;
        for splits in [1, 2, 4, WARPS].into_iter().filter(|splits| splits / 2 < chunks) {
            let launch @ (shape, _) = self.few_with(work, splits)?;
            // A split is not worth the second block's place on a multiprocessor, once each has a block.
            let is_full = |(last, _): (Shape, _)| last.grid[0] >= self.info.multiprocessors;
            let sharers = if best.is_some_and(is_full) { RESIDENT_BLOCKS } else { 1 };
            if shape.shared_bytes <= self.shared_room() / sharers {
                best = Some(launch);
                if shape.grid[0] >= RESIDENT_BLOCKS * self.info.multiprocessors {
                    break;
                }
            }
        }
        best
    }

    fn few_with(&self, work: &Work<'_>, splits: usize) -> Option<(Shape, raw::Few)> {
        let quantized = || work.products.iter().filter(|product| product.is_quantized());
        let (tokens, unit_rows) = (work.tokens(), WARPS / splits * STRIP_ROWS);
        let mut together = Together::new(encoded_bytes(2 * splits * tokens, CHUNK));
        quantized().for_each(|product| together.add(self, work, product, unit_rows));
        // For each token, a row of totals for each operand, and one of products for each span in a round.
        let layers = |product: &Product| {
            let spans = product.matrices().map(|matrix| matrix.spans()).max().unwrap_or(0);
            product.matrices().count() + splits * spans
        };
        let floats = quantized().map(layers).max()? * tokens * (unit_rows + 4);
        let job = raw::Few {
            small: 0,
            large: 0,
            products: together.products,
            grids: together.grids,
            grid_count: together.grid_count as i32,
            floats_at: (together.shared_bytes / PIECE_BYTES) as i32,
            tokens: tokens as i32,
            columns: work.source.columns as i32,
            split_bits: splits.ilog2() as i32,
            unused: 0,
        };
        let shape = Shape::new(c"matmul_few", [together.units(), 1, 1], 32 * WARPS);
        Some((Shape { shared_bytes: together.shared_bytes + 4 * floats, ..shape }, job))
    }
}
