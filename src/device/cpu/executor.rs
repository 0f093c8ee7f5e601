//! Running each step.

use std::ops::Range;

use nibmul_kernels::Grid;

use super::attention::{AttentionScratch, Positions};
use super::buffers::{Buffers, View, keep_outputs};
use super::cores::{self, Cores};
use super::experts::ExpertScratch;
use super::indexer::Ranking;
use super::matmul::{Encoded, MOST_MATRICES};
use super::routing::{Groups, TopK};
use super::sight::Sight;
use super::state::State;
use super::steps::{Prefetch, Request, Step};
use crate::device::journal::Journal;
use crate::device::lookup::TableLookup;
use crate::device::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{
    AttentionOp, Compressed, Experts, IndexerOp, Inject, Layout, Op, Program, Remix, Rope,
    RopeTables, Route, Scheduled, StreamWeights,
};
use crate::sys::{Arena, Buffer};

/// All the memory that lasts only for one pass.
pub(super) struct Scratch {
    pub buffers: Buffers,
    encoded: Encoded,
    /// The batch's RoPE tables.
    pub rotations: Buffer<f32>,
    /// What the [`Journal`] keeps.
    journaled: Buffer<f32>,
    attention: AttentionScratch,
    /// One for each thread.
    rankings: Vec<Ranking>,
    top_k: TopK,
    groups: Groups,
    experts: ExpertScratch,
}

impl Scratch {
    pub fn new(
        arena: &mut Arena,
        program: &Program,
        layout: &Layout,
        params: &ContextParams,
        threads: usize,
    ) -> Self {
        Self {
            buffers: Buffers::new(arena, layout, params),
            encoded: Encoded::new(arena, params.batch, program.widest_matmul_input()),
            rotations: arena.take(params.batch * RopeTables::token_len(&program.ropes())),
            journaled: arena.take(Journal::new(program, params).floats),
            attention: AttentionScratch::new(arena, program, params, threads),
            rankings: (0..threads).map(|_| Ranking::new(arena, program, params.context)).collect(),
            top_k: TopK::new(program),
            groups: Groups::new(arena, program, params.batch),
            experts: ExpertScratch::new(arena, program, params.batch),
        }
    }
}

/// All that the steps work with.
pub(super) struct Executor {
    pub cores: Cores,
    pub scratch: Scratch,
    pub state: State,
    pub rope_tables: RopeTables,
    pub lookup: Option<TableLookup>,
    pub journal: Journal,
}

impl Executor {
    pub fn run(
        &mut self,
        steps: &[Scheduled<Step>],
        rows: Range<usize>,
        batch: Batch<'_>,
    ) -> Result<()> {
        self.scratch.buffers.rows = rows;
        for scheduled in steps {
            let Scratch { buffers, journaled, .. } = &mut self.scratch;
            for entry in
                scheduled.step.recurrent_op().iter().flat_map(|op| self.journal.to_save(op))
            {
                let [from, to] = entry.floats();
                journaled[to].copy_from_slice(&buffers.read(entry.value).values[from]);
            }
            self.run_step(scheduled, batch)?;
        }
        Ok(())
    }

    /// Runs only the recurrent ones of the `steps`, on what the journal has of the `kept` tokens.
    pub fn run_again(&mut self, steps: &[Scheduled<Step>], kept: Batch<'_>) -> Result<()> {
        self.scratch.buffers.rows = 0..kept.tokens.len();
        for scheduled in steps {
            let Some(op) = scheduled.step.recurrent_op() else { continue };
            let Scratch { buffers, journaled, .. } = &mut self.scratch;
            for entry in self.journal.to_restore(&op, kept) {
                let [to, from] = entry.floats();
                buffers.write(entry.value)[to].copy_from_slice(&journaled[from]);
            }
            self.run_step(scheduled, kept)?;
        }
        Ok(())
    }

