//! The values that operations pass to one another.

/// An activation: one row of `width` numbers for each token of a batch. It is written once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub(super) id: usize,
    pub width: usize,
}

/// Hands out values that differ from all earlier ones.
#[derive(Clone, Debug, Default)]
pub struct ValueIds(pub(super) usize);

impl ValueIds {
    pub fn fresh(&mut self, width: usize) -> Value {
        self.0 += 1;
        Value { id: self.0 - 1, width }
    }
}

/// The same `len` columns, from `start` on, of each group in a row of `x`.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub x: Value,
    pub start: usize,
    pub len: usize,
}

impl Value {
    pub fn columns(self, start: usize, len: usize) -> Columns {
        Columns { x: self, start, len }
    }
}
