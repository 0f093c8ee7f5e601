//! Where a device keeps the inputs that drafts gave its recurrent operations, to roll those back.
//!
//! They are a small share of the states' size, where a state for each draft would multiply that.

use std::ops::Range;

use super::{Batch, ContextParams};
use crate::program::{Op, Program, Value};

pub struct Journal {
    /// For each recurrent state, the inputs of its operation, and the float at which each starts.
    inputs: Vec<Vec<(Value, usize)>>,
    pub floats: usize,
    /// The last batch's spans with drafts: the sequence, its rows there, and its first row here.
    spans: Vec<(usize, Range<usize>, usize)>,
}

/// Some `rows` of a value, and the float of the journal at which they start.
pub struct Entry {
    pub value: Value,
    pub rows: Range<usize>,
    pub start: usize,
}

impl Journal {
    pub fn new(program: &Program, params: &ContextParams) -> Self {
        let mut floats = 0;
        let mut place = |value: Value| {
            floats += params.draft_rows * value.width;
            (value, floats - params.draft_rows * value.width)
        };
        let inputs =
            program.recurrent_ops().map(|op| op.inputs().into_iter().map(&mut place).collect());
        Self { inputs: inputs.collect(), floats, spans: Vec::with_capacity(params.sequences) }
    }

    pub fn begin(&mut self, batch: Batch<'_>) {
        self.spans.clear();
        let mut first = 0;
        for (span, rows) in batch.span_rows().filter(|(span, _)| span.sampled > 1) {
            self.spans.push((span.sequence, rows, first));
            first += span.tokens;
        }
    }

    fn inputs(&self, op: &Op) -> impl Iterator<Item = (Value, usize)> + use<'_> {
        op.state().into_iter().flat_map(|state| self.inputs[state].iter().copied())
    }

    /// What to copy into the journal before an operation runs.
    pub fn to_save(&self, op: &Op) -> impl Iterator<Item = Entry> + use<'_> {
        self.inputs(op).flat_map(|(value, start)| {
            self.spans.iter().map(move |(_, rows, first)| Entry {
                value,
                rows: rows.clone(),
                start: start + first * value.width,
            })
        })
    }

    /// What to copy out of it before the operation runs again, on the tokens that are `kept`.
    pub fn to_restore(&self, op: &Op, kept: Batch<'_>) -> impl Iterator<Item = Entry> + use<'_> {
        let span = self.spans.iter().find(|span| span.0 == kept.spans[0].sequence);
        let (first, tokens) = (span.expect("the sequence had drafts").2, kept.tokens.len());
        self.inputs(op).map(move |(value, start)| Entry {
            value,
            rows: 0..tokens,
            start: start + first * value.width,
        })
    }
}

impl Entry {
    /// Its floats in the value, and in the journal.
    pub fn floats(&self) -> [Range<usize>; 2] {
        let width = self.value.width;
        [
            self.rows.start * width..self.rows.end * width,
            self.start..self.start + self.rows.len() * width,
        ]
    }
}
