//! What crosses the bus for each batch: a header of spans and RoPE tables, the embeddings, and then
//! the logits.
//!
//! A token reads one row of the embeddings, so they are not worth room on the GPU.

use std::sync::Arc;

use nibmul_cuda::{Gpu, Region, Span};

use super::upload::whole_pages;
use crate::device::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{Embed, Program, Rope, RopeTables};
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk};
use crate::weights::{Catalog, Extent, Resident};

const SPAN_WORDS: usize = size_of::<Span>() / 4;

pub struct Feed {
    disks: Arc<[Disk]>,
    embed: Embed,
    /// Without this copy of the embeddings, their rows are read singly.
    kept_table: Option<Resident>,
    rope_tables: RopeTables,
    buffers: HostBuffers,
    /// The last batch's spans and number of tokens, and where its header went.
    spans: Vec<Span>,
    tokens: usize,
    spans_on_gpu: Region,
    rotations_on_gpu: Region,
}

struct HostBuffers {
    outgoing: Buffer<f32>,
    incoming: Buffer<u32>,
    /// This takes one embedding or one vector from the disk.
    row: Buffer<u8>,
}

impl HostBuffers {
    fn new(
        arena: &mut Arena,
        program: &Program,
        catalog: &Catalog,
        params: &ContextParams,
    ) -> Self {
        let (table, pinnable) = (program.embed().table, |words: usize| whole_pages(4 * words) / 4);
        let row_bytes =
            catalog.vectors.iter().map(Extent::bytes).fold(table.row_bytes(), usize::max);
        let outgoing = Feed::header_words(program, params) + params.batch * table.columns;
        Self {
            outgoing: arena.take(pinnable(outgoing)),
            incoming: arena.take(pinnable(params.logit_rows * program.logits.width)),
            row: arena.take(disk::buffer_bytes(row_bytes)),
        }
    }
}

impl Feed {
    /// The most that a batch sends before its embeddings.
    pub fn header_words(program: &Program, params: &ContextParams) -> usize {
        params.sequences * SPAN_WORDS + params.batch * RopeTables::token_len(&program.ropes())
    }

    pub fn host_bytes(program: &Program, catalog: &Catalog, params: &ContextParams) -> u64 {
        Arena::measure(|arena| HostBuffers::new(arena, program, catalog, params))
    }

    pub fn new(
        gpu: &mut Gpu,
        disks: &Arc<[Disk]>,
        program: &Program,
        catalog: &Catalog,
        params: &ContextParams,
        keep_table: bool,
    ) -> Result<Self> {
        let mut buffers = Arena::allocate(Pages::Small, |arena| {
            HostBuffers::new(arena, program, catalog, params)
        })?;
        gpu.pin(bytemuck::cast_slice_mut(&mut buffers.outgoing))?;
        gpu.pin(bytemuck::cast_slice_mut(&mut buffers.incoming))?;
        let embed = *program.embed();
        let read_table = || {
            let bytes = disk::buffer_bytes(embed.table.bytes());
            let buffer = Arena::allocate(Pages::Huge, |arena| arena.take(bytes))?;
            Resident::read(disks, vec![(embed.table, buffer)])
        };
        let mut feed = Self {
            disks: disks.clone(),
            embed,
            kept_table: keep_table.then(read_table).transpose()?,
            rope_tables: RopeTables::default(),
            buffers,
            spans: Vec::with_capacity(params.sequences),
            tokens: 0,
            spans_on_gpu: Region::default(),
            rotations_on_gpu: Region::default(),
        };
        feed.rope_tables = RopeTables::new(&program.ropes(), |vector| {
            feed.read_vector(&catalog.vectors[vector.0])
        })?;
        Ok(feed)
    }

    pub fn read_vector(&mut self, extent: &Extent) -> Result<Vec<f32>> {
        let mut values = vec![0.0; extent.rows * extent.columns];
        self.disks[extent.shard].read_values(&mut self.buffers.row, extent, &mut values)?;
        Ok(values)
    }

    /// Sends a batch in one copy, so that its embeddings start at word `start` of `to`. Where the
    /// header lands depends only on how many spans and tokens there are, so a graph can be replayed.
    pub fn send(
        &mut self,
        gpu: &mut Gpu,
        (to, start): (Region, usize),
        batch: Batch<'_>,
    ) -> Result<()> {
        self.tokens = batch.tokens.len();
        self.spans.clear();
        self.spans.extend(batch.span_rows().map(|(span, rows)| {
            let [first, tokens, position, sequence] =
                [rows.start, span.tokens, span.position, span.sequence].map(|number| number as u32);
            Span { first, tokens, position, sequence }
        }));
        let (HostBuffers { outgoing, row: buffer, .. }, Embed { table, scale, .. }) =
            (&mut self.buffers, self.embed);
        let spans_end = self.spans.len() * SPAN_WORDS;
        let header_end = spans_end + self.rope_tables.batch_len(self.tokens);
        let end = header_end + self.tokens * table.columns;

        outgoing[..spans_end].copy_from_slice(bytemuck::cast_slice(&self.spans));
        self.rope_tables.fill(batch.positions(), &mut outgoing[spans_end..header_end]);
        for (&token, values) in
            batch.tokens.iter().zip(outgoing[header_end..].chunks_mut(table.columns))
        {
            let row = table.slice(token as usize, 1);
            match &self.kept_table {
                Some(table) => row.format.dequantize(table.bytes(0, &row), values),
                None => self.disks[row.shard].read_values(buffer, &row, values)?,
            }
            values.iter_mut().for_each(|value| *value *= scale);
        }
        let to = to.slice(4 * (start - header_end)..to.bytes());
        self.spans_on_gpu = to.rows(0..spans_end, 1);
        self.rotations_on_gpu = to.rows(spans_end..header_end, 1);
        Ok(gpu.upload(to, bytemuck::cast_slice(&outgoing[..end]))?)
    }

    /// The last batch's spans, here and on the GPU.
    pub fn spans(&self) -> (&[Span], Region) {
        (&self.spans, self.spans_on_gpu)
    }

    /// Where the last batch's tables for one kind of RoPE are.
    pub fn rotations(&self, rope: &Rope) -> Region {
        self.rotations_on_gpu.rows(self.rope_tables.locate(rope, self.tokens), 1)
    }

    /// Waits for the GPU, and fetches a result.
    pub fn receive(&mut self, gpu: &mut Gpu, from: Region) -> Result<&mut [u32]> {
        let incoming = &mut self.buffers.incoming[..from.bytes() / 4];
        gpu.download(bytemuck::cast_slice_mut(incoming), from)?;
        Ok(incoming)
    }
}
