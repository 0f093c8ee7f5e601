//! The values that flow between operations.

use nibmul_kernels::Grid;

use crate::sys::{Arena, Buffer};

/// Room for a batch of tokens. The operation that writes it decides its shape.
pub struct Activations {
    buffer: Buffer<f32>,
    tokens: usize,
    width: usize,
}

/// Some tokens, to be read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl Activations {
    pub fn new(arena: &mut Arena, len: usize) -> Self {
        Self { buffer: arena.take(len), tokens: 0, width: 1 }
    }

    pub fn view(&self) -> View<'_> {
        View { values: &self.buffer[..self.tokens * self.width], width: self.width }
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.tokens * self.width]
    }

    /// Keeps only the last `tokens`.
    pub fn keep_last(&mut self, tokens: usize) {
        if tokens < self.tokens {
            let first = (self.tokens - tokens) * self.width;
            self.values_mut().copy_within(first.., 0);
            self.tokens = tokens;
        }
    }

    pub(super) fn reshape(&mut self, tokens: usize, width: usize) -> &mut [f32] {
        (self.tokens, self.width) = (tokens, width);
        self.values_mut()
    }

    pub(super) fn grid(&mut self, tokens: usize, width: usize) -> Grid<'_> {
        Grid::new(self.reshape(tokens, width), width)
    }
}

impl<'a> View<'a> {
    pub fn tokens(self) -> usize {
        self.values.len() / self.width
    }

    pub fn slice(self, tokens: std::ops::Range<usize>) -> Self {
        Self { values: &self.values[tokens.start * self.width..tokens.end * self.width], ..self }
    }

    pub fn last(self, tokens: usize) -> Self {
        self.slice(self.tokens() - tokens..self.tokens())
    }

    /// Run number `index` of `len` values in one token.
    pub(super) fn part(self, token: usize, index: usize, len: usize) -> &'a [f32] {
        &self.values[token * self.width + index * len..][..len]
    }
}
