//! What crosses the bus for each batch: its spans, RoPE tables and embeddings, and then its logits.
//!
//! A token reads one row of the embeddings, so they are not worth room on the GPU.

use std::sync::Arc;

use nibmul_cuda::{Gpu, Region, Span};

use super::Needs;
use super::upload::whole_pages;
use crate::device::{Batch, RopeTables};
use crate::error::Result;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk};
use crate::weights::{Extent, Resident};

const SPAN_WORDS: usize = size_of::<Span>() / 4;

/// Where a batch is on the GPU.
#[derive(Clone, Copy, Default)]
pub struct Fed {
    pub spans: Region,
    pub rotations: Region,
    pub stream: Region,
}

pub struct Feed {
    disks: Arc<[Disk]>,
    table: Extent,
    /// Without it, rows are read singly.
    kept_table: Option<Resident>,
    rope_tables: RopeTables,
    pub spans: Vec<Span>,
    outgoing: Buffer<f32>,
    incoming: Buffer<u32>,
    row: Buffer<u8>,
}

impl Feed {
    /// The most that a batch sends.
    pub fn words(Needs { demands, capacity, .. }: &Needs<'_>) -> usize {
        let for_token = 2 * demands.rotary.dimensions + demands.width;
        capacity.sequences * SPAN_WORDS + capacity.batch * for_token
    }

    fn buffers(arena: &mut Arena, needs: &Needs<'_>) -> (Buffer<f32>, Buffer<u32>, Buffer<u8>) {
        let Needs { catalog, demands, capacity } = needs;
        let pinnable = |words: usize| whole_pages(4 * words) / 4;
        let singles = catalog.vectors.iter().map(Extent::bytes);
        (
            arena.take(pinnable(Self::words(needs))),
            arena.take(pinnable(capacity.logit_rows * demands.vocabulary)),
            arena
                .take(disk::buffer_bytes(singles.fold(demands.embeddings.row_bytes(), usize::max))),
        )
    }

    pub fn host_bytes(needs: &Needs<'_>) -> u64 {
        Arena::measure(|arena| Self::buffers(arena, needs))
    }

    pub fn new(
        gpu: &mut Gpu,
        disks: &Arc<[Disk]>,
        needs: &Needs<'_>,
        keep_table: bool,
    ) -> Result<Self> {
        let (table, rotary) = (needs.demands.embeddings, &needs.demands.rotary);
        let (mut outgoing, mut incoming, row) =
            Arena::allocate(Pages::Small, |arena| Self::buffers(arena, needs))?;
        gpu.pin(bytemuck::cast_slice_mut(&mut outgoing))?;
        gpu.pin(bytemuck::cast_slice_mut(&mut incoming))?;
        let read_table = || {
            let buffer =
                Arena::allocate(Pages::Huge, |arena| arena.take(needs.table_bytes() as usize))?;
            Resident::read(disks, vec![(table, buffer)])
        };
        let mut feed = Self {
            disks: disks.clone(),
            table,
            kept_table: keep_table.then(read_table).transpose()?,
            rope_tables: rotary.tables(None),
            spans: Vec::with_capacity(needs.capacity.sequences),
            outgoing,
            incoming,
            row,
        };
        if let Some(divisors) = rotary.divisors {
            let divisors = feed.read_vector(&needs.catalog.vectors[divisors.0])?;
            feed.rope_tables = rotary.tables(Some(&divisors));
        }
        Ok(feed)
    }

    pub fn read_vector(&mut self, extent: &Extent) -> Result<Vec<f32>> {
        let mut values = vec![0.0; extent.rows * extent.columns];
        self.disks[extent.shard].read_values(&mut self.row, extent, &mut values)?;
        Ok(values)
    }

    /// Sends a batch in one copy. Where its parts land depends only on how many it has of each.
    pub fn send(&mut self, gpu: &mut Gpu, to: Region, scale: f32, batch: Batch<'_>) -> Result<Fed> {
        let mut first = 0;
        self.spans.clear();
        for span in batch.spans {
            let [tokens, position, sequence] =
                [span.tokens, span.position, span.sequence].map(|number| number as u32);
            self.spans.push(Span { first, tokens, position, sequence });
            first += tokens;
        }
        let (table_len, width) = (self.rope_tables.table_len(), self.table.columns);
        let spans_end = self.spans.len() * SPAN_WORDS;
        let rotations_end = spans_end + batch.tokens.len() * table_len;
        let end = rotations_end + batch.tokens.len() * width;

        self.outgoing[..spans_end].copy_from_slice(bytemuck::cast_slice(&self.spans));
        let positions =
            batch.spans.iter().flat_map(|span| span.position..span.position + span.tokens);
        for (position, table) in positions.zip(self.outgoing[spans_end..].chunks_mut(table_len)) {
            self.rope_tables.fill(position, table);
        }
        for (&token, values) in
            batch.tokens.iter().zip(self.outgoing[rotations_end..].chunks_mut(width))
        {
            let row = self.table.slice(token as usize, 1);
            match &self.kept_table {
                Some(table) => row.format.dequantize(table.bytes(0, &row), values),
                None => self.disks[row.shard].read_values(&mut self.row, &row, values)?,
            }
            values.iter_mut().for_each(|value| *value *= scale);
        }
        gpu.upload(to, bytemuck::cast_slice(&self.outgoing[..end]))?;
        Ok(Fed {
            spans: to.rows(0..spans_end, 1),
            rotations: to.rows(spans_end..rotations_end, 1),
            stream: to.rows(rotations_end..end, 1),
        })
    }

    /// Waits for the GPU, and fetches the first `words` of a result.
    pub fn receive(&mut self, gpu: &mut Gpu, from: Region, words: usize) -> Result<&mut [u32]> {
        let incoming = &mut self.incoming[..words];
        gpu.download(bytemuck::cast_slice_mut(incoming), from)?;
        Ok(incoming)
    }
}
