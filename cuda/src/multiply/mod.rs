//! Matrix products. A few tokens take `matvec.rs` and more take `matmul.rs`, with the same bits.

mod matmul;
mod matvec;

use bytemuck::{Pod, Zeroable};
use nibmul_kernels::{Activation, Encoding};

pub(crate) use matvec::MATVEC;

use crate::experts::{Bank, Routing};
use crate::launch::Shape;
use crate::{Gpu, Matrix, Region, Scratch};

/// The threads of the kernels that read a [`Source`].
const SOURCE_THREADS: usize = 384;

/// Rows of floats to multiply.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub values: Region,
    pub rows: usize,
    pub columns: usize,
    /// The weights and the epsilon of an RMS norm that they pass through first.
    pub norm: Option<(Region, f32)>,
}

/// What becomes of a product.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// `out = scale * product`.
    Store(f32),
    /// `out += scale * product`.
    Add(f32),
    /// `out = activation(this matrix's product) * product`.
    Gate(Matrix, Activation),
}

#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub matrix: Matrix,
    pub effect: Effect,
    /// A row for each token or, for experts, for each choice.
    pub out: Region,
}

/// The kernels' `Source`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawSource {
    values: u64,
    norm: u64,
    epsilon: f32,
    columns: i32,
}

impl Source {
    fn raw(&self) -> RawSource {
        let (norm, epsilon) = self
            .norm
            .map_or((0, 0.0), |(norm, epsilon)| (norm.holding_words(self.columns), epsilon));
        let values = self.values.holding_words(self.rows * self.columns);
        RawSource { values, norm, epsilon, columns: self.columns as i32 }
    }
}

impl Effect {
    /// The kernels' `Effect`, and its scale.
    fn raw(&self) -> (i32, f32) {
        match *self {
            Self::Store(scale) => (0, scale),
            Self::Add(scale) => (1, scale),
            Self::Gate(_, Activation::Silu) => (2, 1.0),
            Self::Gate(_, Activation::Relu) => (3, 1.0),
            Self::Gate(_, Activation::Sigmoid) => (4, 1.0),
            Self::Gate(_, other) => unreachable!("no architecture uses {other:?}"),
        }
    }
}

impl Product {
    /// The gate, if there is one, and then the matrix.
    fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        let gate = if let Effect::Gate(gate, _) = self.effect { Some(gate) } else { None };
        gate.into_iter().chain([self.matrix])
    }
}

/// Products that share a source.
struct Work<'a> {
    scratch: &'a Scratch,
    source: &'a Source,
    products: &'a [Product],
    /// The matrices are then those of the expert in slot 0.
    experts: Option<(&'a Bank, &'a Routing)>,
}

impl Work<'_> {
    fn needs(&self, encoding: Encoding) -> bool {
        let mut matrices = self.products.iter().flat_map(Product::matrices);
        matrices.any(|matrix| matrix.format.encoding() == encoding)
    }

    fn tokens(&self) -> usize {
        self.experts.map_or(self.source.rows, |(_, routing)| routing.tokens)
    }

    fn output_rows(&self) -> usize {
        self.experts.map_or(self.source.rows, |(_, routing)| routing.choices())
    }

    fn out(&self, product: &Product) -> u64 {
        let shape = (product.matrix.rows, self.source.columns);
        assert!(product.matrices().all(|matrix| (matrix.rows, matrix.columns) == shape));
        product.out.holding_words(self.output_rows() * product.matrix.rows)
    }

    fn raw_bank(&self) -> RawBank {
        self.experts.map_or(RawBank::zeroed(), |(bank, routing)| RawBank {
            slots: bank.slots.map_or(0, |slots| slots.holding_words(routing.experts)),
            slot_bytes: bank.slot_bytes as u64,
            sharing: (routing.choices() / self.source.rows) as i32,
            unused: 0,
        })
    }
}

/// The kernels' `Bank`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawBank {
    slots: u64,
    slot_bytes: u64,
    sharing: i32,
    unused: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argmax {
    values: u64,
    out: u64,
    len: i32,
    unused: i32,
}

impl Gpu {
    /// Multiplies `source` by up to four matrices, and then fills any `routing` from its logits.
    pub fn multiply(
        &mut self,
        scratch: &Scratch,
        source: &Source,
        products: &[Product],
        routing: Option<&Routing>,
    ) {
        let work = Work { scratch, source, products, experts: None };
        if source.rows > 0 && !self.try_matvec(&work, routing) {
            self.matmul(&work);
            routing.inspect(|routing| self.route(routing));
        }
    }

    /// Multiplies by each chosen expert's matrix. `source` has a row for each token or each choice.
    pub fn multiply_experts(
        &mut self,
        scratch: &Scratch,
        source: &Source,
        product: Product,
        experts: (&Bank, &Routing),
    ) {
        assert!([experts.1.tokens, experts.1.choices()].contains(&source.rows));
        let work = Work { scratch, source, products: &[product], experts: Some(experts) };
        if source.rows > 0 && !self.try_matvec(&work, None) {
            self.group(scratch, experts.1);
            self.matmul(&work);
        }
    }

    /// Writes the index of each row's first largest value, or `u32::MAX` if any is not finite.
    pub fn argmax(&mut self, values: Region, rows: usize, len: usize, out: Region) {
        let (values, out) = (values.holding_words(rows * len), out.holding_words(rows));
        let job = Argmax { values, out, len: len as i32, unused: 0 };
        self.pending.push(Shape::new(c"argmax", [rows, 1, 1], 1024), &job);
    }
}