    fn run_step(
        &mut self,
        Scheduled { copy, step }: &Scheduled<Step>,
        batch: Batch<'_>,
    ) -> Result<()> {
        if let Some((from, to)) = *copy {
            let ([from], [to]) = self.scratch.buffers.open([from], [to]);
            to.copy_from_slice(from.values);
        }
        let Self { cores, state, scratch: Scratch { buffers, encoded, groups, .. }, .. } = self;
        match step {
            Step::Plain(op) => self.run_op(op, batch)?,
            Step::Linears(linears) => {
                let outs: [_; MOST_MATRICES] = std::array::from_fn(|i| Some(linears.get(i)?.out));
                let ([x], outs) = buffers.open([linears[0].x], outs);
                cores.linears(encoded, x, linears.iter().map(|linear| &linear.matrix).zip(outs))?;
            }
            Step::Glu { gate, up, activation, out } => {
                let ([x], [gates, out]) = buffers.open([gate.x], [gate.out, *out]);
                cores.glu(encoded, x, [(&gate.matrix, gates), (&up.matrix, out)], *activation)?;
            }
            Step::DeltaNet { op, convolved } => {
                let (net, states) = (&op.net, &mut state.recurrent[op.state]);
                let mut channels = Grid::new(buffers.write(*convolved), convolved.width);
                for span in batch.spans {
                    cores.convolve(
                        net,
                        &mut states[span.sequence],
                        channels.take_tokens(span.tokens),
                    );
                }
                let [_, z, alpha, beta] = op.inputs;
                let (inputs, [out]) = buffers.open([*convolved, z, alpha, beta], [op.out]);
                let mut out = Grid::new(out, op.out.width);
                for (span, rows) in batch.span_rows() {
                    let inputs = inputs.map(|all| all.slice(rows.clone()));
                    let state = &mut states[span.sequence];
                    cores.delta_rule(net, state, inputs, out.take_tokens(span.tokens));
                }
            }
            Step::Request(Request { ids, moe, outputs_only, starts_reads }) => {
                let ids = bytemuck::cast_slice(buffers.read(*ids).values);
                groups.request(&mut cores.weights, moe, ids, outputs_only.then_some(batch));
                if *starts_reads {
                    cores.weights.cache.start_reads();
                }
            }
            Step::Prefetch(prefetch) => self.prefetch(prefetch, batch)?,
        }
        Ok(())
    }

