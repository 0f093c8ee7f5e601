//! Matrix products. One token takes the GEMV in `matvec.rs`, a few take `few.rs`, and more take the
//! GEMM in `matmul.rs`. All give the same bits.

mod few;
mod matmul;
mod matvec;
mod together;

use bytemuck::Zeroable;
use nibmul_kernels::Encoding;

pub use together::MOST_PRODUCTS;

use crate::raw;
use crate::region::Owner;
use crate::{Effect, ExpertSlots, Gpu, Matrix, Region, Route, Routing, Scratch, Source};

#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub matrix: Matrix,
    pub effect: Effect<Matrix>,
    /// A row for each token or, for experts, for each choice.
    pub out: Region,
    /// The floats from one row of `out` to the next.
    out_width: usize,
}

impl Product {
    pub fn new(matrix: Matrix, effect: Effect<Matrix>, out: Region) -> Self {
        Self { matrix, effect, out, out_width: matrix.rows }
    }

    /// The gate, if there is one, and then the matrix.
    fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        let gate = if let Effect::Gate(gate, _) = self.effect { Some(gate) } else { None };
        gate.into_iter().chain([self.matrix])
    }

    fn is_quantized(&self) -> bool {
        self.matrices().all(|matrix| !matrix.is_float())
    }

    fn is_float(&self) -> bool {
        self.matrices().all(|matrix| matrix.is_float())
    }
}

/// Products that share a source.
struct Work<'a> {
    owner: Owner,
    scratch: &'a Scratch,
    source: &'a Source,
    products: &'a [Product],
    /// The matrices are then those of the expert in slot 0.
    experts: Option<(&'a ExpertSlots, &'a Routing)>,
}

impl Work<'_> {
    fn matrices(&self) -> impl Iterator<Item = Matrix> {
        self.products.iter().flat_map(Product::matrices)
    }

    fn needs(&self, encoding: Encoding) -> bool {
        self.matrices().any(|matrix| matrix.format.encoding() == encoding)
    }

    fn tokens(&self) -> usize {
        self.experts.map_or(self.source.rows, |(_, routing)| routing.tokens)
    }

    /// A dense matrix counts as one expert.
    fn expert_count(&self) -> usize {
        self.experts.map_or(1, |(_, routing)| routing.experts)
    }

    fn output_rows(&self) -> usize {
        self.experts.map_or(self.source.rows, |(_, routing)| routing.choices())
    }

    fn out(&self, product: &Product) -> u64 {
        let shape = (product.matrix.rows, self.source.columns);
        assert!(product.matrices().all(|matrix| (matrix.rows, matrix.columns) == shape));
        assert!(product.out_width >= product.matrix.rows);
        self.owner
            .words(product.out, (self.output_rows() - 1) * product.out_width + product.matrix.rows)
    }

    fn raw_slots(&self) -> raw::ExpertSlots {
        self.experts.map_or(raw::ExpertSlots::zeroed(), |(slots, routing)| raw::ExpertSlots {
            slots: self.owner.words(slots.slot_of, routing.experts),
            experts: routing.experts as i32,
            capacity: (slots.all.bytes / slots.slot_bytes) as i32,
            slot_bytes: slots.slot_bytes as u64,
            sharing: (routing.choices() / self.source.rows) as i32,
            unused: 0,
        })
    }
}

impl Gpu {
    /// Multiplies `source` by up to four matrices, and then runs any `route` on its logits.
    pub fn multiply(
        &mut self,
        scratch: &Scratch,
        source: &Source,
        products: &[Product],
        route: Option<&Route>,
    ) {
        let work = Work { owner: self.owner, scratch, source, products, experts: None };
        if source.rows == 0 {
            return;
        }
        // Floats would take a launch of their own beside the tensor cores'.
        let prefers_few =
            source.rows > 1 && products.iter().all(Product::is_quantized) && self.suits_few(&work);
        if prefers_few || !self.try_matvec(&work, route) {
            self.matmul(&work);
            route.inspect(|route| self.route(route));
        }
    }

    /// Multiplies by some rows of a matrix, and so fills only the start of each row of `out`, which
    /// has the given width. Any gates are the numbers that `out` already holds.
    pub fn multiply_part(
        &mut self,
        scratch: &Scratch,
        source: &Source,
        &matrix: &Matrix,
        effect: Effect<()>,
        (out, out_width): (Region, usize),
    ) {
        let products = &[Product { matrix, effect: effect.map_gate(|()| matrix), out, out_width }];
        match effect {
            // Only the GEMM reads its gates from there.
            Effect::Gate(..) if source.rows > 0 => {
                self.matmul_gated(&Work {
                    owner: self.owner,
                    scratch,
                    source,
                    products,
                    experts: None,
                });
            }
            _ => self.multiply(scratch, source, products, None),
        }
    }

    /// Multiplies by each chosen expert's matrix. `source` has a row for each token or each choice.
    pub fn multiply_experts(
        &mut self,
        scratch: &Scratch,
        source: &Source,
        product: Product,
        experts: (&ExpertSlots, &Routing),
    ) {
        assert!([experts.1.tokens, experts.1.choices()].contains(&source.rows));
        let first_slot = experts.0.all.slice(0..experts.0.slot_bytes);
        assert!(product.matrices().all(|matrix| first_slot.contains(matrix.region)));
        let work = Work {
            owner: self.owner,
            scratch,
            source,
            products: &[product],
            experts: Some(experts),
        };
        if source.rows > 0 && !self.try_matvec(&work, None) {
            self.group(scratch, experts.1);
            self.matmul(&work);
        }
    }
}
