//! The values that flow between operations.

use std::ops::Range;

use nibmul_kernels::Grid;

use crate::device::Span;
use crate::sys::{Arena, Buffer};

/// Each span, and where its tokens are in the batch.
pub fn places(spans: &[Span]) -> impl Iterator<Item = (Span, Range<usize>)> {
    spans.iter().scan(0, |end, span| {
        *end += span.tokens;
        Some((*span, *end - span.tokens..*end))
    })
}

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

    pub fn copy_from(&mut self, source: View<'_>) {
        self.reshape(source.tokens(), source.width).copy_from_slice(source.values);
    }

    /// Keeps only each span's outputs.
    pub fn keep_outputs(&mut self, spans: &[Span]) {
        self.tokens = 0;
        for (span, tokens) in places(spans) {
            let outputs = (tokens.end - span.outputs) * self.width..tokens.end * self.width;
            self.buffer.copy_within(outputs, self.tokens * self.width);
            self.tokens += span.outputs;
        }
    }

    pub fn reshape(&mut self, tokens: usize, width: usize) -> &mut [f32] {
        (self.tokens, self.width) = (tokens, width);
        self.values_mut()
    }

    pub fn grid(&mut self, tokens: usize, width: usize) -> Grid<'_> {
        Grid::new(self.reshape(tokens, width), width)
    }
}

impl<'a> View<'a> {
    pub fn tokens(self) -> usize {
        self.values.len() / self.width
    }

    pub fn slice(self, tokens: Range<usize>) -> Self {
        Self { values: &self.values[tokens.start * self.width..tokens.end * self.width], ..self }
    }

    /// Run number `index` of `len` values in one token.
    pub fn part(self, token: usize, index: usize, len: usize) -> &'a [f32] {
        &self.values[token * self.width + index * len..][..len]
    }
}
