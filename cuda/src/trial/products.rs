//! Products, and what is fused with them.

use nibmul_kernels::{Activation, Encoding, Format};

use super::rig::{CPU, EPSILON, EXACT, FLOATS, ROUNDED, Rig};
use crate::{Effect, Product, Result, Source};

/// One token, a few, and more than a few each have a kernel of their own.
pub const BATCH: usize = 33;
const TOKENS: [usize; 3] = [1, 3, BATCH];
/// Two chunks, so that warps can share a row, and a last tile that is not full.
pub const COLUMNS: usize = 512;
const ROWS: usize = 13;

impl Rig<'_> {
    /// How far a product may be from the CPU's.
    pub fn product_bound(&self, format: Format) -> f32 {
        match format.encoding() {
            _ if self.gpu.float_mma(format).is_some() => ROUNDED,
            Encoding::F32 => FLOATS,
            _ => EXACT,
        }
    }

    pub fn products(&mut self, format: Format) -> Result<()> {
        let weights = self.weights(format, ROWS, COLUMNS);
        let (matrix, (x, values)) = (self.matrix(&weights)?, self.input(BATCH * COLUMNS)?);
        let expected = weights.times(&x);
        for rows in TOKENS {
            let (source, out) =
                (Source { values, rows, columns: COLUMNS, norm: None }, self.output(rows * ROWS)?);
            let product = Product::new(matrix, Effect::Store(1.0), out);
            self.gpu.multiply(&self.scratch, &source, &[product], None);
            self.expect(out, &expected[..rows * ROWS], self.product_bound(format))?;
        }
        Ok(())
    }

    /// A norm before products, and a bias, a gate or a sum after them. These are the same for every format.
    pub fn fused_rows(&mut self) -> Result<()> {
        let [gate, up] = [(); 2].map(|()| self.weights(Format::Q8_0, ROWS, COLUMNS));
        let (mut x, values) = self.input(TOKENS[1] * COLUMNS)?;
        let ((norm, norm_on_gpu), (bias, bias_on_gpu)) = (self.input(COLUMNS)?, self.input(ROWS)?);
        x.chunks_mut(COLUMNS).for_each(|x| CPU.rms_norm(x, &norm, EPSILON));
        let [gates, mut gated] = [&gate, &up].map(|weights| weights.times(&x));
        gated.chunks_mut(ROWS).for_each(|token| CPU.add_scaled(token, 1.0, &bias));
        CPU.gate(Activation::Silu, &gates, &mut gated);

        let (gate, up) = (self.matrix(&gate)?, self.matrix(&up)?.with(None, Some(bias_on_gpu)));
        for &rows in &TOKENS[..2] {
            let (len, norm) = (rows * ROWS, Some((norm_on_gpu, EPSILON)));
            let (out, (mut sums, sums_on_gpu)) = (self.output(len)?, self.input(len)?);
            let products = [
                Product::new(up, Effect::Gate(gate, Activation::Silu), out),
                Product::new(gate, Effect::Add(0.1), sums_on_gpu),
            ];
            let source = Source { values, rows, columns: COLUMNS, norm };
            self.gpu.multiply(&self.scratch, &source, &products, None);
            CPU.add_scaled(&mut sums, 0.1, &gates[..len]);
            self.expect(out, &gated[..len], ROUNDED)?;
            self.expect(sums_on_gpu, &sums, ROUNDED)?;
        }
        Ok(())
    }
}
