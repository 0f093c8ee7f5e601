//! The buffers that hold a program's values.

use std::ops::Range;

use crate::device::{Batch, ContextParams};
use crate::program::{Layout, Value};
use crate::sys::{Arena, Buffer};

/// Some tokens of a value, to be read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> View<'a> {
    pub fn tokens(self) -> usize {
        self.values.len() / self.width
    }

    pub fn slice(self, tokens: Range<usize>) -> Self {
        Self { values: &self.values[tokens.start * self.width..tokens.end * self.width], ..self }
    }

    /// Cuts one token into runs of `len` values, such as heads, and returns run number `index`.
    pub fn part(self, token: usize, index: usize, len: usize) -> &'a [f32] {
        &self.values[token * self.width + index * len..][..len]
    }
}

pub struct Buffers {
    buffers: Vec<Buffer<f32>>,
    layout: Layout,
    /// The rows that the steps are now running on.
    pub rows: Range<usize>,
}

impl Buffers {
    pub fn new(arena: &mut Arena, layout: &Layout, params: &ContextParams) -> Self {
        let lens = layout.buffer_lens(params.batch, params.logit_rows);
        Self {
            buffers: lens.map(|len| arena.take(len)).collect(),
            layout: layout.clone(),
            rows: 0..0,
        }
    }

    /// Borrows some values to read and others to write. A write that is `None` gets an empty slice.
    pub fn open<const R: usize, const W: usize>(
        &mut self,
        reads: [Value; R],
        writes: [impl Into<Option<Value>>; W],
    ) -> ([View<'_>; R], [&mut [f32]; W]) {
        let Self { buffers, layout, rows } = self;
        let writes = writes.map(Into::into);
        let (mut inputs, mut outputs) = ([None; R], [(); W].map(|()| &mut [][..]));
        for (index, buffer) in buffers.iter_mut().enumerate() {
            let is_here = |value: &Value| layout.buffer_of(*value) == index;
            let written = |(output, value): (_, Option<_>)| Some((output, value.filter(is_here)?));
            if let Some((output, value)) = outputs.iter_mut().zip(writes).find_map(written) {
                *output = &mut buffer[layout.floats(value, rows)];
                continue;
            }
            let buffer: &[f32] = buffer;
            for (input, value) in inputs.iter_mut().zip(reads).filter(|(_, value)| is_here(value)) {
                let values = &buffer[layout.floats(value, rows)];
                *input = Some(View { values, width: value.width });
            }
        }
        (inputs.map(|input| input.expect("a step does not write what it reads")), outputs)
    }

    /// The same for one value that is always read, another that may be, and one to write.
    pub fn open_with_optional(
        &mut self,
        (x, optional): (Value, Option<Value>),
        out: impl Into<Option<Value>>,
    ) -> ((View<'_>, Option<View<'_>>), &mut [f32]) {
        let ([x, second], [out]) = self.open([x, optional.unwrap_or(x)], [out]);
        ((x, optional.map(|_| second)), out)
    }

    pub fn read(&self, value: Value) -> View<'_> {
        let buffer = &self.buffers[self.layout.buffer_of(value)];
        View { values: &buffer[self.layout.floats(value, &self.rows)], width: value.width }
    }

    pub fn write(&mut self, value: Value) -> &mut [f32] {
        &mut self.buffers[self.layout.buffer_of(value)][self.layout.floats(value, &self.rows)]
    }
}

/// Moves the rows of a batch's outputs to the front of `values`, and returns them.
pub fn keep_outputs<'a, T: Copy>(values: &'a mut [T], width: usize, batch: Batch<'_>) -> &'a [T] {
    for (from, to) in batch.output_moves() {
        values.copy_within(from.start * width..from.end * width, to.start * width);
    }
    &values[..batch.outputs() * width]
}
