//! Launching `kernels/matvec.cu`.

use std::ffi::CStr;

use bytemuck::Zeroable;
use nibmul_kernels::Encoding;

use super::{Product, Work};
use crate::experts::Route;
use crate::launch::Shape;
use crate::matrix::CHUNK;
use crate::operands::SOURCE_THREADS;
use crate::raw;
use crate::scratch::encoded_bytes;
use crate::{Gpu, Matrix, Region};

pub(crate) const MATVEC: &CStr = c"matvec";
const MOST_TOKENS: usize = 4;
/// The most products in one call of [`Gpu::multiply`].
pub const MOST_PRODUCTS: usize = 4;
const MOST_GRIDS: usize = 2 * MOST_PRODUCTS;
/// More than the kernel's own shared variables take.
const STATIC_SHARED_BYTES: usize = 5 << 10;
/// The most that all warps together ask L2 to fetch ahead of them: enough for the fastest memory to
/// stay busy while the tokens are encoded.
const MOST_AHEAD_BYTES: usize = 8 << 20;

/// A block's dynamic shared memory: the encoded tokens, and then each grid that it needs, once.
struct Shared {
    bytes: usize,
    grids: [raw::GridCopy; MOST_GRIDS],
    grid_count: usize,
}

impl Shared {
    /// Returns where the grid is, in pieces.
    fn place(&mut self, grid: Region) -> i32 {
        let placed = &self.grids[..self.grid_count];
        if let Some(copy) = placed.iter().find(|copy| copy.from == grid.address) {
            return copy.at;
        }
        let copy = raw::GridCopy::new(grid, self.bytes);
        self.grids[self.grid_count] = copy;
        self.grid_count += 1;
        self.bytes += grid.bytes;
        copy.at
    }
}

fn raw_product(gpu: &Gpu, work: &Work<'_>, product: &Product, shared: &mut Shared) -> raw::Product {
    let all_floats = product.matrices().all(|matrix| matrix.is_float());
    let (rows, unit_rows) = (product.matrix.rows, if all_floats { 1 } else { Matrix::TILE_ROWS });
    let mut operands = [raw::Operand::zeroed(); 2];
    for (operand, matrix) in operands.iter_mut().zip(product.matrices()) {
        *operand = raw::Operand {
            weights: matrix.address(work.owner),
            affine: matrix.affine(work.owner, work.expert_count()),
            format: matrix.format_code(),
            unit_bytes: matrix.bytes_of(unit_rows) as i32,
            grid_at: gpu.grid(matrix.format).map_or(0, |grid| shared.place(grid)),
            unused: 0,
        };
    }
    let (effect, scale) = product.effect.raw();
    raw::Product {
        operands,
        out: work.out(product),
        effect,
        scale,
        rows: rows as i32,
        unit_rows: unit_rows as i32,
        units: rows.div_ceil(unit_rows) as i32,
        out_width: product.out_width as i32,
    }
}

impl Gpu {
    /// The shared memory that a block may fill with encoded tokens and grids.
    pub(crate) fn room_for_tokens(&self) -> usize {
        self.info.shared_bytes - STATIC_SHARED_BYTES
    }

    /// Does the work in one launch, unless its tokens are too many or too long.
    pub(super) fn try_matvec(&mut self, work: &Work<'_>, route: Option<&Route>) -> bool {
        let owner = self.owner;
        // Each choice has blocks of its own, with one token.
        let (tokens, choices) = match work.experts {
            Some((_, routing)) => (1, routing.choices()),
            None => (work.source.rows, 1),
        };
        let [small, large] = [Encoding::Q8x32, Encoding::Q8x256].map(|kind| work.needs(kind));
        let encodings = usize::from(small) + usize::from(large);
        if work.tokens() > MOST_TOKENS {
            return false;
        }
        let bytes = encoded_bytes(encodings * tokens, work.source.columns);
        let mut shared = Shared { bytes, grids: Zeroable::zeroed(), grid_count: 0 };
        let mut products = [raw::Product::zeroed(); MOST_PRODUCTS];
        for (index, product) in work.products.iter().enumerate() {
            products[index] = raw_product(self, work, product, &mut shared);
        }
        if shared.bytes > self.room_for_tokens() {
            return false;
        }

        let units: usize = products.iter().map(|product| product.units as usize).sum();
        let blocks = (self.info.multiprocessors / choices).clamp(1, units);
        // Every warp that works gets as many units, so that they all finish together.
        let warps = units.div_ceil(units.div_ceil(blocks * SOURCE_THREADS / 32));
        let ahead_bytes = (self.info.l2_bytes / 4).min(MOST_AHEAD_BYTES) / (warps * choices);
        let small_chunks = if small { tokens * work.source.columns.div_ceil(CHUNK) } else { 0 };
        let job = raw::Matvec {
            source: work.source.raw(owner),
            products,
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
            grids: shared.grids,
            grid_count: shared.grid_count as i32,
            unused: 0,
        };
        let shape = Shape::new(MATVEC, [blocks, choices, 1], SOURCE_THREADS);
        self.pending.push(Shape { shared_bytes: shared.bytes, ..shape }, &job);
        true
    }
}
