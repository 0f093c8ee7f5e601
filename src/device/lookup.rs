//! Running a program's [`Lookup`]s. The host does that for every device, since it reads the disk.

use std::sync::Arc;

use super::{Batch, ContextParams};
use crate::error::{Result, fail};
use crate::program::{Lookup, LookupKind, NgramHash, Program};
use crate::weights::RowReader;
use crate::weights::disk::Disk;

pub struct TableLookup {
    reader: RowReader,
    hash: Option<NgramHash>,
    /// For a hash, each sequence's tokens by position. Like a KV cache, they can be cut anywhere.
    histories: Vec<Vec<u32>>,
    /// A batch's rows of integers, before they are counted.
    integers: Vec<u32>,
}

/// The bytes of the longest row, and the integers of a batch, unless the program has no lookup.
fn sizes(program: &Program, params: &ContextParams) -> Option<(usize, usize)> {
    let counted = program.lookups().filter(|op| op.kind == LookupKind::Counts);
    let integers = counted.map(|op| params.batch * op.table.columns).max().unwrap_or(0);
    Some((program.lookups().map(|op| op.table.row_bytes()).max()?, integers))
}

fn history_count(program: &Program, params: &ContextParams) -> usize {
    program.ngram_hash.as_ref().map_or(0, |_| params.sequences)
}

impl TableLookup {
    pub fn bytes(program: &Program, params: &ContextParams) -> u64 {
        sizes(program, params).map_or(0, |(row_bytes, integers)| {
            let positions = history_count(program, params) * params.context;
            RowReader::bytes(row_bytes) + 4 * (positions + integers) as u64
        })
    }

    /// `None` if the program has no lookup.
    pub fn new(
        disks: &Arc<[Disk]>,
        program: &Program,
        params: &ContextParams,
    ) -> Result<Option<Self>> {
        let Some((row_bytes, integers)) = sizes(program, params) else { return Ok(None) };
        Ok(Some(Self {
            reader: RowReader::new(disks, row_bytes)?,
            hash: program.ngram_hash.clone(),
            histories: (0..history_count(program, params))
                .map(|_| vec![0; params.context])
                .collect(),
            integers: vec![0; integers],
        }))
    }

    /// Writes the operation's output for every token of the batch.
    pub fn run(&mut self, op: &Lookup, batch: Batch<'_>, out: &mut [f32]) -> Result<()> {
        let own_rows = batch.tokens.iter().map(|&token| token as usize);
        match op.kind {
            LookupKind::Token => self.reader.read(&op.table, own_rows, out)?,
            LookupKind::Ngrams => self.read_ngrams(op, batch, out)?,
            LookupKind::Counts => {
                let integers = &mut self.integers[..batch.tokens.len() * op.table.columns];
                self.reader.read(&op.table, own_rows, bytemuck::cast_slice_mut(integers))?;
                let mut rows = integers.chunks(op.table.columns).zip(out.chunks_mut(op.out.width));
                rows.try_for_each(|(experts, counts)| count(experts, counts))?;
            }
        }
        out.iter_mut().for_each(|value| *value *= op.scale);
        Ok(())
    }

    /// Gives a sequence the first `positions` of another's tokens.
    pub fn copy_history(&mut self, from: usize, to: usize, positions: usize) {
        if let Ok([from, to]) = self.histories.get_disjoint_mut([from, to]) {
            to[..positions].copy_from_slice(&from[..positions]);
        }
    }

    fn read_ngrams(&mut self, op: &Lookup, batch: Batch<'_>, out: &mut [f32]) -> Result<()> {
        for (span, rows) in batch.span_rows() {
            self.histories[span.sequence][span.position..][..span.tokens]
                .copy_from_slice(&batch.tokens[rows]);
        }
        let (hash, histories) = (self.hash.as_ref().expect("n-grams have a hash"), &self.histories);
        let rows = batch.spans.iter().flat_map(|span| {
            let positions = span.position..span.position + span.tokens;
            positions.flat_map(|position| hash.rows(&histories[span.sequence][..=position]))
        });
        self.reader.read(&op.table, rows, out)
    }
}

fn count(experts: &[u32], counts: &mut [f32]) -> Result<()> {
    counts.fill(0.0);
    for &expert in experts {
        let Some(count) = counts.get_mut(expert as usize) else {
            let (expert, all) = (expert as i32, counts.len());
            fail!(
                InvalidModel,
                "the model's routing table names expert {expert}, but it has only {all}"
            );
        };
        *count += 1.0;
    }
    Ok(())
}
