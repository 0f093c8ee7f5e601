//! Launching `kernels/encode.cu`, and `kernels/matmul.cu` or one of its variants.

use std::ffi::CStr;

use nibmul_kernels::{Encoding, Format};

use super::Work;
use crate::grids::PIECE_BYTES;
use crate::launch::Shape;
use crate::matrix::{CHUNK, kind_of};
use crate::operands::{Effect, SOURCE_THREADS};
use crate::scratch::encoded_bytes;
use crate::{Gpu, Matrix, Variant, raw};

/// The tokens that a block takes at a time and the rows that a warp takes: on the tensor cores, and without them.
const MMA_TILE: [usize; 2] = [64, 16];
const FLOAT_TILE: [usize; 2] = [8, 4];
const MOST_STAGES: usize = 4;
/// The most blocks along a grid's second axis.
const MOST_Y: usize = 65_535;

impl Gpu {
    /// The kernel that takes a float format to the tensor cores, if that is selected and they know it.
    pub(crate) fn float_mma(&self, format: Format) -> Option<&'static CStr> {
        match format {
            _ if !self.variants.has(Variant::FloatMma) => None,
            Format::F16 => Some(c"matmul_f16"),
            Format::BF16 if self.info.capability >= (8, 0) => Some(c"matmul_bf16"),
            _ => None,
        }
    }

    pub(super) fn matmul(&mut self, work: &Work<'_>) {
        let inputs = self.encode(work);
        let took_few = self.try_few(work, &inputs);
        for product in work.products.iter().filter(|product| !took_few || !product.is_quantized()) {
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
        let experts = work.expert_count();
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
        self.launch_matmul(work, matrix, &job);
    }

    fn launch_matmul(&mut self, work: &Work<'_>, matrix: &Matrix, job: &raw::Matmul) {
        if self.variants.has(Variant::PlainProducts) {
            let (kernel, block_rows) = match matrix.is_float() {
                true => (c"plain_matmul_floats", 1),
                false => (c"plain_matmul", 32),
            };
            let tokens = work.output_rows().div_ceil(work.expert_count()).min(MOST_Y);
            let blocks = [matrix.rows.div_ceil(block_rows), tokens, work.expert_count()];
            return self.pending.push(Shape::variant(kernel, blocks, 32), job);
        }
        if let Some(kernel) = self.float_mma(matrix.format) {
            let (blocks, warps) = self.blocks_and_warps(work, matrix, MMA_TILE, 2);
            return self.pending.push(Shape::variant(kernel, blocks, 32 * warps), job);
        }
        let Some(kind) = kind_of(matrix.format) else {
            let (blocks, warps) = self.blocks_and_warps(work, matrix, FLOAT_TILE, 1);
            return self.pending.push(Shape::new(c"matmul_floats", blocks, 32 * warps), job);
        };

        let (blocks, warps) = self.blocks_and_warps(work, matrix, MMA_TILE, 2);
        let grid_bytes = job.grid.pieces as usize * PIECE_BYTES;
        let stage_bytes = encoded_bytes(MMA_TILE[0], CHUNK) + 2 * warps * job.chunk_bytes as usize;
        let stages = ((self.shared_room() - grid_bytes) / stage_bytes).min(MOST_STAGES);
        if self.variants.has(Variant::DeepPipeline) && stages >= 2 {
            let stage_pieces = (stage_bytes / PIECE_BYTES) as i32;
            let job = raw::Pipeline { matmul: *job, stages: stages as i32, stage_pieces };
            let shape = Shape::variant(kind.pipeline, blocks, 32 * warps);
            let shared_bytes = grid_bytes + stages * stage_bytes;
            return self.pending.push(Shape { shared_bytes, ..shape }, &job);
        }
        let shape = Shape::new(kind.matmul, blocks, 32 * warps);
        self.pending.push(Shape { shared_bytes: grid_bytes, ..shape }, job);
    }

    fn blocks_and_warps(
        &self,
        work: &Work<'_>,
        matrix: &Matrix,
        [block_tokens, warp_rows]: [usize; 2],
        fewest_warps: usize,
    ) -> ([usize; 3], usize) {
        let experts = work.expert_count();
        // Enough for an expert's usual share. The blocks of a busier one go round again.
        let token_blocks = work.output_rows().div_ceil(experts * block_tokens);
        let row_blocks = |warps: usize| matrix.rows.div_ceil(warps * warp_rows);
        // Tall blocks read the tokens least often, but every multiprocessor must have one.
        let fills = |&warps: &usize| {
            token_blocks * row_blocks(warps) * experts >= self.info.multiprocessors
        };
        let warps = [8, 4, 2].into_iter().find(fills).unwrap_or(fewest_warps);
        ([token_blocks, row_blocks(warps), experts], warps)
    }
}
