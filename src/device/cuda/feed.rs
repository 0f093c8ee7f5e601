//! What crosses the bus for each batch: its spans, a header of RoPE tables, the embeddings, any rows
//! that were looked up, and then the logits.
//!
//! A token reads one row of the embeddings, so they are not worth room on the GPU.

use std::sync::Arc;

use nibmul_cuda::{Gpu, Pinned, Region, Span};

use super::HostShare;
use super::layout::Workspace;
use crate::device::lookup::TableLookup;
use crate::device::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{Embed, Lookup, Program, Rope, RopeTables, Value};
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk};
use crate::weights::{Catalog, Resident, VectorSource};

pub struct Feed {
    disks: Arc<[Disk]>,
    embed: Embed,
    input: Option<Value>,
    /// Without this copy of the embeddings, their rows are read singly.
    kept_table: Option<Resident>,
    rope_tables: RopeTables,
    outgoing: Pinned,
    incoming: Pinned,
    /// This takes one embedding or one vector from the disk.
    row: Buffer<u8>,
    lookup: Option<(TableLookup, Vec<Lookup>)>,
    /// The last batch's header. If the outputs need their positions, they have a second one.
    headers: Vec<Header>,
    /// The header of the rows that the steps are now running on.
    current: usize,
}

/// Some spans and their number of tokens, and where their RoPE tables went.
#[derive(Default)]
struct Header {
    spans: Vec<Span>,
    tokens: usize,
    rotations_on_gpu: Region,
}

impl Header {
    fn set_spans(&mut self, spans: impl Iterator<Item = crate::device::Span>) {
        self.spans.clear();
        self.tokens = 0;
        for span in spans {
            let [first, tokens, position, sequence] =
                [self.tokens, span.tokens, span.position, span.sequence]
                    .map(|number| number as u32);
            self.spans.push(Span { first, tokens, position, sequence });
            self.tokens += span.tokens;
        }
    }

    fn words(&self, rope_tables: &RopeTables) -> usize {
        rope_tables.batch_len(self.tokens)
    }

    /// Writes itself to the start of `outgoing`, which is going to `to`.
    fn write(&mut self, rope_tables: &RopeTables, outgoing: &mut [f32], to: Region) {
        let end = self.words(rope_tables);
        let positions =
            self.spans.iter().flat_map(|span| span.position..span.position + span.tokens);
        rope_tables.fill(positions.map(|position| position as usize), &mut outgoing[..end]);
        self.rotations_on_gpu = to.rows(0..end, 1);
    }
}

fn header_count(program: &Program) -> usize {
    if program.outputs_need_positions() { 2 } else { 1 }
}

/// The most bytes that go to the GPU at once, and the most that come back.
fn pinned_bytes(program: &Program, params: &ContextParams) -> [usize; 2] {
    let looked_up = program
        .lookups()
        .map(|op| op.out)
        .chain(program.input())
        .map(|it| params.batch * it.width)
        .max()
        .unwrap_or(0);
    let input = Feed::header_words(program, params) + params.batch * program.embed().table.columns;
    let incoming = program.hidden.width.max(params.logit_rows * program.logits.width);
    [4 * looked_up.max(input), 4 * incoming]
}

fn row_bytes(catalog: &Catalog) -> usize {
    disk::buffer_bytes(catalog.largest_single_read())
}

impl Feed {
    /// The most that a batch sends before its embeddings.
    pub fn header_words(program: &Program, params: &ContextParams) -> usize {
        let tables = params.batch * RopeTables::token_len(&program.ropes());
        header_count(program) * tables
    }

    pub fn host_bytes(program: &Program, catalog: &Catalog, params: &ContextParams) -> u64 {
        let pinned: usize = pinned_bytes(program, params).map(Pinned::footprint).iter().sum();
        (pinned + row_bytes(catalog)) as u64
    }

