//! The shapes that only the CPU's kernels take.

use nibmul_cuda::{KvShape, Matrix, Routing};

use super::layout;
use crate::error::{Result, fail};
use crate::program::{Op, Program};
use crate::weights::Catalog;

pub fn check_support(program: &Program, catalog: &Catalog) -> Result<()> {
    for extent in catalog.matrices() {
        let (format, rows, columns) = (extent.format, extent.rows, extent.columns);
        if !Matrix::is_supported(format, rows, columns) {
            fail!(Unsupported, "the GPU's kernels cannot take {rows} rows of {columns} {format}");
        }
    }
    let (most_used, most_experts) = (Routing::MOST_USED, Routing::MOST_EXPERTS);
    for op in program.ops() {
        match op {
            Op::Route(route)
                if route.logits.width > most_experts || route.out.ids.width > most_used =>
            {
                fail!(
                    Unsupported,
                    "the GPU's kernels choose at most {most_used} of {most_experts} experts"
                )
            }
            Op::Route(route)
                if route.router.balance.is_some_and(|it| it.groups > Routing::MOST_GROUPS) =>
            {
                fail!(
                    Unsupported,
                    "the GPU's kernels take at most {} groups of experts",
                    Routing::MOST_GROUPS
                )
            }
            Op::Linear(linear) if linear.groups() > 1 => {
                let (groups, rows) = (linear.groups(), linear.out.width / linear.groups());
                if groups > most_experts || !rows.is_multiple_of(Matrix::TILE_ROWS) {
                    fail!(
                        Unsupported,
                        "the GPU's kernels cannot take {groups} heads of {rows} rows"
                    );
                }
                if linear.matrix.scale.is_some() {
                    fail!(
                        Unsupported,
                        "the GPU's kernels cannot apply a `.scale` to a matrix for each head"
                    );
                }
            }
            Op::Attention(op)
                if op.blocks.is_some()
                    && op.attention.latent.is_none()
                    && op.attention.head_size > KvShape::MOST_SPARSE_SIZE =>
            {
                let size = op.attention.head_size;
                fail!(Unsupported, "the GPU's kernels have no sparse attention for heads of {size}")
            }
            Op::Attention(op)
                if op.compressed.is_some() && !op.attention.head_size.is_multiple_of(32) =>
            {
                let size = op.attention.head_size;
                fail!(
                    Unsupported,
                    "the GPU's kernels have no compressed attention for heads of {size}"
                )
            }
            Op::Scan(op) if !nibmul_cuda::Scan::KEY_SIZES.contains(&op.scan.key_size) => {
                fail!(
                    Unsupported,
                    "the GPU's kernels have no recurrent state of size {}",
                    op.scan.key_size
                )
            }
            Op::Indexer(op) if !layout::index_shape(&op.indexer, 0).is_supported() => {
                fail!(Unsupported, "the GPU's kernels have no indexer {} wide", op.queries.width)
            }
            Op::DeltaNet(op) if !layout::delta_shape(&op.net).is_supported() => {
                fail!(
                    Unsupported,
                    "the GPU's kernels have no delta net of size {}",
                    op.net.head_size
                )
            }
            Op::RmsNorm { x, groups, .. }
                if !(x.width / groups).is_multiple_of(Matrix::COLUMN_STEP) =>
            {
                fail!(Unsupported, "the GPU's kernels have no norm of width {}", x.width / groups)
            }
            _ => {}
        }
    }
    Ok(())
}
