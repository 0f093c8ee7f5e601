//! Products with dense matrices that are on the host. The CPU computes them, or they are uploaded.

use nibmul_cuda::{self as cuda, Effect, Matrix, Region};
use nibmul_kernels::Kernels;

use super::executor::Executor;
use super::layout::{matrix_bytes, matrix_in};
use super::split::Home;
use super::steps::Product;
use crate::error::Result;
use crate::weights::Dense;

// The host cuts a matrix into runs of rows, and each must start a tile on the GPU.
const _: () = assert!(Kernels::ROW_TILE.is_multiple_of(Matrix::TILE_ROWS));

const HAS_HOST: &str = "a matrix that the GPU lacks is on the host";

impl Executor {
    /// One product alone, wherever its matrices are.
    pub(super) fn multiply_anywhere(
        &mut self,
        source: &cuda::Source,
        product: &Product,
    ) -> Result<()> {
        let (matrix, out) = (&product.matrix, self.work.region(product.target.out));
        let is_few = source.rows <= self.host.as_ref().expect(HAS_HOST).most_tokens;
        let on_cpu = is_few && self.resident.homes[matrix.id] == Home::Cpu;
        match product.target.effect {
            Effect::Gate(ref gate, activation) if on_cpu => {
                self.fetch_source(source)?;
                let host = self.host.as_mut().expect(HAS_HOST);
                let x = &host.handover.received.floats()?[..source.rows * source.columns];
                host.has_hidden = true;
                host.helper.glu(x, [gate, matrix], activation)
            }
            Effect::Gate(ref gate, activation) => {
                self.multiply_in_parts(source, gate, Effect::Store(1.0), out)?;
                self.multiply_in_parts(source, matrix, Effect::Gate((), activation), out)
            }
            effect if on_cpu => self.multiply_on_cpu(source, matrix, effect.map_gate(drop), out),
            effect => self.multiply_in_parts(source, matrix, effect.map_gate(drop), out),
        }
    }

    /// Starts to copy a source to the host, after any norm.
    fn fetch_source(&mut self, source: &cuda::Source) -> Result<()> {
        let handover = &mut self.host.as_mut().expect(HAS_HOST).handover;
        let message = handover.outbox.rows(0..source.rows, source.columns);
        self.gpu.elementwise(source, None, Effect::Store(1.0), message);
        handover.fetch(&mut self.gpu, message, self.repeats)
    }

    fn multiply_on_cpu(
        &mut self,
        source: &cuda::Source,
        matrix: &Dense,
        effect: Effect<()>,
        out: Region,
    ) -> Result<()> {
        let has_hidden = std::mem::take(&mut self.host.as_mut().expect(HAS_HOST).has_hidden);
        if !has_hidden {
            self.fetch_source(source)?;
        }
        let (host, rows, columns) =
            (self.host.as_mut().expect(HAS_HOST), source.rows, matrix.extent.rows);
        let received = host.handover.received.floats()?;
        let x = (!has_hidden).then(|| &received[..rows * source.columns]);
        host.helper.linear(x, matrix, &mut host.handover.answer.floats()?[..rows * columns])?;
        if let Effect::Store(1.0) = effect {
            return Ok(self.gpu.send(out, &mut host.handover.answer)?);
        }
        let values = host.handover.send(&mut self.gpu, rows * columns)?;
        self.gpu.elementwise(
            &cuda::Source { values, rows, columns, norm: None },
            None,
            effect,
            out,
        );
        Ok(())
    }

    /// Uploads a matrix that the GPU lacks, and multiplies by as many rows at a time as there is room for.
    fn multiply_in_parts(
        &mut self,
        source: &cuda::Source,
        dense: &Dense,
        effect: Effect<()>,
        out: Region,
    ) -> Result<()> {
        let Self { gpu, host, resident, work, .. } = self;
        let (extent, host) = (&dense.extent, host.as_mut().expect(HAS_HOST));
        if resident.has(dense) {
            gpu.multiply_part(
                &work.scratch,
                source,
                &resident.matrix(dense),
                effect,
                (out, extent.rows),
            );
            return Ok(());
        }
        let room = match matrix_bytes(extent) <= host.transit.bytes() {
            true => extent.rows,
            false => {
                host.transit.bytes() / matrix_bytes(&extent.slice(0, Matrix::TILE_ROWS))
                    * Matrix::TILE_ROWS
            }
        };
        // The rows from `first` to `done` are in transit.
        let (mut first, mut done, mut run) = (0, 0, 0);
        while done < extent.rows {
            let (weights, pool) = host.helper.weights_and_pool();
            let mut bytes = weights.dense_bytes(dense, run)?;
            while !bytes.is_empty() {
                let end = extent.rows.min(first + room);
                let part = extent.slice(done, (end - done).min(bytes.len() / extent.row_bytes()));
                let target = matrix_in(host.transit, &extent.slice(first, end - first));
                let target = target.slice(done - first..done - first + part.rows);
                host.uploader.send((gpu, pool), &target, &part, &bytes[..part.bytes()])?;
                (done, bytes) = (done + part.rows, &bytes[part.bytes()..]);
                if done == end {
                    let matrix = resident.rows_of(dense, first, (host.transit, end - first));
                    let out = (out.slice(4 * first..out.bytes()), extent.rows);
                    gpu.multiply_part(&work.scratch, source, &matrix, effect, out);
                    first = end;
                }
            }
            run += 1;
        }
        Ok(())
    }
}