    /// The plain form of each operation.
    fn run_op(&mut self, op: &Op, batch: Batch<'_>) -> Result<()> {
        let Self { cores, scratch, state, lookup, rope_tables, .. } = self;
        let Scratch { buffers, encoded, rotations, top_k, groups, experts, .. } = scratch;
        match *op {
            Op::Embed(ref embed) => cores.embed(embed, batch.tokens, buffers.write(embed.out))?,
            Op::Lookup(ref op) => {
                let lookup = lookup.as_mut().expect("it was made for this operation");
                lookup.run(op, batch, buffers.write(op.out))?;
            }
            Op::Input { out } => buffers.write(out).copy_from_slice(batch.input),
            Op::RmsNorm { x, norm, groups, out } => {
                let ([x], [out]) = buffers.open([x], [out]);
                cores.rms_norm(x, norm, groups, out);
            }
            Op::LayerNorm { x, norm, biases, out } => {
                let ([x], [out]) = buffers.open([x], [out]);
                cores.layer_norm(x, norm, biases, out);
            }
            Op::Scale { factor, out, .. } => cores::scale(buffers.write(out), factor),
            Op::ScaleBy { factor, out, .. } => {
                cores::scale(buffers.write(out), cores.weights.vector(factor)[0]);
            }
            Op::SoftCap { cap, out, .. } => cores.soft_cap(buffers.write(out), cap),
            Op::Add { y, scale, out, .. } => {
                let ([y], [out]) = buffers.open([y], [out]);
                cores.add(out, scale, y);
            }
            Op::Gate { activation, gate, out, .. } => {
                let ([gates], [out]) = buffers.open([gate], [out]);
                cores.gate(activation, gates, out);
            }
            Op::GateTokens { gate, out, .. } => {
                let ([gates], [values]) = buffers.open([gate], [out]);
                cores::gate_tokens(gates, values, out.width);
            }
            Op::Concat(ref op) => {
                for (part, start) in op.parts() {
                    let ([x], [out]) = buffers.open([part.x], [op.out]);
                    cores.copy_columns(op.groups, (x, part), (out, op.out.width, start));
                }
            }
            Op::Mean { x, out } => {
                let ([x], [mean]) = buffers.open([x], [out]);
                cores.mean(x, out.width, mean);
            }
            Op::Inject(Inject { total, gates, y, scale, out }) => {
                let (inputs, [out]) = buffers.open([gates, y], [out]);
                if total.is_none() {
                    out.fill(0.0);
                }
                cores.inject(inputs, scale, out);
            }
            Op::Similarity { x, y, out } => {
                let (inputs, [similarities]) = buffers.open([x, y], [out]);
                cores.similarity(inputs, out.width, similarities);
            }
            Op::StreamWeights(StreamWeights { logits, ref sinkhorn, out }) => {
                let ([logits], [out]) = buffers.open([logits], [out]);
                cores.stream_weights(sinkhorn, logits, out);
            }
            Op::Remix(Remix { streams, weights, block, out }) => {
                let ([streams, weights, y], [out]) =
                    buffers.open([streams, weights, block.unwrap_or(streams)], [out]);
                cores.remix([streams, weights], block.map(|_| y), out);
            }
            Op::Rotate { ref rope, groups, out, .. } => {
                let rotations = &rotations[rope_tables.locate(rope, buffers.rows.len())];
                cores.rotate(rope, rotations, [out.width, groups], buffers.write(out));
            }
            Op::Attention(ref op) => self.attend(op, batch),
            Op::Indexer(ref op) => self.index(op, batch),
            Op::Convolution(ref op) => {
                let mut channels = Grid::new(buffers.write(op.out), op.out.width);
                for span in batch.spans {
                    let state = &mut state.recurrent[op.state][span.sequence];
                    cores.convolve_dilated(
                        op,
                        state,
                        span.position,
                        channels.take_tokens(span.tokens),
                    );
                }
            }
            Op::Scan(ref op) => {
                let (inputs, [out]) = buffers.open(op.inputs, [op.out]);
                let mut out = Grid::new(out, op.out.width);
                for (span, rows) in batch.span_rows() {
                    let inputs = inputs.map(|all| all.slice(rows.clone()));
                    let state = &mut state.recurrent[op.state][span.sequence];
                    cores.scan(&op.scan, state, inputs, out.take_tokens(span.tokens));
                }
            }
            Op::Compress(ref op) => {
                let (inputs, [out]) = buffers.open([op.values, op.gates], [op.out]);
                for (span, rows) in batch.span_rows() {
                    let out = &mut out[rows.start * op.out.width..rows.end * op.out.width];
                    let state = (&mut state.recurrent[op.state][span.sequence][..], span.position);
                    cores.compress(op, state, inputs.map(|all| all.slice(rows.clone())), out);
                }
            }
            Op::Route(Route { logits, counts, ref router, out }) => {
                let inputs = [logits, counts.unwrap_or(logits)];
                let (inputs, [ids, weights]) = buffers.open(inputs, [out.ids, out.weights]);
                let ids = bytemuck::cast_slice_mut(ids).chunks_mut(out.ids.width);
                for (token, (ids, weights)) in
                    ids.zip(weights.chunks_mut(out.ids.width)).enumerate()
                {
                    let [logits, own_counts] = inputs.map(|all| all.part(token, 0, all.width));
                    let inputs = (logits, counts.map(|_| own_counts));
                    top_k.route((cores.kernels, &cores.weights), router, inputs, ids, weights);
                }
            }
            Op::Experts(Experts { x, routing, ref moe, shared, out }) => {
                let ([x, weights], [out]) = buffers.open([x, routing.weights], [out]);
                cores.run_experts(moe, groups, experts, encoded, x)?;
                cores.combine_experts(groups, experts, weights, shared.is_some(), out);
            }
            Op::Linear(_) | Op::DeltaNet(_) => unreachable!("these have steps of their own"),
        }
        Ok(())
    }

