//! Running a program's [`Lookup`]. The host does that for every device, since it reads the disk.

use std::sync::Arc;

use super::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{Lookup, NgramHash, Program};
use crate::weights::RowReader;
use crate::weights::disk::Disk;

pub struct TableLookup {
    op: Lookup,
    reader: RowReader,
    hash: Option<NgramHash>,
    /// For a hash, each sequence's tokens by position. Like a KV cache, they can be cut anywhere.
    histories: Vec<Vec<u32>>,
}

impl TableLookup {
    pub fn bytes(program: &Program, params: &ContextParams) -> u64 {
        program.lookup().map_or(0, |op| {
            let positions = if op.hashed { params.sequences * params.context } else { 0 };
            RowReader::bytes(op.table.row_bytes()) + 4 * positions as u64
        })
    }

    /// `None` if the program has no lookup.
    pub fn new(
        disks: &Arc<[Disk]>,
        program: &Program,
        params: &ContextParams,
    ) -> Result<Option<Self>> {
        let Some(&op) = program.lookup() else { return Ok(None) };
        let sequences = if op.hashed { params.sequences } else { 0 };
        Ok(Some(Self {
            op,
            reader: RowReader::new(disks, op.table.row_bytes())?,
            hash: program.ngram_hash.clone(),
            histories: (0..sequences).map(|_| vec![0; params.context]).collect(),
        }))
    }

    /// Writes the operation's output for every token of the batch.
    pub fn run(&mut self, batch: Batch<'_>, out: &mut [f32]) -> Result<()> {
        let Self { op, reader, hash, histories } = self;
        if let Some(hash) = hash {
            for (span, rows) in batch.span_rows() {
                histories[span.sequence][span.position..][..span.tokens]
                    .copy_from_slice(&batch.tokens[rows]);
            }
            let (hash, histories) = (&*hash, &*histories);
            let rows = batch.spans.iter().flat_map(|span| {
                let positions = span.position..span.position + span.tokens;
                positions.flat_map(|position| hash.rows(&histories[span.sequence][..=position]))
            });
            reader.read(&op.table, rows, out)?;
        } else {
            reader.read(&op.table, batch.tokens.iter().map(|&token| token as usize), out)?;
        }
        out.iter_mut().for_each(|value| *value *= op.scale);
        Ok(())
    }
}