    pub fn new(
        gpu: &mut Gpu,
        disks: &Arc<[Disk]>,
        program: &Program,
        catalog: &Catalog,
        params: &ContextParams,
        share: &HostShare<'_>,
    ) -> Result<Self> {
        let [outgoing, incoming] = pinned_bytes(program, params);
        let embed = *program.embed();
        let read_table = || {
            if share.placement.is_none() {
                return Resident::map(catalog);
            }
            let bytes = disk::buffer_bytes(embed.table.bytes());
            let buffer = Arena::allocate(Pages::Huge, |arena| arena.take(bytes))?;
            Resident::read(disks, vec![(embed.table, buffer)])
        };
        let header =
            |_| Header { spans: Vec::with_capacity(params.sequences), ..Header::default() };
        let mut feed = Self {
            disks: disks.clone(),
            embed,
            input: program.input(),
            kept_table: share.keeps_table.then(read_table).transpose()?,
            rope_tables: RopeTables::default(),
            outgoing: gpu.pinned(outgoing)?,
            incoming: gpu.pinned(incoming)?,
            row: Arena::allocate(Pages::Small, |arena| arena.take(row_bytes(catalog)))?,
            lookup: TableLookup::new(disks, program, params)?
                .map(|reader| (reader, program.lookups().copied().collect())),
            headers: (0..header_count(program)).map(header).collect(),
            current: 0,
        };
        feed.rope_tables = RopeTables::new(&program.ropes(), params.context, |vector| {
            feed.read_vector(&catalog.vectors[vector.0])
        })?;
        Ok(feed)
    }

    pub fn copy_history(&mut self, from: usize, to: usize, positions: usize) {
        self.lookup.iter_mut().for_each(|(reader, _)| reader.copy_history(from, to, positions));
    }

    pub fn read_vector(&mut self, vector: &VectorSource) -> Result<Vec<f32>> {
        let buffer = &mut self.row;
        vector.load(|extent, values| self.disks[extent.shard].read_values(buffer, extent, values))
    }

    /// Sends a batch's headers and embeddings in one copy. Where the headers land depends only on
    /// how many tokens there are, so a graph can be replayed.
    pub fn send(&mut self, gpu: &mut Gpu, work: &Workspace, batch: Batch<'_>) -> Result<()> {
        let Embed { table, scale, .. } = self.embed;
        if let Some((reader, lookups)) = &mut self.lookup {
            for op in lookups {
                let rows = &mut self.outgoing.floats()?[..batch.tokens.len() * op.out.width];
                reader.run(op, batch, rows)?;
                gpu.send(work.region(op.out), &mut self.outgoing)?;
            }
        }

        if let Some(input) = self.input {
            self.outgoing.floats()?[..batch.input.len()].copy_from_slice(batch.input);
            gpu.send(work.region(input), &mut self.outgoing)?;
        }

        self.current = 0;
        self.headers[0].set_spans(batch.spans.iter().copied());
        self.headers[1..].iter_mut().for_each(|header| header.set_spans(batch.output_spans()));
        gpu.set_spans([0, self.headers.len() - 1].map(|at| &self.headers[at].spans[..]))?;
        let outgoing = self.outgoing.floats()?;
        let headers_end: usize =
            self.headers.iter().map(|header| header.words(&self.rope_tables)).sum();
        let (input, embeddings_start) = work.input;
        let (to, mut start) = (input.slice(4 * (embeddings_start - headers_end)..input.bytes()), 0);
        for header in &mut self.headers {
            header.write(
                &self.rope_tables,
                &mut outgoing[start..],
                to.slice(4 * start..to.bytes()),
            );
            start += header.words(&self.rope_tables);
        }

        for (&token, values) in batch.tokens.iter().zip(outgoing[start..].chunks_mut(table.columns))
        {
            let row = table.slice(token as usize, 1);
            match &self.kept_table {
                Some(table) => row.format.dequantize(table.bytes(0, &row), values),
                None => self.disks[row.shard].read_values(&mut self.row, &row, values)?,
            }
            values.iter_mut().for_each(|value| *value *= scale);
        }
        let end = start + batch.tokens.len() * table.columns;
        Ok(gpu.send(to.rows(0..end, 1), &mut self.outgoing)?)
    }

    /// From now on, the spans and tables are those of the last batch's outputs.
    pub fn turn_to_outputs(&mut self, gpu: &mut Gpu) {
        gpu.use_second_spans();
        self.current = self.headers.len() - 1;
    }

    /// Where the last batch's tables for one kind of RoPE are.
    pub fn rotations(&self, rope: Option<Rope>) -> Region {
        let Some(rope) = &rope else { return Region::default() };
        let header = &self.headers[self.current];
        header.rotations_on_gpu.rows(self.rope_tables.locate(rope, header.tokens), 1)
    }

    /// Waits for the GPU, and fetches a result.
    pub fn receive(&mut self, gpu: &mut Gpu, from: Region) -> Result<&mut [u32]> {
        gpu.fetch(&mut self.incoming, from)?;
        Ok(bytemuck::cast_slice_mut(&mut self.incoming.bytes()?[..from.bytes()]))
    }
}
