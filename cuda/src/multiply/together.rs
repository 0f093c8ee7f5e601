//! Several products in one launch, as `kernels/products.cuh` has them.

use bytemuck::Zeroable;

use super::{Product, Work};
use crate::{Gpu, Region, raw};

/// The most products in one call of [`Gpu::multiply`].
pub const MOST_PRODUCTS: usize = 4;
const MOST_GRIDS: usize = 2 * MOST_PRODUCTS;

pub(super) struct Together {
    pub products: [raw::Product; MOST_PRODUCTS],
    count: usize,
    /// A block's dynamic shared memory so far: the encoded tokens, and then each grid that it needs, once.
    pub shared_bytes: usize,
    pub grids: [raw::GridCopy; MOST_GRIDS],
    pub grid_count: usize,
}

impl Together {
    pub fn new(token_bytes: usize) -> Self {
        let (products, grids) = Zeroable::zeroed();
        Self { products, count: 0, shared_bytes: token_bytes, grids, grid_count: 0 }
    }

    pub fn units(&self) -> usize {
        self.products.iter().map(|product| product.units as usize).sum()
    }

    /// Adds a product, whose rows are shared out in units of `unit_rows`.
    pub fn add(&mut self, gpu: &Gpu, work: &Work<'_>, product: &Product, unit_rows: usize) {
        let mut operands = [raw::Operand::zeroed(); 2];
        for (operand, matrix) in operands.iter_mut().zip(product.matrices()) {
            *operand = raw::Operand {
                weights: matrix.address(work.owner),
                affine: matrix.affine(work.owner, work.expert_count()),
                format: matrix.format_code(),
                unit_bytes: matrix.bytes_of(unit_rows) as i32,
                grid_at: gpu.grid(matrix.format).map_or(0, |grid| self.place(grid)),
                spans: matrix.spans() as i32,
            };
        }
        let ((effect, scale), rows) = (product.effect.raw(), product.matrix.rows);
        self.products[self.count] = raw::Product {
            operands,
            out: work.out(product),
            effect,
            scale,
            rows: rows as i32,
            unit_rows: unit_rows as i32,
            units: rows.div_ceil(unit_rows) as i32,
            out_width: product.out_width as i32,
        };
        self.count += 1;
    }

    /// Returns where the grid is, in pieces.
    fn place(&mut self, grid: Region) -> i32 {
        let placed = &self.grids[..self.grid_count];
        if let Some(copy) = placed.iter().find(|copy| copy.from == grid.address) {
            return copy.at;
        }
        let copy = raw::GridCopy::new(grid, self.shared_bytes);
        self.grids[self.grid_count] = copy;
        self.grid_count += 1;
        self.shared_bytes += grid.bytes;
        copy.at
    }
}
