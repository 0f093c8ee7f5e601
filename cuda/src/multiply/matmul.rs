//! Launching `kernels/encode.cu` and `kernels/matmul.cu`.

use nibmul_kernels::Encoding;

use super::Work;
use crate::launch::Shape;
use crate::matrix::CHUNK;
use crate::operands::{Effect, SOURCE_THREADS};
use crate::raw;
use crate::scratch::encoded_bytes;
use crate::{Gpu, Matrix};

impl Gpu {
    pub(super) fn matmul(&mut self, work: &Work<'_>) {
        let inputs = self.encode(work);
        for product in work.products {
            let out = (work.out(product), product.out_width);
            if let Effect::Gate(gate, _) = &product.effect {
                self.multiply_batch(work, &inputs, gate, Effect::Store(1.0), out);
            }
            self.multiply_batch(work, &inputs, &product.matrix, product.effect, out);
        }
    }

    /// The same for one product whose gates are in its output already.
    pub(super) fn matmul_gated(&mut self, work: &Work<'_>) {
        let (inputs, product) = (self.encode(work), &work.products[0]);
        let out = (work.out(product), product.out_width);
        self.multiply_batch(work, &inputs, &product.matrix, product.effect, out);
    }

    /// Returns where the source is in each form that is needed.
    fn encode(&mut self, work: &Work<'_>) -> raw::Encode {
        let owner = self.owner;
        let (scratch, rows, columns) = (work.scratch, work.source.rows, work.source.columns);
        let mut job = raw::Encode { source: work.source.raw(owner), small: 0, large: 0, floats: 0 };
        if work.needs(Encoding::Q8x32) {
            job.small = owner.bytes(scratch.small, encoded_bytes(rows, columns));
        }
        if work.needs(Encoding::Q8x256) {
            job.large = owner.bytes(scratch.large, encoded_bytes(rows, columns));
        }
        if work.needs(Encoding::F32) && work.source.norm.is_some() {
            job.floats = owner.words(scratch.normed, rows * columns);
        }
        if [job.small, job.large, job.floats] != [0; 3] {
            self.pending.push(Shape::new(c"encode", [rows, 1, 1], SOURCE_THREADS), &job);
        }
        raw::Encode { floats: if job.floats == 0 { job.source.values } else { job.floats }, ..job }
    }

    fn multiply_batch(
        &mut self,
        work: &Work<'_>,
        inputs: &raw::Encode,
        matrix: &Matrix,
        effect: Effect<Matrix>,
        (out, out_width): (u64, usize),
    ) {
        let owner = self.owner;
        let (block_tokens, warp_rows) = if matrix.is_float() { (8, 4) } else { (64, 16) };
        let experts = work.expert_count();
        // Enough for an expert's usual share. The blocks of a busier one go round again.
        let token_blocks = work.output_rows().div_ceil(experts * block_tokens);
        let row_blocks = |warps: usize| matrix.rows.div_ceil(warps * warp_rows);
        // Tall blocks read the tokens least often, but every multiprocessor must have one.
        let fills = |&warps: &usize| {
            token_blocks * row_blocks(warps) * experts >= self.info.multiprocessors
        };
        let fewest = if matrix.is_float() { 1 } else { 2 };
        let warps = [8, 4, 2].into_iter().find(fills).unwrap_or(fewest);

        let (effect, scale) = effect.raw();
        let grid = self.grid(matrix.format).unwrap_or_default();
        let job = raw::Matmul {
            weights: matrix.address(owner),
            affine: matrix.affine(owner, experts),
            input: match matrix.format.encoding() {
                Encoding::Q8x32 => inputs.small,
                Encoding::Q8x256 => inputs.large,
                _ => inputs.floats,
            },
            out,
            counts: work.experts.map_or(0, |_| work.scratch.counts.address),
            picks: work.scratch.picks.address,
            experts: work.raw_slots(),
            grid: raw::GridCopy::new(grid, 0),
            format: matrix.format_code(),
            effect,
            scale,
            rows: matrix.rows as i32,
            columns: matrix.columns as i32,
            tokens: work.tokens() as i32,
            chunk_bytes: Matrix::bytes(matrix.format, Matrix::TILE_ROWS, CHUNK) as i32,
            out_width: out_width as i32,
        };
        let blocks = [token_blocks, row_blocks(warps), experts];
        let shape = Shape::new(matrix.batch_kernel(), blocks, 32 * warps);
        self.pending.push(Shape { shared_bytes: grid.bytes, ..shape }, &job);
    }
}