    fn attend(&mut self, op: &AttentionOp, batch: Batch<'_>) {
        let Self { cores, state, rope_tables, scratch, .. } = self;
        let Scratch { buffers, rotations, attention: room, .. } = scratch;
        let (attention, caches) = (&op.attention, &mut state.kv_caches[op.cache]);
        let kind = attention.cache_type(state.cache_type);
        let tables =
            attention.rope.map_or(0..0, |rope| rope_tables.locate(&rope, buffers.rows.len()));
        let positions = Positions { batch, rotations: &rotations[tables] };
        if let Some(keys) = op.keys {
            let (keys_and_values, _) = buffers.open_with_optional((keys, op.values), None);
            cores.append_kv(attention, positions, keys_and_values, (caches, kind));
        }
        if let Some(Compressed { entries, ratio, cache }) = op.compressed {
            cores.append_entries(
                batch,
                buffers.read(entries),
                ratio,
                &mut state.pooled_keys[cache],
            );
        }
        let entries = op.compressed.map_or(&[][..], |it| &state.pooled_keys[it.cache]);
        let ((queries, blocks), out) = buffers.open_with_optional((op.queries, op.blocks), op.out);
        cores.attend(Sight { op, kind, blocks, entries }, positions, queries, caches, room, out);
    }

    fn index(&mut self, op: &IndexerOp, batch: Batch<'_>) {
        let Self { cores, state, rope_tables, scratch, .. } = self;
        let Scratch { buffers, rotations, rankings, .. } = scratch;
        let (indexer, caches) = (&op.indexer, &mut state.pooled_keys[op.cache]);
        let positions = |rope: Option<Rope>| Positions {
            batch,
            rotations: &rotations
                [rope.map_or(0..0, |it| rope_tables.locate(&it, batch.tokens.len()))],
        };
        let (sums, keys) = (&mut state.recurrent[op.state], buffers.read(op.key));
        cores.pool_keys(indexer, positions(indexer.key_rope()), keys, sums, caches);
        let (inputs, out) = buffers.open_with_optional((op.queries, op.weights), op.out);
        let out = bytemuck::cast_slice_mut(out);
        cores.choose_blocks(indexer, positions(indexer.rope), inputs, caches, rankings, out);
    }

    fn prefetch(&mut self, prefetch: &Prefetch, batch: Batch<'_>) -> Result<()> {
        let Self { cores, scratch: Scratch { buffers, encoded, top_k, groups, .. }, .. } = self;
        let &Prefetch { residual, norm, logits: ref linear, ref router, ref moe, outputs_only } =
            prefetch;
        if !cores.weights.wants_prefetch(&linear.matrix) {
            return Ok(());
        }
        let ([residual], [x, logits]) = buffers.open([residual], [linear.x, linear.out]);
        match norm {
            Some(norm) => cores.rms_norm(residual, norm, 1, x),
            None => x.copy_from_slice(residual.values),
        }
        let values = if outputs_only { keep_outputs(x, residual.width, batch) } else { x };
        let x = View { values, ..residual };
        let logits = &mut logits[..x.tokens() * linear.out.width];
        cores.linears(encoded, x, [(&linear.matrix, &mut *logits)])?;
        let logits = View { values: logits, width: linear.out.width };
        groups.prefetch(cores.kernels, &mut cores.weights, moe, (top_k, router), logits);
        Ok(())
    }
}
